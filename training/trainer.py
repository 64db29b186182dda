"""Runs a task's stage: the loop, with progress, curves, and the choice of the best weights."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from random import Random

import torch
from accelerate import Accelerator
from rich.progress import Progress
from safetensors.torch import load_file, save

from houghnet.inference.preprocess.images import Pixels
from houghnet.models.files import write_atomically
from houghnet.models.network import Tensors
from houghnet.training.augment.views import View
from houghnet.training.engine.history import History
from houghnet.training.engine.loop import REPORTS, Loop
from houghnet.training.engine.run import Run, identify
from houghnet.training.evaluation.metrics import Scores
from houghnet.training.inputs import read_inputs
from houghnet.training.recipe import Schedule
from houghnet.training.tasks.task import Task

VALIDATIONS = 4
"""Half as many, where they would see over a tenth as many images as the training does."""


def make_accelerator() -> Accelerator:
    """bfloat16 where the hardware has it. ACCELERATE_MIXED_PRECISION=no forces float32."""
    on_gpu = torch.cuda.is_available()
    flags = torch.cpu.get_capabilities()
    halved = torch.cuda.is_bf16_supported(False) if on_gpu else flags.get("avx512_bf16", False)
    precision = os.environ.get("ACCELERATE_MIXED_PRECISION", "bf16" if halved else "no")
    torch.backends.cuda.matmul.allow_tf32 = precision == "bf16"
    return Accelerator(cpu=not on_gpu, mixed_precision=precision)


def save_tensors(tensors: Tensors, file: Path) -> None:
    write_atomically(file, save({key: value.cpu().contiguous() for key, value in tensors.items()}))


class Trainer:
    """Constructing one reads and checks all inputs, before anything is written."""

    def __init__(
        self,
        data: Path,
        out: Path,
        recipe: str | None,
        init: str | None,
        progress: Progress,
        minutes: float | None = None,
    ) -> None:
        self.accelerator, self.progress, self.run = make_accelerator(), progress, Run(out)
        on_gpu = self.accelerator.device.type == "cuda"
        self.recipe, self.init, version, self.train, self.val = read_inputs(
            data, recipe, init, out.resolve().name, minutes, on_gpu=on_gpu, say=self.say
        )
        identity = identify(self.recipe, (self.train, self.val), version)
        if self.run.check(identity):
            self.say(f"Resuming the run in {out}")
        self.accelerator.wait_for_everyone()
        if self.accelerator.is_main_process:
            self.run.begin(identity, self.recipe)
        self.accelerator.wait_for_everyone()
        self.last: Tensors = {}
        """The last weights of the validated stage, where the best ones have replaced them."""

    def say(self, message: str) -> None:
        if self.accelerator.is_main_process:
            self.progress.console.print(message, markup=False, highlight=False)

    def fit(
        self,
        name: str,
        task: Task,
        schedule: Schedule,
        validate: Callable[[], Scores] | None = None,
    ) -> None:
        """With `validate`, the task's `network` ends with the weights that validated best."""
        state, main = self.run.state, self.accelerator.is_main_process
        loop = Loop(
            task, schedule, self.accelerator, state / f"{name}.pt", self.recipe.seconds(name)
        )
        history, best = History(self.run.folder, name), state / "best.safetensors"
        bar = self.progress.add_task(f"Training {name}", total=None)
        costly = 10 * VALIDATIONS * len(self.val.samples) > loop.steps * schedule.batch_size
        validations = VALIDATIONS // 2 if costly and not loop.seconds else VALIDATIONS
        validated = loop.step * validations // loop.steps

        def on_report(number: int, losses: dict[str, float]) -> None:
            nonlocal validated
            figures = {f"{key} loss": value for key, value in losses.items()}
            epoch, due = loop.step / task.steps_per_epoch, number * validations // REPORTS
            if validate and due > validated:
                figures["box AP"] = ap = validate().overall["ap"] or 0
                if main and ap >= max(history.curves.get("box AP", {}).values(), default=0):
                    save_tensors(loop.changing(), best)
                self.say(f"Step {loop.step} of {loop.steps}, epoch {epoch:.1f}: box AP {ap:.3f}")
            validated = due
            if main:
                history.add(loop.step, epoch, figures)

        def on_step() -> None:
            self.progress.update(bar, completed=loop.step, total=loop.steps)

        loop.run(on_step, on_report)
        on_step()
        if validate:
            self.last = {
                key.removeprefix("network."): value.clone()
                for key, value in loop.changing().items()
                if key.startswith("network.")
            }
            self.accelerator.wait_for_everyone()
            task.load_state_dict(load_file(best), strict=False)

    def views(self, count: int, purpose: str) -> Iterable[View]:
        """Some training images, as the network would be served them."""
        recipe, samples = self.recipe, self.train.samples
        chosen = Random(recipe.seed).sample(samples, min(count, len(samples)))
        views = [View(sample, recipe.size) for sample in chosen]
        return self.progress.track(views, description=purpose)

    def rendered(self, count: int, purpose: str) -> Iterable[Pixels]:
        return map(View.render, self.views(count, purpose))
