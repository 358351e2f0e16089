import os

import pytest

from coal_d2.io.files import read_json, read_text, read_yaml, validate_format_version, write_atomically, write_json
from coal_d2.utils.errors import CoalError


@pytest.mark.parametrize(
    ("read", "content", "message"),
    [
        (read_json, b"{", "not valid JSON"),
        (read_json, bytes(range(256)), "not text in a known encoding"),
        (read_yaml, b"a: [", "not plain YAML"),
        (read_yaml, b"- a", "key: value"),
    ],
)
def test_malformed_file_is_one_line_error(read, content, message, tmp_path):
    (tmp_path / "input").write_bytes(content)
    with pytest.raises(CoalError, match=f"input: .*{message}.*$"):
        read(tmp_path / "input")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ('password = "ä$§%&ß€x"\n', "utf-8"),
        ("煤\n矸石\n", "utf-8-sig"),
        ("煤\n矸石\n", "utf-16"),
        ("煤\n矸石\n", "utf-32"),
        ("煤\n矸石\n", "gbk"),
        ('{"shapes": [{"label": "矸石", "points": [[1, 2], [3, 4]]}]}\n', "gbk"),
        ("粒級(㎜),產率(%)\n50–25,10\n25–13,50\n", "gbk"),
        ("Size (µm);Passing %\n500;10\n1000;50\n", "cp1252"),
        ("carbón\nestéril\n", "cp1252"),
        ("Größe;Rückstand\n10;5\n", "cp1252"),
        ("Уголь, пустая порода\n", "cp1251"),
    ],
)
def test_text_is_decoded_in_its_encoding(text, encoding, tmp_path):
    (tmp_path / "input").write_text(text, encoding, newline="\r\n")
    assert read_text(tmp_path / "input") == text


def test_json_round_trips_non_utf8_file_name(tmp_path):
    names = [os.fsdecode(b"caf\xe9.jpg"), "煤.jpg"]
    write_json(tmp_path / "a.json", names)
    assert read_json(tmp_path / "a.json") == names


def test_failed_atomic_write_keeps_original(tmp_path):
    path = tmp_path / "a.txt"
    path.write_text("original")
    with pytest.raises(RuntimeError), write_atomically(path) as temporary_path:
        temporary_path.write_text("partial")
        raise RuntimeError
    assert path.read_text() == "original"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("version", [0, 3, None, "x"])
def test_unsupported_format_version_is_rejected(version):
    with pytest.raises(CoalError, match="reads up to 2"):
        validate_format_version("a.json", version, 2)
