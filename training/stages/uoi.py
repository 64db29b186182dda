"""The second stage learns from what the finished dense branch proposes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from houghnet.models.boxes import centres
from houghnet.models.dense import DenseMaps
from houghnet.models.network import HoughNet
from houghnet.models.second_stage import Verdict
from houghnet.training.losses import Losses, quality_entropy, summed
from houghnet.training.merging import owners_of, refinement_loss, regression_loss
from houghnet.training.stages.base import Source, Views, ViewStage, frozen_dense
from houghnet.training.stages.boxes import objects_in
from houghnet.training.targets import Objects, ignored_cells
from houghnet.training.views import View

PEAKS, NEIGHBOURS, GROUPS = 32, 24, 24
NEAR = 0.3


class UoiStage(ViewStage):
    def __init__(self, whole: HoughNet, views: Views, source: Source, dropout: float) -> None:
        assert whole.uoi is not None
        super().__init__(whole.uoi, views, source, dropout)
        self.whole, self.plan = whole, whole.uoi.merger.plan

    def load(self, items: Sequence[View], seeds: Sequence[int]) -> tuple[list[Any], list[Objects]]:
        # The dense branch also loses channels, and so errs more as it does on new images.
        levels = self.levels(items, seeds)
        maps: DenseMaps = frozen_dense(self.whole, levels)
        with torch.no_grad():
            candidates = self.whole.propose(maps, PEAKS, NEIGHBOURS)
        objects = [objects_in(view, self.whole.card.categories) for view in items]
        return [*levels, maps.hidden, candidates, GROUPS], objects

    def losses(self, outputs: Verdict, targets: list[Objects]) -> Losses:
        return summed(self._losses(outputs, *image) for image in enumerate(targets))

    def _losses(self, verdict: Verdict, image: int, objects: Objects) -> Losses:
        proposals, merged = verdict.proposals.boxes[image], verdict.merged
        boxes, live = merged.boxes[image], merged.groups.shares[image] > 0
        owners = owners_of(proposals, objects)
        regressed, leaders = verdict.proposals.regressed[image], owners.rows(merged.leaders[image])
        return (
            regression_loss(self.plan, proposals, regressed, owners, owners.overlaps > NEAR)
            | refinement_loss(self.plan, boxes, leaders, live & (leaders.overlaps > NEAR))
            | {"quality": _quality_loss(verdict.logits[image][live], boxes[live], objects) / 2}
        )


def _quality_loss(logits: Tensor, boxes: Tensor, objects: Objects) -> Tensor:
    """A box's score for its object's class learns the share of COCO's overlaps that it passes."""
    owners = owners_of(boxes, objects)
    passed = ((owners.overlaps - 0.45) / 0.5).clamp(0, 1)
    quality = torch.zeros_like(logits).scatter_(1, owners.labels[:, None], passed[:, None])
    counted = (quality > 0) | ~ignored_cells(objects, centres(boxes), logits.shape[1])
    return (quality_entropy(logits, quality) * counted).sum()
