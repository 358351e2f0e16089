import errno
import json

import pytest

from coal_d2.io.output import MANIFEST_FILE, OutputDirectory, list_recorded_files, stage_file, validate_output_file
from coal_d2.utils.errors import CoalError


def write_files(output, **contents):
    with output.stage() as staging_directory:
        for name, text in contents.items():
            (staging_directory / name).write_text(text)


def write_single_file(path, text, overwrite=False, command="stream"):
    with stage_file(path, command, overwrite) as temporary_path:
        temporary_path.write_text(text)


def read_files(directory):
    return {path.name: path.read_text() for path in directory.glob("[!.]*")}


def test_rerun_replaces_previous_output_and_deletes_stale_files(tmp_path):
    output = OutputDirectory(tmp_path, "predict")
    write_files(output, result="1", stale="1")
    write_files(output, result="2")
    assert read_files(tmp_path) == {"result": "2"}


def test_rerun_keeps_user_edited_protected_and_other_command_files(tmp_path):
    output = OutputDirectory(tmp_path, "predict", is_protected=lambda name: name == "label")
    (tmp_path / "user").write_text("user")
    write_files(output, result="1", edited="1", label="1")
    (tmp_path / "edited").write_text("user")
    write_files(OutputDirectory(tmp_path, "measure"), other="1")
    write_files(output, result="2")
    assert read_files(tmp_path) == {"result": "2", "user": "user", "edited": "user", "label": "1", "other": "1"}


def test_protected_file_requires_overwrite(tmp_path):
    output = OutputDirectory(tmp_path, "predict", is_protected=lambda name: name == "label")
    write_files(output, result="1", label="1")
    with pytest.raises(CoalError, match="--overwrite"):
        write_files(output, result="2", label="2")
    assert read_files(tmp_path) == {"result": "1", "label": "1"}
    write_files(OutputDirectory(tmp_path, "predict", True, output.is_protected), label="3")
    assert read_files(tmp_path) == {"label": "3"}


@pytest.mark.parametrize(("name", "message"), [("user", "not written by"), ("edited", "changed since")])
def test_overwrite_does_not_replace_user_files(name, message, tmp_path):
    output = OutputDirectory(tmp_path, "predict", overwrite=True)
    write_files(output, edited="1")
    (tmp_path / name).write_text("user")
    with pytest.raises(CoalError, match=message):
        write_files(output, **{name: "2"})
    with pytest.raises(CoalError, match=message):
        validate_output_file(tmp_path / name, "predict", overwrite=True)
    assert read_files(tmp_path)[name] == "user"


def test_declared_names_are_validated_before_block_runs(tmp_path):
    (tmp_path / "result").write_text("user")
    with pytest.raises(CoalError, match="not written by"), OutputDirectory(tmp_path, "measure").stage(["result"]):
        pytest.fail("the block ran")


def test_file_as_output_directory_is_rejected(tmp_path):
    (tmp_path / "output").touch()
    with pytest.raises(CoalError, match="a directory is required"):
        OutputDirectory(tmp_path / "output", "measure").validate(["result"])


@pytest.mark.parametrize("previous_files", [{}, {"a": "1", "b": "1"}])
def test_full_disk_keeps_previous_output(previous_files, tmp_path):
    output = OutputDirectory(tmp_path / "output", "measure")
    if previous_files:
        write_files(output, **previous_files)
    with pytest.raises(OSError, match="No space"), output.stage() as staging_directory:
        (staging_directory / "a").write_text("2")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert read_files(output.path) == previous_files
    assert output.path.exists() == bool(previous_files)


def test_concurrent_run_is_rejected(tmp_path):
    with OutputDirectory(tmp_path, "measure").stage() as staging_directory:
        (staging_directory / "a").write_text("1")
        with pytest.raises(CoalError, match="another run"):
            write_files(OutputDirectory(tmp_path, "predict"), b="1")
    assert read_files(tmp_path) == {"a": "1"}


def test_claim_covers_matching_files_of_one_command(tmp_path):
    output = OutputDirectory(tmp_path, "train")
    output.claim(["model_*"])
    (tmp_path / "model_1").write_text("updated in place")
    (tmp_path / "notes").write_text("user")
    output.validate(["model_1"])
    with pytest.raises(CoalError, match="not written by"):
        output.validate(["notes"])
    with pytest.raises(CoalError, match="not written by"):
        OutputDirectory(tmp_path, "export").validate(["model_1"])


def test_claim_survives_later_commit(tmp_path):
    output = OutputDirectory(tmp_path, "train")
    output.claim(["model_*"])
    (tmp_path / "model_1").write_text("1")
    write_files(output, report="1")
    write_files(output, model_1="2")
    assert read_files(tmp_path) == {"model_1": "2"}


def test_find_files_returns_relative_paths(tmp_path):
    (tmp_path / "inference").mkdir()
    (tmp_path / "inference/a.json").touch()
    assert OutputDirectory(tmp_path, "train").find_files(["inference/*.json", "*.pth"]) == ["inference/a.json"]


def test_recorded_files_exclude_claims_and_other_commands(tmp_path):
    write_files(OutputDirectory(tmp_path, "predict"), a="1")
    write_files(OutputDirectory(tmp_path, "measure"), b="1")
    OutputDirectory(tmp_path, "predict").claim(["*.log"])
    assert list_recorded_files(tmp_path, "predict") == [tmp_path / "a"]


def test_manifest_entries_outside_directory_are_ignored(tmp_path):
    records = {"../outside": "0", str(tmp_path / "absolute"): "0", "inside": "0"}
    (tmp_path / MANIFEST_FILE).write_text(json.dumps({"format_version": 1, "files": {"predict": records}}))
    assert list_recorded_files(tmp_path, "predict") == [tmp_path / "inside"]


@pytest.mark.parametrize(("manifest", "message"), [([], "damaged"), ({"format_version": 99}, "format version 99")])
def test_unreadable_manifest_is_rejected(manifest, message, tmp_path):
    (tmp_path / MANIFEST_FILE).write_text(json.dumps(manifest))
    with pytest.raises(CoalError, match=message):
        write_files(OutputDirectory(tmp_path, "predict"), a="1")


def test_stage_file_requires_overwrite(tmp_path):
    write_single_file(tmp_path / "a", "1")
    write_single_file(tmp_path / "b", "1")
    with pytest.raises(CoalError, match="--overwrite"):
        write_single_file(tmp_path / "a", "2")
    write_single_file(tmp_path / "a", "3", overwrite=True)
    assert read_files(tmp_path) == {"a": "3", "b": "1"}


def test_stage_file_keeps_file_of_other_command(tmp_path):
    write_single_file(tmp_path / "a", "1", command="calibrate")
    with pytest.raises(CoalError, match="not written by"):
        write_single_file(tmp_path / "a", "2", overwrite=True)


def test_stage_file_keeps_file_created_during_block(tmp_path):
    with pytest.raises(CoalError, match="not written by"), stage_file(tmp_path / "a", "stream", True) as temporary_path:
        temporary_path.write_text("1")
        (tmp_path / "a").write_text("user")
    assert read_files(tmp_path) == {"a": "user"}


def test_stage_file_allows_concurrent_files_in_one_directory(tmp_path):
    with stage_file(tmp_path / "a", "stream", overwrite=False) as temporary_path:
        temporary_path.write_text("1")
        write_single_file(tmp_path / "b", "1")
    assert sorted(list_recorded_files(tmp_path, "stream")) == [tmp_path / "a", tmp_path / "b"]
