"""Our three components in a plain Detectron2 project: python stock_trainer.py DATA OUTPUT ITERATIONS

DATA holds train.json and train/, with RLE masks, as `coal-d2 simulate` writes them.
"""

import sys
from pathlib import Path

import torch
from detectron2.config import get_cfg
from detectron2.data.datasets import register_coco_instances
from detectron2.engine import DefaultTrainer
from detectron2.utils.file_io import PathManager

from coal_d2 import add_coal_config

PathManager.set_logging(False)  # iopath's telemetry, which only prints a traceback
data, output, iterations = Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3])
register_coco_instances("belt", {}, str(data / "train.json"), str(data / "train"))

cfg = get_cfg()
add_coal_config(cfg)
cfg.MODEL.BACKBONE.NAME = "build_mfccm_hrfpn_backbone"
cfg.MODEL.ROI_MASK_HEAD.NAME = "MultiscaleMaskHead"

# The rest is any FPN Mask R-CNN's set-up.
cfg.MODEL.MASK_ON = True
cfg.MODEL.DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
cfg.MODEL.ANCHOR_GENERATOR.SIZES = [[32], [64], [128], [256], [512]]
cfg.MODEL.RPN.IN_FEATURES = ["p2", "p3", "p4", "p5", "p6"]
cfg.MODEL.ROI_HEADS.update(NAME="StandardROIHeads", IN_FEATURES=["p2", "p3", "p4", "p5"], NUM_CLASSES=2)
cfg.MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE = 64
cfg.MODEL.ROI_BOX_HEAD.update(NAME="FastRCNNConvFCHead", NUM_FC=2, POOLER_RESOLUTION=7)
cfg.DATASETS.TRAIN = ("belt",)
cfg.DATALOADER.NUM_WORKERS = 0
cfg.INPUT.update(MASK_FORMAT="bitmask", MIN_SIZE_TRAIN=(240,))
cfg.SOLVER.update(MAX_ITER=iterations, STEPS=(), IMS_PER_BATCH=2, BASE_LR=0.004)
cfg.OUTPUT_DIR = str(output)

output.mkdir(parents=True, exist_ok=True)
DefaultTrainer(cfg).train()
