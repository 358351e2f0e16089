import pytest

from coal_d2.utils import limits
from coal_d2.utils.errors import CoalError


def test_pixel_limit_is_inclusive():
    limits.check_pixels("a.png", limits.MAX_PIXELS, 1)
    with pytest.raises(CoalError, match=r"a\.png: .* megapixels"):
        limits.check_pixels("a.png", limits.MAX_PIXELS + 1, 1)


def test_instance_limit_is_inclusive():
    limits.check_instances("a.json", limits.MAX_INSTANCES_PER_IMAGE)
    with pytest.raises(CoalError, match=r"a\.json: 20001 instances"):
        limits.check_instances("a.json", limits.MAX_INSTANCES_PER_IMAGE + 1)


def test_oversized_label_file_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_LABEL_FILE_BYTES", 3)
    (tmp_path / "a.json").write_text("1234")
    with pytest.raises(CoalError, match="over the limit"):
        limits.check_label_file(tmp_path / "a.json")
