"""Measures the inference latency of a segmenter."""

from collections.abc import Sequence
from time import perf_counter
from typing import Any

import numpy as np

from coal_d2.data.dataset import Sample
from coal_d2.inference.segmenter import Segmenter

_MAX_IMAGES = 10
_WARMUP_CALLS = 2
_TIMED_CALLS = 3
_TIME_BUDGET_SECONDS = 5.0


def measure_latency(segmenter: Segmenter, samples: Sequence[Sample], threshold: float | None = None) -> dict[str, Any]:
    """Time `segmenter` from a decoded image to its `Lumps`, with a batch size of 1.

    Up to 10 evenly spaced samples are timed, and no further image is started after 5 seconds. Each image has its own
    warm-up, because the backends compile a graph for each input shape.

    Args:
        segmenter: the model.
        samples: the images to choose from.
        threshold: the minimum score, which decides how many masks are computed. None uses the model's threshold.

    Returns:
        The `latency` section of a report: `backend`, `median_ms`, `p95_ms` and the number of timed `calls`.
    """
    sample_indices = np.linspace(0, len(samples) - 1, min(_MAX_IMAGES, len(samples))).astype(int)
    deadline = perf_counter() + _TIME_BUDGET_SECONDS
    durations_ms = []
    for sample_index in sample_indices:
        image = samples[sample_index].read_image()
        for _ in range(_WARMUP_CALLS):
            segmenter(image, threshold=threshold)
        for _ in range(_TIMED_CALLS):
            start_time = perf_counter()
            segmenter(image, threshold=threshold)
            durations_ms.append(1000 * (perf_counter() - start_time))
        if perf_counter() > deadline:
            break
    return {
        "backend": segmenter.backend.name,
        "median_ms": float(np.median(durations_ms)),
        "p95_ms": float(np.percentile(durations_ms, 95)),
        "calls": len(durations_ms),
    }
