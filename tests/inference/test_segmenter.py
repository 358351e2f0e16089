from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from helpers import CLASSES, draw_discs

from coal_d2 import CoalError, Segmenter
from coal_d2.checkpoint.model_file import TrainedModel
from coal_d2.evaluation.evaluate import evaluate_segmenter
from coal_d2.inference.backends.torch_engine import build_torch_graph_backend
from coal_d2.inference.loading import locate_model
from coal_d2.processing.preprocessing import Preprocessing
from coal_d2.processing.tiling import MIN_TILE_PIXELS
from coal_d2.simulation.simulator import Simulation
from coal_d2.structures.masks import compute_mask_iou

BACKENDS = ["torch", "openvino", "onnxruntime"]


def compute_mask_ap(segmenter, samples):
    report, _ = evaluate_segmenter(segmenter, samples, CLASSES, 0.5, True)
    return report["segm"]["AP"]


def compute_centers(lumps):
    return (lumps.boxes[:, :2] + lumps.boxes[:, 2:]) / 2


def override_postprocessing(segmenter, **fields):
    config = replace(segmenter.spec.postprocess_config, **fields)
    return Segmenter(segmenter.backend, replace(segmenter.spec, postprocess_config=config))


def add_roi_polygon(segmenter, scale):
    polygon = [[0, 0], [200, 0], [200, 256], [0, 256]]
    preprocessing = Preprocessing(scale, roi_polygon=polygon, roi_frame_size=(320, 256))
    return Segmenter(segmenter.backend, replace(segmenter.spec, preprocessing=preprocessing))


@pytest.mark.parametrize("name", ["rt", "dirunet"])
def test_every_backend_matches_the_ap_of_eager_torch(name, samples):
    model_path = locate_model(name).model_path
    expected_ap = compute_mask_ap(Segmenter.load(model_path, "torch"), samples)
    assert expected_ap > 60
    model = TrainedModel.load(model_path)
    torch_graphs = Segmenter(
        build_torch_graph_backend(model, "cuda" if torch.cuda.is_available() else "cpu"), model.spec
    )
    pretrained_bundle = Segmenter.load(name, "openvino")
    new_export = Segmenter.load(model_path, "onnxruntime")
    for segmenter in (pretrained_bundle, new_export, torch_graphs):
        assert compute_mask_ap(segmenter, samples) == pytest.approx(expected_ap, abs=0.3)


@pytest.mark.parametrize("name", ["rt", "dirunet"])
def test_backends_agree_with_postprocessing_disabled(name, samples):
    image = samples[0].read_image()
    eager_segmenter = Segmenter.load(name, "torch")
    expected = override_postprocessing(eager_segmenter, enabled=False)(image)
    actual = override_postprocessing(Segmenter.load(name, "onnxruntime"), enabled=False)(image)
    assert actual.scores == pytest.approx(expected.scores, abs=2e-3)
    assert expected.scores[0] > eager_segmenter(image).scores[0] + 0.05


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ["rt", "dirunet"])
def test_concurrent_frames_do_not_affect_each_other(name, backend, samples):
    segmenter = Segmenter.load(name, backend)
    frames = [
        samples[0].read_image(),
        np.full((256, 320, 3), 40, np.uint8),
        samples[1].read_image()[:131, :207],
        np.zeros((1, 1), np.uint8),
    ]
    sequential_results = [segmenter(frame) for frame in frames]
    assert len(sequential_results[0]) > 5
    assert [len(lumps) > 0 for lumps in sequential_results] == [True, False, True, False]
    with ThreadPoolExecutor(4) as pool:
        for actual, expected in zip(pool.map(segmenter, frames * 3), sequential_results * 3):
            assert np.array_equal(actual.boxes, expected.boxes)
            assert np.allclose(actual.scores, expected.scores, atol=1e-5)


@pytest.mark.parametrize("backend", BACKENDS)
def test_detection_count_is_not_capped(backend):
    image, centers = draw_discs((1200, 1280), 32, 12)
    assert len(Segmenter.load(backend=backend)(image)) == len(centers) == 1480


def test_rpn_topk_does_not_cap_the_detection_count():
    segmenter = Segmenter.load(backend="torch")
    segmenter.backend.network.proposal_generator.post_nms_topk[False] = 30
    image, centers = draw_discs((400, 400), 40, 14)
    assert len(segmenter(image)) == len(centers) == 100


