"""Start a run in one process or in several."""

import multiprocessing
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from detectron2.engine import launch as launch_on_gpus
from detectron2.utils import comm
from torch.multiprocessing import ProcessExitedException

from coal_d2.utils.errors import CoalError


def launch(
    main: Callable[..., Any], args: tuple[Any, ...], gpu_count: int, machine_count: int, machine_rank: int, url: str
) -> None:
    """Call `main(*args)` in each process, as Detectron2's `launch` does. Without CUDA, each machine has one process.

    Args:
        gpu_count: the number of GPUs of each machine.
        url: the address at which the processes meet, such as tcp://HOST:PORT.
    """
    if gpu_count * machine_count == 1:
        main(*args)
    elif torch.cuda.is_available():
        with forward_interrupts():
            launch_on_gpus(main, gpu_count, machine_count, machine_rank, url, args)
    elif gpu_count > 1:
        raise CoalError(f"--num-gpus {gpu_count}: CUDA is not available; remove the option")
    else:
        torch.distributed.init_process_group("gloo", init_method=url, world_size=machine_count, rank=machine_rank)
        try:
            main(*args)
            comm.synchronize()
        finally:
            torch.distributed.destroy_process_group()


@contextmanager
def forward_interrupts() -> Iterator[None]:
    """Pass Ctrl-C and SIGTERM on to the spawned processes, wait for them, and exit with their status.

    torch interrupts a spawned process when its parent dies, which would stop it before it has saved.
    """

    def terminate_children(*_: object) -> None:
        for process in multiprocessing.active_children():
            process.terminate()

    previous_handlers = {
        number: signal.signal(number, terminate_children) for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield
    except ProcessExitedException as error:
        if error.exit_code < 0:  # killed by a signal, so it has printed no reason
            raise CoalError(f"training stopped: {error}") from None
        sys.exit(error.exit_code)
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
