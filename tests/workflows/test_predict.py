import pytest
from helpers import draw_discs, read_json_file

from coal_d2 import CoalError
from coal_d2.io.images import write_image
from coal_d2.workflows.predict import predict_lumps


@pytest.fixture
def image_path(tmp_path):
    image, _ = draw_discs((192, 256), spacing=64, radius=20)
    write_image(tmp_path / "belt.jpg", image)
    return tmp_path / "belt.jpg"


def test_result_equals_the_predictions_file(image_path, tmp_path):
    result = predict_lumps(str(image_path), output_directory=str(tmp_path / "output"))
    assert result.coco["annotations"]
    assert result.coco == read_json_file(tmp_path / "output" / "predictions.json")


def test_no_file_is_written_without_an_output_directory(image_path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = predict_lumps(image_path)
    assert [entry["file_name"] for entry in result.coco["images"]] == ["belt.jpg"]
    assert list(tmp_path.iterdir()) == [image_path]


def test_labelme_format_requires_an_output_directory(image_path):
    with pytest.raises(CoalError, match="requires output_directory"):
        predict_lumps(image_path, label_format="labelme")


def test_pre_labels_beside_their_image_refer_to_it_without_a_copy(image_path, tmp_path):
    predict_lumps(image_path, output_directory=tmp_path, label_format="labelme", overlays=False)
    assert read_json_file(tmp_path / "belt.json")["imagePath"] == "belt.jpg"
    assert list(tmp_path.rglob("*.jpg")) == [image_path]