@pytest.mark.parametrize(("name", "backend"), [("rt", "torch"), ("rt", "openvino"), ("dirunet", "openvino")])
def test_tile_seams_neither_split_nor_duplicate_instances(name, backend):
    image, centers = draw_discs((330, 2500), 110, 45)
    lumps = override_postprocessing(Segmenter.load(name, backend), max_tile_pixels=MIN_TILE_PIXELS)(image)
    distances = np.linalg.norm(compute_centers(lumps)[:, None] - centers, axis=2)
    assert len(lumps) == len(centers)
    assert distances.min(axis=0).max() < 4
    assert lumps.areas == pytest.approx(np.pi * 45.5**2, rel=0.1)


@pytest.fixture(scope="module")
def small_lump_image():
    return Simulation("layer", 320, 256, size_mm=30, seed=5).render_image(0)


def test_small_mask_head_agrees_across_backends(small_lump_image):
    image, _ = small_lump_image
    expected = Segmenter.load(backend="torch")(image)
    assert 10 < np.count_nonzero(expected.areas < 600) < len(expected)
    assert Segmenter.load(backend="onnxruntime")(image).areas == pytest.approx(expected.areas, abs=2)


def test_small_mask_head_is_as_accurate_as_the_full_head(small_lump_image):
    image, ground_truth = small_lump_image

    def compute_mean_iou(lumps):
        true_crops = ground_truth.lumps.crops
        return np.mean([max(compute_mask_iou(true_crop, crop) for crop in lumps.crops) for true_crop in true_crops])

    segmenter = Segmenter.load(backend="torch")
    with_small_head = segmenter(image)
    segmenter.backend.network.roi_heads.small_box_size = 0
    with_full_head = segmenter(image)
    assert not np.array_equal(with_small_head.areas, with_full_head.areas)
    assert compute_mean_iou(with_small_head) > compute_mean_iou(with_full_head) - 0.01


def test_postprocess_config_is_stored_with_the_model(samples, tmp_path):
    model = TrainedModel.load(locate_model("dirunet").model_path)
    model.cfg.defrost()
    model.cfg.MODEL.TUNING.SMALLEST_CORE = 10**6
    model.save(tmp_path / "model.safetensors")
    image = samples[0].read_image()
    assert len(Segmenter.load("dirunet")(image)) > 5
    assert [len(Segmenter.load(tmp_path, backend)(image)) for backend in BACKENDS] == [0, 0, 0]


def test_roi_polygon_scales_with_the_frame_resolution(samples):
    segmenter = Segmenter.load()
    image = samples[0].read_image()
    upsampled_image = cv2.resize(image, None, fx=2, fy=2, interpolation=cv2.INTER_NEAREST)
    roi_count = len(add_roi_polygon(segmenter, 1)(image))
    assert 5 < roi_count < len(segmenter(image))
    assert len(add_roi_polygon(segmenter, 0.5)(upsampled_image)) == roi_count


def test_roi_polygon_rejects_another_aspect_ratio(samples):
    with pytest.raises(CoalError, match="belt outline"):
        add_roi_polygon(Segmenter.load(), 1)(samples[0].read_image()[:100])


@pytest.mark.parametrize("side", [161, 162, 400, 484, 486, 699, 700, 1000, 1800])
def test_frame_filling_lump_is_one_instance_at_any_size(side):
    radius = int(0.4 * side)
    image, _ = draw_discs((side, side), side - side % 2, radius)
    assert Segmenter.load()(image).areas == pytest.approx([np.pi * radius**2], rel=0.08)


def test_image_may_be_a_path(samples):
    segmenter = Segmenter.load()
    assert np.array_equal(segmenter(samples[0].path).boxes, segmenter(samples[0].read_image()).boxes)


def test_lumps_of_twelve_pixels_are_detected():
    image, centers = draw_discs((240, 240), 40, 6)
    assert len(Segmenter.load()(image)) == len(centers)


def test_no_lump_is_detected_once_per_class(samples, finetuned_run):
    lumps = Segmenter.load(finetuned_run)(samples[0].read_image())
    centers = compute_centers(lumps)
    distances = np.linalg.norm(centers[:, None] - centers, axis=2)
    np.fill_diagonal(distances, np.inf)
    assert set(lumps.names) == set(CLASSES)
    assert distances.min() > 5


@pytest.mark.parametrize(
    "image", [None, np.zeros((0, 5, 3), np.uint8), np.zeros((9, 9, 3)), np.zeros((3, 9, 9), np.uint8)]
)
def test_invalid_image_is_rejected(image):
    with pytest.raises(CoalError):
        Segmenter.load()(image)


@pytest.mark.parametrize(("option", "value"), [("threshold", 2), ("scale", 0)])
def test_out_of_range_option_is_rejected(option, value):
    with pytest.raises(CoalError, match=f"{option} must be in .*, got {value}"):
        Segmenter.load(**{option: value})
