import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from coal_d2 import Segmenter
from coal_d2.inference.backends import openvino_engine

COMPILATION_TIMEOUT_SECONDS = 60


def test_first_runs_are_serialized(monkeypatch):
    """Concurrent first runs can deadlock inside OpenVINO's binding."""
    original_infer = openvino_engine._infer
    active_requests = []
    concurrency_levels = []

    def record_concurrency(request, inputs):
        active_requests.append(request)
        time.sleep(0.05)
        concurrency_levels.append(len(active_requests))
        active_requests.remove(request)
        return original_infer(request, inputs)

    monkeypatch.setattr(openvino_engine, "_infer", record_concurrency)
    segmenters = [Segmenter.load(backend="openvino").copy_for_worker(2) for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda segmenter: segmenter(np.zeros((32, 32), np.uint8)), segmenters))
    assert len(concurrency_levels) >= 2
    assert set(concurrency_levels) == {1}


def test_static_head_matches_dynamic_head(samples):
    segmenter = Segmenter.load(backend="openvino")
    image = samples[0].read_image()
    expected = segmenter(image)
    deadline = time.monotonic() + COMPILATION_TIMEOUT_SECONDS
    while len(segmenter.backend.engine._static_head_requests) < 2:
        assert time.monotonic() < deadline, "Timed out waiting for two static heads to be compiled"
        segmenter(image)
    actual = segmenter(image)
    assert len(expected) > 5
    assert np.array_equal(actual.boxes, expected.boxes)
    assert actual.scores == pytest.approx(expected.scores, abs=1e-4)
