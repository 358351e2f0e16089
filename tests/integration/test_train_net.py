"""tools/train_net.py as a process: its output, signals and distributed training."""

import json
import os
import signal
import socket
import subprocess
import time

import pytest
from helpers import QUICK, TRAIN_NET, read_json_file, run_command

from coal_d2.checkpoint.training_checkpoints import read_last_checkpoint


def wait_until(condition, process):
    while not condition():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.001)


def get_elapsed_seconds(checkpoint):
    return checkpoint["trainer"]["hooks"]["TimeLimit"]["elapsed_seconds"]


def test_missing_data_error_says_how_to_create_some(tmp_path):
    process = run_command(command=TRAIN_NET, ok=False, cwd=tmp_path)
    assert "coal-d2 simulate --output datasets/coal_gangue" in process.stderr


def test_training_predict_and_evaluate_agree(finetuned_run, belt_data, tmp_path):
    expected = read_json_file(finetuned_run / "inference/report.json")["segm"]["AP"]
    model_options = ["--model", finetuned_run / "model.safetensors", "--backend", "onnxruntime"]
    run_command("predict", belt_data / "val", *model_options, "--threshold", 0.05, "--output", tmp_path)
    for options in (
        model_options,
        ["--results", tmp_path / "predictions.json"],
        ["--results", finetuned_run / "inference/coco_instances_results.json"],
    ):
        report = json.loads(run_command("evaluate", "--data", belt_data, "--json", *options).stdout)
        assert report["segm"]["AP"] == pytest.approx(expected, abs=0.01)


def test_run_resumes_after_a_kill_and_after_ctrl_c(belt_data, tmp_path):
    def start_training(*args):
        command = [*TRAIN_NET, "--data", belt_data, *args, "OUTPUT_DIR", tmp_path]
        return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)

    process = start_training("--minutes", "30", *QUICK, "SOLVER.CHECKPOINT_PERIOD", "1")
    wait_until(lambda: (tmp_path / "model_0000002.pth").exists(), process)
    wait_until(lambda: any(tmp_path.glob(".model_*.partial*")), process)
    process.kill()
    process.communicate()
    killed = read_last_checkpoint(tmp_path)

    process = start_training("--resume")
    wait_until(lambda: int((tmp_path / "last_checkpoint").read_text()[6:13]) > killed["iteration_count"], process)
    process.send_signal(signal.SIGINT)
    assert "--resume to continue" in process.communicate()[1]
    assert process.returncode == 130
    interrupted = read_last_checkpoint(tmp_path)
    assert get_elapsed_seconds(interrupted) > get_elapsed_seconds(killed)
    assert "MINUTES: 30" in (tmp_path / "config.yaml").read_text()

    overrides = ["OUTPUT_DIR", tmp_path, "SOLVER.MAX_ITER", interrupted["iteration_count"] + 2]
    process = run_command("--data", belt_data, "--resume", *overrides, command=TRAIN_NET)
    assert "Evaluation results for segm" in process.stdout
    assert not any(tmp_path.glob(".*.partial*"))


def test_sigterm_to_the_process_group_saves_the_run(belt_data, tmp_path):
    overrides = [*QUICK, "DATALOADER.NUM_WORKERS", "1", "SOLVER.CHECKPOINT_MINUTES", "60", "OUTPUT_DIR", tmp_path]
    command = [*TRAIN_NET, "--data", belt_data, "--minutes", "30", *overrides]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        assert any("iter: 1 " in line for line in process.stderr)
        os.killpg(process.pid, signal.SIGTERM)
        os.killpg(process.pid, signal.SIGTERM)
        try:
            errors = process.communicate(timeout=120)[1]
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    assert f"Saved at iteration {read_last_checkpoint(tmp_path)['iteration_count']}:" in errors
    assert "Traceback" not in errors


def test_two_gloo_processes_train_and_one_reports(belt_data, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"tcp://127.0.0.1:{server.getsockname()[1]}"
    options = ["--data", belt_data, "--num-machines", "2", "--dist-url", url]
    overrides = [*QUICK, "OUTPUT_DIR", tmp_path, "SOLVER.MAX_ITER", "4"]
    command = ["env", "OMP_NUM_THREADS=1", "GLOO_SOCKET_IFNAME=lo", *TRAIN_NET, *options]
    processes = [
        subprocess.Popen([*command, "--machine-rank", rank, *overrides], stdout=subprocess.PIPE, text=True)
        for rank in "01"
    ]
    try:
        outputs = [process.communicate(timeout=240)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0]
    assert ["Evaluation results" in output for output in outputs] == [True, False]
    assert read_json_file(tmp_path / "inference/report.json")["segm"]["AP"] > 0
