"""The one training loop: resumable, and the same on any device and any number of processes."""

import io
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.utils import broadcast_object_list
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from houghnet.models.errors import DataError
from houghnet.models.files import write_atomically
from houghnet.training.engine.optimizers import make_optimizers
from houghnet.training.recipe import Schedule
from houghnet.training.tasks.task import Task

REPORTS = 20
SAVE_EVERY_SECONDS = 60
CLOCK_EVERY_STEPS = 5


def rate_share(schedule: Schedule, epoch: float, progress: float) -> float:
    """In steps, or else a short warm-up, a plateau, then a straight line to zero."""
    if schedule.drops:
        return 0.1 ** sum(epoch >= drop for drop in schedule.drops)
    return min(progress / 0.03, 1, (1 - progress) / 0.6)


class Loop:
    """Trains a task, from `state_file` if that exists. With `seconds`, it takes as many steps as
    fit in that time, whatever the schedule's epochs.

    `AveragedModel` would make a GPU wait for the host at each step, and Accelerate's saved state is
    not written atomically, so neither is used.
    """

    def __init__(
        self,
        task: Task,
        schedule: Schedule,
        accelerator: Accelerator,
        state_file: Path,
        seconds: float | None = None,
    ) -> None:
        self.task = task.to(accelerator.device).to(memory_format=torch.channels_last)
        self.schedule, self.accelerator, self.state_file = schedule, accelerator, state_file
        self.learning = {k: v for k, v in task.named_parameters() if v.requires_grad}
        self.averaged = [parameter.detach().clone() for parameter in self.learning.values()]
        dtype = torch.bfloat16 if accelerator.mixed_precision == "bf16" else torch.float32
        self.optimizers = make_optimizers(self.learning, task.rates, schedule, dtype)
        self.seconds, self.spent = seconds, 0.0
        self.step, self.steps = 0, schedule.epochs * task.steps_per_epoch
        if seconds:
            self.steps = max(self.steps, REPORTS * CLOCK_EVERY_STEPS)
        if state_file.exists():
            self._load()

    def run(
        self, on_step: Callable[[], None], on_report: Callable[[int, dict[str, float]], None]
    ) -> None:
        """Leaves the averaged weights in the task, as they also are during `on_report`.

        That is given its number, up to REPORTS, and the mean losses since the last one.
        """
        handler = DistributedDataParallelKwargs(find_unused_parameters=self.task.leaves_out)
        self.accelerator.ddp_handler = handler
        parallel = self.accelerator.prepare_model(self.task.train())
        batches, losses = self.task.batches(self.step), defaultdict(list)
        reported, saved_at = REPORTS * self.step // self.steps, time.monotonic()
        pace: list[float] = []
        while self.step < self.steps:
            began = time.monotonic()
            self.task.progress = (self.step + 0.5) / self.steps
            for name, loss in self._advance(parallel, next(batches)).items():
                losses[name].append(loss.detach())
            pace.append(time.monotonic() - began)
            self.spent += pace[-1]
            if self.seconds and len(pace) % CLOCK_EVERY_STEPS == 0:
                self._fit_the_clock(self.seconds, pace)
            on_step()
            if (report := REPORTS * self.step // self.steps) > reported:
                self._check_finite()
                means = {name: torch.stack(seen).mean().item() for name, seen in losses.items()}
                with self._averaged_weights():
                    on_report(reported := report, means)
                losses.clear()
            # A short run is saved halfway too.
            due = time.monotonic() - saved_at > SAVE_EVERY_SECONDS
            if due or self.step in (self.steps // 2, self.steps):
                self._save()
                saved_at = time.monotonic()
        self.accelerator.unwrap_model(parallel, keep_fp32_wrapper=False)
        self._swap()
        self.task.eval()

    def _advance(self, parallel: nn.Module, batch: tuple[Any, ...]) -> dict[str, Tensor]:
        losses: dict[str, Tensor] = parallel(*batch)
        self.accelerator.backward(sum(losses.values()))
        parameters = list(self.learning.values())
        nn.utils.clip_grad_norm_(parameters, 10.0)
        share = rate_share(self.schedule, self.step / self.task.steps_per_epoch, self.task.progress)
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = group["peak"] * share
            optimizer.step()
            optimizer.zero_grad()
        self.step += 1
        average = get_ema_multi_avg_fn(1 - 1 / (1 + 0.05 * self.step))  # over the last twentieth
        average(self.averaged, parameters, None)
        return losses

    def _fit_the_clock(self, seconds: float, pace: list[float]) -> None:
        """The first steps are slow, so the pace is the later half's."""
        recent = pace[len(pace) // 2 :]
        left = math.floor((seconds - self.spent) * len(recent) / sum(recent))
        self.steps = broadcast_object_list([self.step + max(left, 0)])[0]

    def _check_finite(self) -> None:
        if not nn.utils.get_total_norm(self.averaged).isfinite():
            raise DataError(f"the loss diverged before step {self.step}: lower learning_rate")

    @contextmanager
    def _averaged_weights(self) -> Iterator[None]:
        self._swap()
        self.task.eval()
        yield
        self.task.train()
        self._swap()

    @torch.no_grad()
    def _swap(self) -> None:
        for parameter, averaged in zip(self.learning.values(), self.averaged, strict=True):
            kept = parameter.clone()
            parameter.copy_(averaged)
            averaged.copy_(kept)

    def changing(self) -> dict[str, Tensor]:
        """All of the task's state but its frozen weights."""
        frozen = dict(self.task.named_parameters(remove_duplicate=False)).keys() - self.learning
        return {k: v for k, v in self.task.state_dict().items() if k not in frozen}

    def _save(self) -> None:
        if not self.accelerator.is_main_process:
            return
        self._check_finite()
        state = {
            "task": self.changing(),
            "averaged": self.averaged,
            "optimizers": [optimizer.state_dict() for optimizer in self.optimizers],
            "clock": (self.step, self.steps, self.spent),
        }
        torch.save(state, buffer := io.BytesIO())
        write_atomically(self.state_file, buffer.getvalue())

    def _load(self) -> None:
        state = torch.load(self.state_file, map_location="cpu", weights_only=True)
        self.task.load_state_dict(self.changing() | state["task"], strict=False)
        self.averaged = [tensor.to(self.accelerator.device) for tensor in state["averaged"]]
        for optimizer, stored in zip(self.optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(stored)
        self.step, self.steps, self.spent = state["clock"]
