import signal
import subprocess
import sys

SCRIPT = """
import sys, time, pathlib, torch.multiprocessing
from coal_d2.training.launch import forward_interrupts
from coal_d2.utils.signals import defer_interrupts

def run_rank(rank, directory):
    with defer_interrupts() as interrupted:
        print("ready", flush=True)
        interrupted.wait(120)
        time.sleep(0.5)
        pathlib.Path(directory, "saved").touch()
    sys.exit(130)

if __name__ == "__main__":
    with forward_interrupts():
        torch.multiprocessing.spawn(run_rank, (sys.argv[1],))
"""


def test_sigterm_to_the_launcher_lets_its_process_save(tmp_path):
    (tmp_path / "launcher.py").write_text(SCRIPT)
    command = [sys.executable, tmp_path / "launcher.py", tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "ready\n"
        process.send_signal(signal.SIGTERM)
        _, errors = process.communicate(timeout=100)
    assert (tmp_path / "saved").exists()
    assert process.returncode == 130
    assert "Traceback" not in errors
