"""The second stage learns from what the finished dense branch proposes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from houghnet.models.families.detr import DetrNet
from houghnet.models.heads.dense import DenseMaps
from houghnet.models.heads.second_stage import SecondStageOutput
from houghnet.models.ops.boxes import centres
from houghnet.training.augment.views import View
from houghnet.training.losses.dense import Losses, quality_entropy, summed
from houghnet.training.losses.targets import Objects, counted, ignored_cells
from houghnet.training.losses.uoi import match_targets, refinement_loss, regression_loss
from houghnet.training.tasks.base import HeadStage, Source, Views, frozen_dense, jittered
from houghnet.training.tasks.boxes import objects_in

PEAKS, GROUPS, EXAMPLES = 28, 24, 12
NEAR, SPREAD = 0.3, 0.2


class UoiStage(HeadStage):
    leaves_out = True  # the arbiter, which is fitted afterwards

    def __init__(self, whole: DetrNet, views: Views, source: Source, dropout: float) -> None:
        assert whole.uoi is not None
        super().__init__(whole.uoi, views, source, dropout)
        self.whole, self.config = whole, whole.uoi.merger.config

    def load(self, items: Sequence[View], seeds: Sequence[int]) -> tuple[list[Any], list[Objects]]:
        levels = self.levels(items, seeds)
        maps: DenseMaps = frozen_dense(self.whole, levels)
        with torch.no_grad():
            candidates = self.whole.propose(maps, PEAKS)
        # The dense branch knows these images too well: moving its boxes leaves something to learn.
        boxes, examples = [], []
        for view, seed, own in zip(items, seeds, candidates.boxes, strict=True):
            rng = np.random.default_rng(seed)
            boxes.append(jittered(own, rng, rng.uniform(0, SPREAD), 0.35))
            truth = self.jittered_boxes(view, seed, 0.06).to(own)
            examples.append(torch.cat([truth[rng.permutation(len(truth))], own.flip(0)])[:EXAMPLES])
        candidates = candidates._replace(boxes=torch.stack(boxes))
        objects = [objects_in(view, self.whole.card.categories) for view in items]
        return [*levels, maps.hidden, candidates, GROUPS, torch.stack(examples)], objects

    def losses(self, outputs: SecondStageOutput, targets: list[Objects]) -> Losses:
        return summed(self._losses(outputs, *image) for image in enumerate(targets))

    def _losses(self, output: SecondStageOutput, image: int, objects: Objects) -> Losses:
        proposals, merged = output.proposals.boxes[image], output.merged
        boxes, live = merged.boxes[image], merged.groups.shares[image] > 0
        matched = match_targets(proposals, objects)
        regressed, leaders = output.proposals.regressed[image], matched.rows(merged.leaders[image])
        return (
            regression_loss(self.config, proposals, regressed, matched, matched.overlaps > NEAR)
            | refinement_loss(self.config, boxes, leaders, live & (leaders.overlaps > NEAR))
            | {"quality": _quality_loss(output.quality[image][live], boxes[live], objects) / 2}
            | {"name": _name_loss(output.names[image], output.named[image], objects) / 4}
        )


def _quality_loss(logits: Tensor, boxes: Tensor, objects: Objects) -> Tensor:
    """A box's score for its object's class learns the share of COCO's overlaps that it passes."""
    matched = match_targets(boxes, objects)
    passed = ((matched.overlaps - 0.45) / 0.5).clamp(0, 1)
    quality = torch.zeros_like(logits).scatter_(1, matched.labels[:, None], passed[:, None])
    return (quality_entropy(logits, quality) * counted(quality, objects, centres(boxes))).sum()


def _name_loss(logits: Tensor, boxes: Tensor, objects: Objects) -> Tensor:
    """Cross-entropy, with the background last. A box that half fits is neither."""
    matched, background = match_targets(boxes, objects), logits.shape[1] - 1
    right = matched.overlaps > 0.5
    wrong = (matched.overlaps < 0.35) & ~ignored_cells(objects, centres(boxes), background).any(
        dim=1
    )
    names = torch.where(right, matched.labels, background)
    return F.cross_entropy(logits, names, reduction="none", label_smoothing=0.02) @ (
        right + wrong / 2
    )
