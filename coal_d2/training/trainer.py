"""The training loop. Everything else that happens during training is a hook in `hooks/`."""

import math
import time
from collections.abc import Generator, Iterable
from typing import Any

import torch
from detectron2.engine import TrainerBase, create_ddp_model
from detectron2.utils import comm
from detectron2.utils.events import EventStorage
from torch import nn

from coal_d2.utils.errors import CoalError


class Trainer(TrainerBase):
    """Detectron2's SimpleTrainer with mixed precision on any device, and a `max_iter` that hooks may change.

    Hooks can use `model`, `optimizer`, `storage`, `iter` and `max_iter`, as with Detectron2's trainers.
    """

    def __init__(
        self,
        model: nn.Module,
        data_loader: Iterable[list[dict[str, Any]]],
        optimizer: torch.optim.Optimizer,
        *,
        use_amp: bool = False,
        ddp_options: dict[str, Any] | None = None,
    ) -> None:
        """
        Args:
            model: returns a dictionary of losses in training mode.
            data_loader: an endless iterable of batches.
            use_amp: compute in float16 on a GPU, or in bfloat16 on a CPU.
            ddp_options: keyword arguments for DistributedDataParallel, which is used with several processes.
        """
        super().__init__()
        self.model = model
        self.data_loader = data_loader
        self.optimizer = optimizer
        self.use_amp = use_amp
        self.device_type = next(model.parameters()).device.type
        self.grad_scaler = torch.amp.GradScaler(enabled=use_amp and self.device_type == "cuda")
        device_options = {"device_ids": None} if self.device_type == "cpu" else {}
        self._ddp_model = create_ddp_model(model, **(ddp_options or {}), **device_options)

    def train(self, start_iter: int, max_iter: int) -> None:
        """Run the iterations from `start_iter` until `self.max_iter`."""
        self.iter = self.start_iter = start_iter
        self.max_iter = max_iter
        self.model.train()
        self._batches = iter(self.data_loader)
        with EventStorage(start_iter) as self.storage:
            try:
                self.before_train()
                while self.iter < self.max_iter:
                    self.before_step()
                    self.run_step()
                    self.after_step()
                    self.iter += 1
            finally:
                self.after_train()
                self._stop_loader_workers()

    def _stop_loader_workers(self) -> None:
        """The workers ignore SIGTERM, so the interpreter would wait for them forever at exit."""
        if isinstance(self._batches, Generator):
            self._batches.close()
        del self._batches

    def run_step(self) -> None:
        start_time = time.perf_counter()
        batch = next(self._batches)
        data_time = time.perf_counter() - start_time

        with torch.autocast(self.device_type, enabled=self.use_amp):
            losses = self._ddp_model(batch)
        self.optimizer.zero_grad()
        self.grad_scaler.scale(sum(losses.values())).backward()
        self._record_losses(losses)
        self.grad_scaler.step(self.optimizer)
        self.grad_scaler.update()
        self.storage.put_scalars(data_time=data_time, time=time.perf_counter() - start_time)

    def _record_losses(self, losses: dict[str, torch.Tensor]) -> None:
        """Record the mean of each loss over all processes. A loss that is not finite stops every process."""
        # One tensor, so that the host waits for a GPU only once.
        local_values = torch.stack([loss.detach().float() for loss in losses.values()]).tolist()
        gathered_values = comm.all_gather(local_values)
        values = [sum(column) / len(column) for column in zip(*gathered_values)]
        if not math.isfinite(sum(values)):
            raise CoalError(
                f"the loss became NaN at iteration {self.iter}, and the earlier checkpoints are intact; continue with "
                "--resume and a lower learning rate (SOLVER.BASE_LR, or optimizer.lr in a LazyConfig)"
            )
        self.storage.put_scalars(total_loss=sum(values), **dict(zip(losses, values)))

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        state["optimizer"] = self.optimizer.state_dict()
        state["grad_scaler"] = self.grad_scaler.state_dict()
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the optimizer's moments and the hooks. Hyperparameters stay those of the current config."""
        super().load_state_dict(state)
        optimizer_state = self.optimizer.state_dict()
        group_sizes = [len(group["params"]) for group in optimizer_state["param_groups"]]
        stored_sizes = [len(group["params"]) for group in state["optimizer"]["param_groups"]]
        if group_sizes != stored_sizes:
            raise ValueError(f"parameter group sizes mismatch: checkpoint={stored_sizes}, optimizer={group_sizes}")
        self.optimizer.load_state_dict(optimizer_state | {"state": state["optimizer"]["state"]})
        if state.get("grad_scaler"):
            self.grad_scaler.load_state_dict(state["grad_scaler"])
