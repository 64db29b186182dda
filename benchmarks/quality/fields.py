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
from houghnet.models.checkpoint import load_checkpoint, save_checkpoint
from houghnet.models.vote_field import VoteField
from houghnet.models.voting import Voting
from houghnet.training import pipeline
from houghnet.training.augment.mosaics import Draws
from houghnet.training.evaluation.metrics import score
from houghnet.training.evaluation.validation import detect_all
from houghnet.training.losses.aligned import aligned_losses
from houghnet.training.losses.dense import Losses
from houghnet.training.losses.targets import Objects
from houghnet.training.tasks.detection import DetectionTask
from houghnet.training.trainer import Trainer

CENTRE = VoteField(radii=(0,))


class TwinTask(DetectionTask):
    """Two heads share the box branch and every batch. Each has its own voters and objectness."""

    def unfreeze(self, *, trunk: bool) -> "TwinTask":
        super().unfreeze(trunk=trunk)
        self.twin = deepcopy(self.network.dense)
        del self.twin.box_branch
        self.twin.voting = Voting(CENTRE, self.network.config.width, len(self.twin.prior))
        return self

    def box_losses(self, levels: Sequence[Tensor], draws: Draws, objects: Objects) -> Losses:
        features, sides = self.network.dense.box_branch(*levels)
        losses = {}
        for name, head in (("field", self.network.dense), ("centre", self.twin)):
            maps = head.assemble(head.parts(*levels), features, sides, ())
            with self.float32():
                losses |= {
                    f"{name} {k}": v / 2 for k, v in aligned_losses(head, maps, objects).items()
                }
        return losses


def fields(data: Path, out: Path, recipe: str = "coco", minutes: float | None = None) -> None:
    """Run a recipe with a twin head. `out` gets the usual model, and `out/centre` the twin.

    `python -m benchmarks compare` then scores the two.
    """
    tasks = []

    def twins(*inputs: object) -> TwinTask:
        tasks.append(TwinTask(*inputs))
        return tasks[0]

    with patch.object(pipeline, "DetectionTask", twins), Progress() as progress:
        pipeline.train(Trainer(data, out, recipe, None, progress, minutes))
    network, twin = load_checkpoint(out), tasks[0].twin.cpu()
    twin.box_branch, network.dense = network.dense.box_branch, twin
    architecture = network.config.model_copy(update={"field": CENTRE})
    network.card = network.card.model_copy(update={"architecture": architecture})
    save_checkpoint(network, out / "centre")


def compare(data: Path, run: Path) -> None:
    """The two heads of a run of `fields`, on a COCO file, in float32."""
    dataset, aps = load(data), []
    for name, folder in (("The field", run), ("The centre cell", run / "centre")):
        network = load_checkpoint(folder).to("cuda" if torch.cuda.is_available() else "cpu")
        found = detect_all(network, dataset.samples, network.detect_alone)
        figures = score(dataset, found, "boxes").overall
        print(name, *(f"{k} {100 * v:.1f}" for k, v in figures.items() if k.startswith("ap")))
        aps.append(resampled_ap(dataset, found))
    print("The field's gain:", gain(*aps))
