import pytest

from coal_d2 import CoalError
from coal_d2.belt.calibration_resolution import ResolutionValidator


@pytest.mark.parametrize(
    ("reference_size", "image_size"),
    [((480, 640), (240, 320)), ((480, 640), (1080, 1920)), ((480, 640), (320, 240)), ((421, 704), (842, 1408))],
)
def test_other_resolution_is_rejected(reference_size, image_size):
    with pytest.raises(CoalError, match=rf"a\.jpg: its resolution is {image_size[1]}x{image_size[0]}"):
        ResolutionValidator(reference_size).validate(image_size, "a.jpg")


@pytest.mark.parametrize("image_size", [(720, 1280), (379, 430), (951, 1268)])
def test_crop_is_accepted_and_recorded(image_size):
    validator = ResolutionValidator((960, 1280))
    validator.validate(image_size, "a.jpg")
    assert validator.crop_sizes == {image_size}


def test_rotated_image_is_not_a_crop():
    validator = ResolutionValidator((480, 640))
    validator.validate((640, 480), "a.jpg")
    assert not validator.crop_sizes


def test_reference_is_the_most_common_size():
    validator = ResolutionValidator()
    validator.select_reference([(240, 320), (480, 640), (480, 640)])
    assert validator.reference_size == (480, 640)
