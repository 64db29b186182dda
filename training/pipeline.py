"""`houghnet train`: from a data set to a checkpoint, one part after another."""

import os
import random
import shutil
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from rich.progress import Progress
from safetensors.torch import load_file, save
from torch import nn

from houghnet.inference.bundle import CALIBRATION, checkpoint_version
from houghnet.inference.images import read
from houghnet.models.card import TRAINING_IMAGES, Architecture, Card, find_card
from houghnet.models.checkpoint import load_checkpoint, save_checkpoint
from houghnet.models.errors import DataError
from houghnet.models.files import write_atomically
from houghnet.models.names import DEFAULT_MODEL
from houghnet.models.network import HoughNet
from houghnet.training.calibration import calibrate
from houghnet.training.data.audit import Audit
from houghnet.training.data.dataset import Dataset
from houghnet.training.data.fingerprints import fingerprint, read_table, to_table
from houghnet.training.data.splits import hold_out, read_splits
from houghnet.training.features import CachedFeatures, LiveFeatures
from houghnet.training.history import History
from houghnet.training.loop import Stage, fit
from houghnet.training.recipe import SIZES, Schedule, complete, read_choices
from houghnet.training.reduction import fit_reduction
from houghnet.training.run import LAST, UNFUSED_CARD, Run, identify
from houghnet.training.stages.base import Source
from houghnet.training.stages.boxes import BoxStage, objects_in
from houghnet.training.stages.end_to_end import EndToEndStage, Whole
from houghnet.training.stages.fusion import fit_fusion
from houghnet.training.stages.keypoints import KeypointStage
from houghnet.training.stages.masks import MaskStage
from houghnet.training.stages.temporal import TemporalStage, make_pairs
from houghnet.training.transfer import transfer
from houghnet.training.validation import dense_outputs, validate
from houghnet.training.views import View, draw_view

VALIDATIONS = 5
REDUCTION_IMAGES, CALIBRATION_IMAGES = 128, 32


def make_accelerator() -> Accelerator:
    """bfloat16 where the hardware has it. ACCELERATE_MIXED_PRECISION=no forces float32."""
    on_gpu = torch.cuda.is_available()
    flags = torch.cpu.get_capabilities()
    halved = torch.cuda.is_bf16_supported(False) if on_gpu else flags.get("avx512_bf16", False)
    precision = os.environ.get("ACCELERATE_MIXED_PRECISION", "bf16" if halved else "no")
    return Accelerator(cpu=not on_gpu, mixed_precision=precision)


