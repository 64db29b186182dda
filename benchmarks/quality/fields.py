"""The vote field against the centre cell alone, with equal training."""

from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path
from unittest.mock import patch

import torch
from rich.progress import Progress
from torch import Tensor

from benchmarks.common import load
from benchmarks.quality.intervals import gain, resampled_ap
from houghnet.models.backbones.trunk import Features
from houghnet.models.checkpoint import load_checkpoint, save_checkpoint
from houghnet.models.families.detr import DetrNet
from houghnet.models.heads.pyramid import PyramidHead
from houghnet.models.vote_field import VoteField
from houghnet.models.voting import Voting
from houghnet.training import pipeline
from houghnet.training.augment.mosaics import Draws
from houghnet.training.evaluation.metrics import score
from houghnet.training.evaluation.validation import detect_all
from houghnet.training.losses.dense import Losses
from houghnet.training.losses.targets import Objects
from houghnet.training.tasks.detection import DetectionTask
from houghnet.training.trainer import Trainer

CENTRE = VoteField(radii=(0,))


class TwinTask(DetectionTask):
    """Two heads share the box branch and every batch. Each has its own voters and objectness,
    which start alike and from nothing."""

    frozen_boxes = False

    def unfreeze(self, *, trunk: bool) -> TwinTask:
        network, config = self.network, self.network.config
        classes, boxes = len(network.card.categories), network.dense.box_branch
        network.dense = PyramidHead(network.trunk.channels, config, classes)
        del network.dense.box_branch
        self.twin = deepcopy(network.dense)
        self.twin.voting = Voting(CENTRE, config.width, classes)
        network.dense.box_branch = boxes
        super().unfreeze(trunk=trunk)
        boxes.requires_grad_(not self.frozen_boxes)
        return self

    def box_losses(
        self, levels: Sequence[Tensor], features: Features, draws: Draws, objects: Objects
    ) -> Losses:
        towers, sides = self.network.dense.box_branch(*levels)
        losses = {}
        for name, head in (("field", self.network.dense), ("centre", self.twin)):
            maps = head.assemble(head.parts(*levels), towers, sides, ())
            own = self.head_losses(head, maps, features, objects)
            losses |= {f"{name} {key}": loss / 2 for key, loss in own.items()}
        return losses


def fields(
    data: Path,
    out: Path,
    recipe: str = "coco",
    init: str | None = None,
    minutes: float | None = None,
) -> None:
    """Run a recipe with a twin head. `out/field` and `out/centre` get the last weights.

    With `init`, both heads use its box branch, frozen. `python -m benchmarks compare` scores them.
    """
    tasks = []

    def twins(*inputs: object) -> TwinTask:
        tasks.append(TwinTask(*inputs))
        tasks[0].frozen_boxes = bool(init)
        return tasks[0]

    def save(trainer: Trainer, network: DetrNet) -> None:
        save_checkpoint(network, out / "field")
        twin = tasks[0].twin
        twin.box_branch, network.dense = network.dense.box_branch, twin
        architecture = network.config.model_copy(update={"field": CENTRE})
        network.card = network.card.model_copy(update={"architecture": architecture})
        save_checkpoint(network, out / "centre")

    with patch.multiple(pipeline, DetectionTask=twins, finish=save), Progress() as progress:
        trainer = Trainer(data, out, recipe, init, progress, minutes)
        # Validation would choose the weights by the field's AP alone.
        trainer.fit = lambda name, task, schedule, *_: Trainer.fit(trainer, name, task, schedule)
        pipeline.train(trainer)


def compare(data: Path, run: Path) -> None:
    """The two heads of a run of `fields`, on a COCO file, in float32."""
    dataset, aps = load(data), []
    for name, folder in (("The field", run / "field"), ("The centre cell", run / "centre")):
        network = load_checkpoint(folder).to("cuda" if torch.cuda.is_available() else "cpu")
        found = detect_all(network, dataset.samples, network)
        figures = score(dataset, found, "boxes").overall
        print(name, *(f"{k} {100 * v:.1f}" for k, v in figures.items() if k.startswith("ap")))
        aps.append(resampled_ap(dataset, found))
    print("The field's gain:", gain(*aps))
