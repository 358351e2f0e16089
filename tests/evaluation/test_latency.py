from types import SimpleNamespace

import pytest

from coal_d2.evaluation import latency


class MockSegmenter:
    """Advances a mock clock on each call. The first call on an image is 10 times slower, as if it compiled a graph."""

    backend = SimpleNamespace(name="mock")

    def __init__(self):
        self.time = 0.0
        self.previous_image = None

    def __call__(self, image, threshold):
        self.time += image.seconds * (1 if image is self.previous_image else 10)
        self.previous_image = image


def measure_mock_latency(seconds_per_image, monkeypatch):
    segmenter = MockSegmenter()
    monkeypatch.setattr(latency, "perf_counter", lambda: segmenter.time)
    images = [SimpleNamespace(seconds=seconds) for seconds in seconds_per_image]
    samples = [SimpleNamespace(read_image=lambda image=image: image) for image in images]
    return latency.measure_latency(segmenter, samples)


def test_percentiles_exclude_warm_up_calls(monkeypatch):
    measurement = measure_mock_latency([0.01] * 9 + [0.03], monkeypatch)
    assert measurement == pytest.approx({"backend": "mock", "median_ms": 10, "p95_ms": 30, "calls": 30})


def test_slow_model_stops_at_the_time_budget(monkeypatch):
    assert measure_mock_latency([1.0] * 10, monkeypatch)["calls"] == 3