class Training:
    """Constructing it reads and checks the inputs. `run` may be interrupted and repeated."""

    def __init__(
        self, data: Path, out: Path, recipe: str | None, init: str | None, progress: Progress
    ) -> None:
        self.accelerator, self.progress, self.folder = make_accelerator(), progress, Run(out)
        self.on_gpu = self.accelerator.device.type == "cuda"
        choices = read_choices(recipe)
        if init and choices.get("pretrained") is False:
            raise DataError("the recipe says pretrained = false, so it cannot start from --init")
        self.init = None if choices.get("pretrained") is False else init or DEFAULT_MODEL
        self.train, self.val = self._read(data, choices)
        start = Card.read(find_card(self.init)).architecture if self.init else Architecture()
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

    def run(self) -> None:
        recipe, network = self.recipe, self._network()
        last = self._train_boxes(network)
        source = self._source(
            network, [view for i in range(self._cached_views) for view in self.views(i)]
        )
        if network.masks:
            masks = MaskStage(network.masks, self._epoch, source, recipe.masks.dropout)
            self._fit("masks", masks, recipe.masks)
        if network.keypoints and (skeleton := network.card.skeleton):
            dropout = recipe.keypoints.dropout
            poses = KeypointStage(
                network.keypoints, self._epoch, source, dropout, skeleton=skeleton
            )
            self._fit("keypoints", poses, recipe.keypoints)
        if network.temporal:
            network.temporal.imitate(network.dense.voting)
            pairs = make_pairs(self.views(0), recipe.temporal_pairs, recipe.seed)
            source = self._source(network, [view for view, _ in pairs])
            self._fit("temporal", TemporalStage(network, pairs, source), recipe.temporal)
        if self.accelerator.is_main_process:
            self._finish(network, source, last)
        self.accelerator.end_training()

    def _read(self, data: Path, choices: dict[str, Any]) -> tuple[Dataset, Dataset]:
        audit, held = Audit(), choices.get("held_out", ())
        train, val = read_splits(data, audit, find_val=not held)
        audit.raise_errors()
        for line in audit.summary():
            self.say(line)
        if val is None or held:
            train, val = hold_out(train, choices.get("seed", 0), held)
            self.say(f"Holding out {len(val.samples)} of the images as the validation split")
        if not any(sample.instances for sample in train.samples):
            raise DataError(f"{data} has no labelled object to train on")
        self.say(f"Training on {len(train.samples)} images, validating on {len(val.samples)}")
        return train, val

    def _network(self) -> HoughNet:
        recipe = self.recipe
        card = Card(
            name=recipe.name,
            description=recipe.description,
            architecture=recipe.architecture,
            categories=self.train.categories,
            skeleton=self.train.skeleton if recipe.architecture.keypoints else None,
            sizes=tuple(sorted({*SIZES, recipe.size})),
            size=recipe.size,
        )
        torch.manual_seed(recipe.seed)
        network = (
            HoughNet(card).eval().to(self.accelerator.device).to(memory_format=torch.channels_last)
        )
        if self.init:
            known = transfer(load_checkpoint(self.init), network)
            self.say(f"Starting from {self.init}, which knows {len(known)} of the classes")
            return network
        file = self.folder.state / "reduction.safetensors"
        with self.accelerator.main_process_first():
            if not file.exists():
                fit_reduction(
                    network.trunk, self._rendered(REDUCTION_IMAGES, "Fitting the reduction")
                )
                _save_weights(network.trunk, file, "reduce")
        network.trunk.load_state_dict(network.trunk.state_dict() | load_file(file))
        return network

    def _train_boxes(self, network: HoughNet) -> dict[str, torch.Tensor]:
        """Leave the weights that validate best in the network, and return the last ones."""
        recipe, best_file = self.recipe, self.folder.state / "best.safetensors"
        learner: nn.Module = network.dense
        if recipe.architecture.tuned_trunk:
            learner = Whole(network.trunk.unfreeze(), network.dense)
            kind: type[BoxStage] = EndToEndStage
            source: Source = LiveFeatures(network.trunk, self.accelerator)
        else:
            views = [view for index in range(self._cached_views) for view in self.views(index)]
            kind, source = BoxStage, self._source(network, views)
        stage = kind(
            learner,
            self._epoch,
            source,
            recipe.boxes.dropout,
            whole=network,
            objective=recipe.objective,
        )

        def judge(epoch: int, history: History) -> dict[str, float]:
            if (recipe.boxes.epochs - epoch - 1) % max(1, recipe.boxes.epochs // VALIDATIONS):
                return {}
            ap = validate(network, self.val, source, fused=False).overall["ap"] or 0
            earlier = [v for e, v in history.curves.get("box AP", {}).items() if int(e) < epoch]
            if ap >= max(earlier, default=0):
                _save_weights(learner, best_file)
            self.say(f"Epoch {epoch + 1} of {recipe.boxes.epochs}: box AP {ap:.3f}")
            return {"box AP": ap}

        self._fit("boxes", stage, recipe.boxes, judge)
        last = {key: value.clone() for key, value in network.state_dict().items()}
        self.accelerator.wait_for_everyone()
        learner.load_state_dict(load_file(best_file))
        network.trunk.requires_grad_(False)
        return {key: value for key, value in last.items() if key.startswith(("trunk.", "dense."))}

    def _finish(self, network: HoughNet, source: Source, last: dict[str, torch.Tensor]) -> None:
        if network.fusion:
            views = [View(sample, network.card.size) for sample in self.val.samples]
            outputs = self.progress.track(
                dense_outputs(network, views, source), len(views), description="Fusion"
            )
            with torch.no_grad():
                candidates = [network.candidates(*own) for own in outputs]
            objects = [objects_in(view, network.card.categories) for view in views]
            fit_fusion(network.fusion, list(zip(candidates, objects, strict=True)))
        threshold = validate(network, self.val, source, fused=True).best_threshold()
        network.card = network.card.model_copy(update={"threshold": threshold})
        self.say(f"The best F1 on the validation split is at a threshold of {threshold}")

        out = self.folder.folder
        if network.fusion:
            write_atomically(out / UNFUSED_CARD, self._unfused(network, source).to_bytes())
        calibration = calibrate(network.trunk, self._rendered(CALIBRATION_IMAGES, "Calibrating"))
        write_atomically(out / CALIBRATION, save(calibration))
        write_atomically(out / TRAINING_IMAGES, to_table(self._seen_images()))
        save_checkpoint(network, out)
        network.load_state_dict(network.state_dict() | last)
        save_checkpoint(network, out / LAST)
        shutil.rmtree(self.folder.cache, ignore_errors=True)

    def _unfused(self, network: HoughNet, source: Source) -> Card:
        """The same weights are also a model of votes alone, with a threshold of its own."""
        card = network.card
        changes = {
            "name": card.name.removesuffix("-hybrid") + "-votes",
            "architecture": card.architecture.model_copy(update={"fusion": False}),
            "threshold": validate(network, self.val, source, fused=False).best_threshold(),
        }
        return card.model_copy(update=changes)

    def _seen_images(self) -> Iterable[tuple[str, ...]]:
        """The initial model's images too, as what it learnt from them carries over."""
        if self.init:
            yield from read_table(find_card(self.init).with_name(TRAINING_IMAGES))
        rows = [("train", s) for s in self.train.samples] + [("val", s) for s in self.val.samples]
        for split, sample in self.progress.track(rows, description="Fingerprinting"):
            yield fingerprint(read(sample.path, 128).pixels), split, str(sample.id)

    def _fit(
        self,
        name: str,
        stage: Stage[Any],
        schedule: Schedule,
        judge: Callable[[int, History], dict[str, float]] = lambda *_: {},
    ) -> None:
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
        if history:
            history.close()

    def _source(self, network: HoughNet, views: Sequence[View]) -> Source:
        """A GPU runs the trunk as it goes. A CPU computes `views` first, and keeps them."""
        live = LiveFeatures(network.trunk, self.accelerator)
        if self.on_gpu:
            return live
        cached = CachedFeatures(live, self.folder.cache)
        share = views[self.accelerator.process_index :: self.accelerator.num_processes]
        missing = [view for view in share if not cached.has(view)]
        if missing:  # each new shape costs time, so keep like with like
            missing.sort(key=lambda view: view.fit.canvas)
            for view in self.progress.track(missing, description="Caching features"):
                cached.store(view)
        self.accelerator.wait_for_everyone()
        return cached

    @property
    def _cached_views(self) -> int:
        return 0 if self.on_gpu else min(self.recipe.views, self.recipe.boxes.epochs)

    def _epoch(self, epoch: int) -> list[View]:
        return self.views(epoch % self.recipe.views)

    def _views(self, index: int) -> list[View]:
        return [
            draw_view(s, index, self.recipe.sizes, self.recipe.seed) for s in self.train.samples
        ]

    def _rendered(self, count: int, purpose: str) -> Iterable[Any]:
        views = self.views(0)
        chosen = random.Random(self.recipe.seed).sample(views, min(count, len(views)))
        return (view.render() for view in self.progress.track(chosen, description=purpose))


def _save_weights(module: nn.Module, file: Path, prefix: str = "") -> None:
    weights = {
        k: v.cpu().contiguous() for k, v in module.state_dict().items() if k.startswith(prefix)
    }
    write_atomically(file, save(weights))
