import cv2
import numpy as np
import pytest
from helpers import make_sample

from coal_d2 import CoalError, Lumps, Segmenter, measure_sizes, train_model
from coal_d2.data.dataset import Dataset
from coal_d2.io.images import write_image
from coal_d2.simulation.simulator import Simulation
from coal_d2.structures.masks import compute_mask_iou, crop_mask


def render_plank_image(index):
    """Return an image of unlabeled lumps with a yellow plank on them, and the plank's label."""
    image, _ = Simulation("layer", 224, 224, size_mm=36, seed=4).render_image(index)
    rng = np.random.default_rng(index)
    corners = cv2.boxPoints((rng.uniform(80, 144, 2).tolist(), (130, 22), rng.uniform(-25, 25)))
    mask = cv2.fillPoly(np.zeros(image.shape[:2], np.uint8), [corners.astype(np.int32)], 1).view(bool)
    image[mask] = (60, 190, 220)
    return image, Lumps.from_crops(mask.shape, [crop_mask(mask)], [0])


@pytest.fixture(scope="module")
def plank_data(tmp_path_factory):
    directory = tmp_path_factory.mktemp("planks")
    samples = []
    for index in range(14):
        image, plank = render_plank_image(index)
        write_image(directory / f"{index}.png", image)
        samples.append(make_sample(plank, directory / f"{index}.png"))
    return Dataset("planks", ("wood",), {"train": samples[:11], "val": samples[11:]})


@pytest.fixture(scope="module")
def foreign_run(plank_data, tmp_path_factory):
    overrides = {"SOLVER.MAX_ITER": 80, "SOLVER.IMS_PER_BATCH": 2, "SEED": 0, "TEST.VALIDATIONS": 1}
    return train_model(plank_data, tmp_path_factory.mktemp("run"), overrides=overrides, foreign_classes=["Wood"])


def test_report_scores_the_foreign_objects(foreign_run):
    assert foreign_run.report["bbox"]["AP50"] > 80


@pytest.mark.parametrize("backend", ["openvino", "torch"])
def test_model_detects_the_plank_and_keeps_the_lumps(backend, foreign_run):
    image, plank = render_plank_image(20)
    detections = Segmenter.load(foreign_run, backend)(image)
    assert detections.class_names == ("lump", "wood")
    assert detections[detections.is_foreign].names == ["wood"]
    assert compute_mask_iou(detections[detections.is_foreign].crops[0], plank.crops[0]) > 0.7
    pretrained_count = len(Segmenter.load()(image))
    assert pretrained_count > 5
    assert pretrained_count - 2 <= detections.names.count("lump") <= pretrained_count


def test_measure_lists_the_plank_and_excludes_it_from_the_sizes(foreign_run, tmp_path):
    write_image(tmp_path / "plank.png", render_plank_image(20)[0])
    result = measure_sizes(tmp_path / "plank.png", model=foreign_run, mm_per_pixel=2, output_directory=tmp_path / "out")
    (plank,) = result.summary["foreign_objects"]
    assert plank["class"] == "wood"
    assert plank["length_mm"] == pytest.approx(264, rel=0.15)
    assert list(result.summary["class_percent"]) == ["lump"]
    assert "plank.png: wood" in (tmp_path / "out" / "report.html").read_text()


def test_unknown_foreign_class_is_rejected(plank_data, tmp_path):
    with pytest.raises(CoalError, match="no class 'steel'; the classes are wood"):
        train_model(plank_data, tmp_path / "run", foreign_classes=["steel"])
    assert not (tmp_path / "run").exists()
