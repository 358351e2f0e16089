from pathlib import Path

from coal_d2.io.listing import list_visible_files, make_unique_names


def test_listing_skips_hidden_and_system_files(tmp_path):
    for name in ("a/10.png", "a/2.png", "a/Thumbs.db", "a/.hidden", ".git/b.png", "__MACOSX/c.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert list_visible_files(tmp_path) == [tmp_path / "a/2.png", tmp_path / "a/10.png"]


def test_unique_names_ignore_case_and_suffix():
    paths = [Path("x/a.png"), Path("y/A.jpg"), Path("b.png")]
    assert make_unique_names(paths, reserved=["b"]) == ["a.png", "A-2.jpg", "b-2.png"]
