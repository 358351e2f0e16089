"""Behavior that all commands share: error messages, password redaction and custom imports."""

import socket

import pytest
from helpers import run_command
from typer.main import get_command

from coal_d2.cli.main import app


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["predict", "nowhere", "--output", "o"], "nowhere: no images or videos"),
        (["evaluate", "--data", "."], "no COCO, LabelMe"),
        (["measure", "a.jpg", "--mm-per-pixel", "0", "--output", "o"], "above 0"),
        (["export", "--model", "gone.safetensors", "--output", "o"], "no model there"),
        (["simulate", "--size", "99999x99999", "--output", "o"], "megapixels"),
        (["serve", "--custom-imports", "missing_module"], "missing_module: module not found"),
    ],
)
def test_user_error_is_one_line(arguments, message, tmp_path):
    (line,) = run_command(*arguments, ok=False, cwd=tmp_path).stderr.splitlines()
    assert message in line


@pytest.mark.parametrize(
    "arguments",
    [
        ["stream", "URL"],
        ["stream", "URL", "URL"],
        ["measure", "URL", "--output", "o"],
        ["predict", "URL", "--output", "o"],
        ["calibrate", "URL", "--aruco-mm", "9", "--output", "o"],
        ["data", "check", "URL"],
        ["evaluate", "--data=URL"],
        ["stream", "a.mp4", "--line", "URL"],
    ],
)
def test_password_is_never_printed(arguments, tmp_path):
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))  # Bound but not listening, so connections are refused.
        url = f"rtsp://user:se'cret@127.0.0.1:{closed_port.getsockname()[1]}/x?key=cret"
        result = run_command(*[argument.replace("URL", url) for argument in arguments], ok=False, cwd=tmp_path)
    assert result.stderr
    assert "cret" not in result.stderr + result.stdout


@pytest.mark.parametrize(
    "name", ["train", "evaluate", "predict", "export", "measure", "stream", "label", "compare", "serve"]
)
def test_model_commands_have_custom_imports_option(name):
    assert ["--custom-imports"] in [parameter.opts for parameter in get_command(app).commands[name].params]


def test_custom_modules_are_imported_in_order_before_command_runs(tmp_path):
    (tmp_path / "first_plugin.py").write_text("print('first')")
    (tmp_path / "plugins").mkdir()
    (tmp_path / "plugins/second_plugin.py").write_text("print('second')")
    options = ["--custom-imports", "first_plugin", "--custom-imports", "plugins/second_plugin.py"]
    result = run_command("predict", "nowhere", "--output", "o", *options, ok=False, cwd=tmp_path)
    assert result.stdout.split() == ["first", "second"]
    assert "no images or videos" in result.stderr
