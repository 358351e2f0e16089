import pytest

from coal_d2 import CoalError, Segmenter
from coal_d2.inference.batch import segment_files
from coal_d2.io.inputs import ImageSource


class TopOneSegmenter(Segmenter):
    def __call__(self, image):
        return super().__call__(image)[:1]


@pytest.fixture
def sources(samples):
    """Enough files for each worker to get its own engine."""
    return [ImageSource(sample.path) for sample in samples] * 3


def count_lumps(predictor, sources):
    return [count for _, count in segment_files(predictor, sources, lambda source, image, lumps: len(lumps))]


def test_worker_engines_match_sequential_inference(samples, sources):
    segmenter = Segmenter.load()
    assert count_lumps(segmenter, sources) == [len(segmenter(sample.read_image())) for sample in samples] * 3


def test_workers_preserve_a_segmenter_subclass(sources):
    assert count_lumps(TopOneSegmenter.load(), sources) == [1] * len(sources)


def test_predictor_may_be_a_function(sources):
    segmenter = Segmenter.load()
    assert count_lumps(lambda image: segmenter(image)[:1], sources) == [1] * len(sources)


def test_unreadable_file_yields_its_error_and_later_files_are_processed(sources, tmp_path):
    (tmp_path / "corrupt.png").write_text("not an image")
    error, lump_count = count_lumps(Segmenter.load(), [ImageSource(tmp_path / "corrupt.png"), sources[0]])
    assert isinstance(error, CoalError)
    assert lump_count > 5
