"""Configs, networks and samples for the tests that need torch."""

import functools
import runpy

import numpy as np
from detectron2.config import get_cfg
from detectron2.modeling import build_model
from detectron2.utils.file_io import PathManager
from helpers import CONFIGS, ROOT, make_box_lumps, make_sample

from coal_d2 import add_coal_config
from coal_d2.io.images import write_image
from coal_d2.structures.masks import paint_masks


def load_config(config_file, *overrides):
    """Return the CPU config of a file in configs/, or at an absolute path, with KEY VALUE overrides."""
    PathManager.set_logging(False)  # iopath's telemetry logs a traceback.
    cfg = get_cfg()
    add_coal_config(cfg)
    cfg.merge_from_file(str(CONFIGS / config_file))
    cfg.merge_from_list(["MODEL.DEVICE", "cpu", *overrides])
    return cfg


def build_eval_network(config_file, *overrides):
    return build_model(load_config(config_file, *overrides)).eval()


@functools.cache
def import_attention_block():
    """Return the example's block class. The module runs once, since a name can be registered only once."""
    return runpy.run_path(str(ROOT / "examples" / "attention_block.py"))["SqueezeExcitationBlock"]


def write_color_coded_sample(directory):
    """Return a sample with three lumps in which the image channel of each lump's class is 255, and all else is 0."""
    lumps = make_box_lumps([(30, 30, 90, 70), (120, 60, 170, 150), (40, 110, 80, 160)], [0, 1, 0], size=(200, 240))
    colors = np.eye(3, dtype=np.uint8)[lumps.classes] * 255
    image_path = directory / "color_coded.png"
    write_image(image_path, paint_masks(np.zeros((200, 240, 3), np.uint8), lumps.crops, colors))
    return make_sample(lumps, image_path)
