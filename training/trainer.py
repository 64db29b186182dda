"""What every step of a run works with: its data, recipe, folder, device and progress bars."""

import os
import random
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from rich.progress import Progress

from houghnet.inference.preprocess.images import Pixels
from houghnet.inference.runtime.bundle import checkpoint_version
from houghnet.models.errors import DataError
from houghnet.models.families.detr import DetrNet
from houghnet.models.spec.card import Card, find_card
from houghnet.models.spec.names import DEFAULT_MODEL
from houghnet.training.augment.views import View, draw_view
from houghnet.training.data.audit import Audit
from houghnet.training.data.dataset import Dataset
from houghnet.training.data.pairs import read_pairs
from houghnet.training.data.splits import hold_out, read_splits
from houghnet.training.defaults import complete, family_of
from houghnet.training.engine.history import History
from houghnet.training.engine.loop import Stage, fit
from houghnet.training.engine.run import Run, identify
from houghnet.training.features import CachedFeatures, LiveFeatures
from houghnet.training.recipe import STAGES, Schedule, read_choices
from houghnet.training.tasks.base import Source


def make_accelerator() -> Accelerator:
    """bfloat16 where the hardware has it. ACCELERATE_MIXED_PRECISION=no forces float32."""
    on_gpu = torch.cuda.is_available()
    flags = torch.cpu.get_capabilities()
    halved = torch.cuda.is_bf16_supported(False) if on_gpu else flags.get("avx512_bf16", False)
    precision = os.environ.get("ACCELERATE_MIXED_PRECISION", "bf16" if halved else "no")
    return Accelerator(cpu=not on_gpu, mixed_precision=precision)


class Trainer:
    """Constructing one reads and checks all inputs, before anything is written."""

    def __init__(
        self, data: Path, out: Path, recipe: str | None, init: str | None, progress: Progress
    ) -> None:
        self.accelerator, self.progress, self.folder = make_accelerator(), progress, Run(out)
        self.on_gpu = self.accelerator.device.type == "cuda"
        choices = read_choices(recipe)
        if init and choices.get("pretrained") is False:
            raise DataError("the recipe says pretrained = false, so it cannot start from --init")
        if not init and choices.get("pretrained") is not False and family_of(choices) == "detr":
            init = DEFAULT_MODEL
        start = Card.read(find_card(init)).architecture if init else None
        self.init, family = init, family_of(choices, start)
        self.train, self.val = self._read(data, choices, paired=family == "generator")
        self.recipe = complete(choices, self.train, out.resolve().name, start, on_gpu=self.on_gpu)

        version = checkpoint_version(find_card(self.init)) if self.init else ""
        identity = identify(self.recipe, (self.train, self.val), version)
        if self.folder.check(identity):
            self.say(f"Resuming the run in {out}")
        self.accelerator.wait_for_everyone()
        if self.accelerator.is_main_process:
            self.folder.begin(identity, self.recipe)
        self.accelerator.wait_for_everyone()
        self.views = lru_cache(2)(self._views)

    def say(self, message: str) -> None:
        if self.accelerator.is_main_process:
            self.progress.console.print(message, markup=False, highlight=False)

    def fit(
        self,
        name: str,
        stage: Stage[Any],
        schedule: Schedule,
        judge: Callable[[int, History], dict[str, float]] = lambda *_: {},
    ) -> None:
        """Train a stage. `judge` is given each epoch's averaged weights, and returns figures."""
        if not schedule.epochs:
            return
        history = History(self.folder.folder, name) if self.accelerator.is_main_process else None
        bar = self.progress.add_task(f"Training {name}", total=None)

        def on_step(step: int, total: int, losses: dict[str, float]) -> None:
            self.progress.update(bar, completed=step, total=total)
            if history:
                history.step(step, losses)

        def on_epoch(epoch: int) -> None:
            if history:
                history.epoch(epoch, judge(epoch, history))

        file, seed = self.folder.state / f"{name}.pt", self.recipe.seed
        fit(
            stage,
            schedule,
            self.accelerator,
            state_file=file,
            seed=seed,
            on_step=on_step,
            on_epoch=on_epoch,
        )
        self.progress.update(bar, completed=1, total=1)
        if history:
            history.close()

    def source(self, network: DetrNet, views: Sequence[View] = ()) -> Source:
        """A GPU runs the trunk as it goes. A CPU first caches `views`, or the training views."""
        live = LiveFeatures(network.trunk, self.accelerator)
        if self.on_gpu:
            return live
        cached = CachedFeatures(live, self.folder.cache)
        epochs = max(getattr(self.recipe, stage).epochs for stage in STAGES[:2])
        views = views or [v for i in range(min(self.recipe.views, epochs)) for v in self.epoch(i)]
        share = views[self.accelerator.process_index :: self.accelerator.num_processes]
        missing = [view for view in share if not cached.has(view)]
        if missing:  # each new shape costs time, so keep like with like
            missing.sort(key=lambda view: view.fit.canvas)
            for view in self.progress.track(missing, description="Caching features"):
                cached.store(view)
        self.accelerator.wait_for_everyone()
        return cached

    def epoch(self, epoch: int) -> list[View]:
        return self.views(self.recipe.first_view + epoch % self.recipe.views)

    def rendered(self, count: int, purpose: str) -> Iterable[Pixels]:
        """Some training images, as the network sees them."""
        views = self.views(0)
        chosen = random.Random(self.recipe.seed).sample(views, min(count, len(views)))
        return (view.render() for view in self.progress.track(chosen, description=purpose))

    def _views(self, index: int) -> list[View]:
        return [
            draw_view(s, index, self.recipe.sizes, self.recipe.seed) for s in self.train.samples
        ]

    def _read(
        self, data: Path, choices: dict[str, Any], *, paired: bool
    ) -> tuple[Dataset, Dataset]:
        audit, held = Audit(), choices.get("held_out", ())
        train, val = (
            read_pairs(data, audit) if paired else read_splits(data, audit, find_val=not held)
        )
        audit.raise_errors()
        for line in audit.summary():
            self.say(line)
        if val is None or held:
            train, val = hold_out(train, choices.get("seed", 0), held)
            self.say(f"Holding out {len(val.samples)} of the images as the validation split")
        if not paired and not any(sample.instances for sample in train.samples):
            raise DataError(f"{data} has no labelled object to train on")
        self.say(f"Training on {len(train.samples)} images, validating on {len(val.samples)}")
        return train, val
