"""Segments many files, overlapping decoding and output with inference."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from coal_d2.inference.segmenter import Segmenter
from coal_d2.io.inputs import ImageSource
from coal_d2.structures.lumps import LumpPredictor, Lumps
from coal_d2.utils.cpu import get_cpu_count
from coal_d2.utils.errors import CoalError

_MAX_WORKER_COUNT = 4
_PENDING_FILES_PER_WORKER = 2
# A small network gains little from a second core, so one engine for each worker is faster. From this many files on,
# that repays compiling the network again.
_MIN_FILES_FOR_WORKER_ENGINES = 50


def segment_files[Result](
    segmenter: LumpPredictor,
    sources: Sequence[ImageSource],
    process_result: Callable[[ImageSource, np.ndarray, Lumps], Result],
) -> Iterator[tuple[ImageSource, Result | CoalError]]:
    """Segment image files on a thread pool.

    Args:
        segmenter: a Segmenter, or any function from an image to its lumps.
        sources: the images.
        process_result: called on a worker thread with each source, its BGR image and its lumps.

    Yields:
        Each source, in order, with the return value of `process_result`, or the error from reading or segmenting it.
    """
    worker_count = min(_MAX_WORKER_COUNT, get_cpu_count())
    worker_state = threading.local()
    predictor_lock = threading.Lock()

    def predict_with_lock(image: np.ndarray) -> Lumps:
        with predictor_lock:
            return segmenter(image)

    def initialize_worker() -> None:
        if not isinstance(segmenter, Segmenter):  # a user's own predictor may not be thread-safe
            worker_state.predict = predict_with_lock
        elif len(sources) >= _MIN_FILES_FOR_WORKER_ENGINES:
            worker_state.predict = segmenter.copy_for_worker(worker_count)
        else:
            worker_state.predict = segmenter

    def process_source(source: ImageSource) -> tuple[ImageSource, Result | CoalError]:
        try:
            image = source.read()
            lumps = worker_state.predict(image)
        except CoalError as error:
            if str(error).startswith(str(source.path)):
                return source, error
            return source, CoalError(f"{source}: {error}")
        return source, process_result(source, image, lumps)

    pending: deque[Future[tuple[ImageSource, Result | CoalError]]] = deque()
    with ThreadPoolExecutor(worker_count, initializer=initialize_worker) as pool:
        for source in sources:
            pending.append(pool.submit(process_source, source))
            if len(pending) > _PENDING_FILES_PER_WORKER * worker_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
