"""Files of earlier format versions, with the results that the release which wrote them returned.

formats_v1 was written by commit 2faffc7. formats_v2 and formats_v3 hold the same models, as commits b5f5113 and 9e7d9cc
saved and exported them. formats_v4 was written by commit dd73014, and its README.txt has the commands.
"""

import hashlib
import shutil

import numpy as np
import pytest
from helpers import ROOT, read_json_file

from coal_d2 import Segmenter, read_image
from coal_d2.belt.calibration import Calibration
from coal_d2.belt.sizing.correction import Correction
from coal_d2.service.store import Store

TESTS_DIRECTORY = ROOT / "tests"
V1_DIRECTORY = TESTS_DIRECTORY / "formats_v1"
V4_DIRECTORY = TESTS_DIRECTORY / "formats_v4"
V1_EXPECTED = read_json_file(V1_DIRECTORY / "expected.json")
V4_EXPECTED = read_json_file(V4_DIRECTORY / "expected.json")

# Maps the keys of expected.json to the attributes of IntervalStatistics.
STATISTICS_ATTRIBUTES = {
    "seconds": "seconds",
    "bad_seconds": "bad_seconds",
    "lumps": "lump_count",
    "oversize": "oversize_count",
    "foreign": "foreign_count",
    "tonnes": "tonnes",
    "distance": "distance",
    "judged": "classified_seconds",
    "loaded": "load_seconds",
    "fine": "fines_seconds",
    "fine_tonnes": "fines_tonnes",
    "finest": "min_resolved_size",
    "classes": "class_tonnes",
}


def assert_lumps_match(lumps, expected):
    assert len(lumps) > 1
    assert lumps.names == expected["names"]
    assert np.abs(lumps.boxes - expected["boxes"]).max() <= 1
    assert lumps.areas == pytest.approx(expected["areas"], abs=3)
    assert lumps.scores == pytest.approx(expected["scores"], abs=2e-3)


def assert_statistics_match(statistics, expected):
    for key, attribute in STATISTICS_ATTRIBUTES.items():
        assert getattr(statistics, attribute) == pytest.approx(expected[key]), key
    nonzero_bins = {str(index): tonnes for index, tonnes in enumerate(statistics.histogram.tolist()) if tonnes}
    assert nonzero_bins == pytest.approx(expected["histogram"])


@pytest.mark.parametrize("model", ["detector", "semantic"])
@pytest.mark.parametrize(
    ("path_template", "backend"),
    [
        ("formats_v1/{}/model.safetensors", "torch"),
        ("formats_v1/{}/model.safetensors", "onnxruntime"),
        ("formats_v1/{}/model_final.pth", "torch"),
        ("formats_v1/{}/model_0000400.pth", "torch"),
        ("formats_v1/{}_bundle", "onnxruntime"),
        ("formats_v2/{}/model.safetensors", "torch"),
        ("formats_v2/{}/bundle.json", "onnxruntime"),
        ("formats_v3/{}/model.safetensors", "torch"),
        ("formats_v3/{}/bundle.json", "onnxruntime"),
    ],
)
def test_model_of_versions_1_to_3_returns_the_same_lumps(model, path_template, backend):
    threshold = None
    if path_template.endswith(".pth"):  # these files store no threshold
        threshold = read_json_file(V1_DIRECTORY / f"{model}_bundle" / "bundle.json")["model"]["threshold"]
    segmenter = Segmenter.load(TESTS_DIRECTORY / path_template.format(model), backend, threshold=threshold)
    assert_lumps_match(segmenter(read_image(V1_DIRECTORY / "belt.jpg")), V1_EXPECTED[model])


@pytest.mark.parametrize("file_name", V4_EXPECTED["models"])
def test_model_of_version_4_returns_the_same_lumps(file_name):
    expected = V4_EXPECTED["models"][file_name]
    segmenter = Segmenter.load(V4_DIRECTORY / file_name, expected["backend"])
    image = read_image(V4_DIRECTORY / "belt.jpg")
    assert list(segmenter.classes) == expected["classes"]
    assert segmenter.spec.threshold == expected["threshold"]
    assert_lumps_match(segmenter(image), expected["default_threshold"])
    assert_lumps_match(segmenter(image, 0.05), expected["threshold_0.05"])


def test_camera_file_of_version_1_has_the_same_geometry():
    camera = Calibration.read(V1_DIRECTORY / "camera.json")
    assert camera.to_belt([[30, 40], [200, 150]]) == pytest.approx(np.array(V1_EXPECTED["camera"]), abs=1e-3)
    assert camera.direction == "down"
    assert camera.image_size == (192, 256)
    assert len(camera.roi_polygon) == 4


def test_camera_file_with_a_lens_has_the_same_geometry():
    expected = V4_EXPECTED["camera"]
    camera = Calibration.read(V4_DIRECTORY / "camera.json")
    assert camera.to_belt(expected["image_points"]) == pytest.approx(np.array(expected["belt_points_mm"]))
    pixel_areas = [camera.compute_pixel_area(x, y) for x, y in expected["image_points"]]
    assert pixel_areas == pytest.approx(expected["pixel_areas_mm2"])
    assert camera.direction == expected["direction"]
    assert list(camera.image_size) == expected["image_size"]
    assert camera.roi_polygon.tolist() == expected["outline"]


def test_correction_file_of_version_1_returns_the_same_size():
    assert Correction.read(V1_DIRECTORY / "correction.json")(40) == pytest.approx(V1_EXPECTED["correction"])


@pytest.fixture
def store(tmp_path):
    shutil.copy(V4_DIRECTORY / "history.sqlite", tmp_path)
    opened_store = Store(tmp_path / "history.sqlite")
    yield opened_store
    opened_store.close()


def test_database_returns_the_same_statistics(store):
    expected = V4_EXPECTED["history"]
    trend = store.get_trend("belt", range(expected["start"], expected["end"] + 1, 60))
    trend = {timestamp: statistics for timestamp, statistics in trend.items() if statistics.seconds}
    assert list(map(str, trend)) == list(expected["minutes"])
    for timestamp, statistics in trend.items():
        assert_statistics_match(statistics, expected["minutes"][str(timestamp)])
    assert_statistics_match(store.get_total("belt", expected["start"], expected["end"]), expected["total"])


def test_database_returns_the_same_alarms_and_snapshots(store):
    expected = V4_EXPECTED["history"]
    alarm_ids = [alarm.id for alarm in store.get_alarms(100)]
    assert alarm_ids == [alarm["id"] for alarm in expected["alarms"]]
    digests = {str(alarm_id): hashlib.sha256(store.get_snapshot(alarm_id)).hexdigest() for alarm_id in alarm_ids}
    assert digests == expected["image_sha256"]
