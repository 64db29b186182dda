"""The second stage learns from what the finished dense head proposes."""

import torch
import torch.nn.functional as F
from torch import Tensor

from houghnet.models.heads.second_stage import SecondStageOutput
from houghnet.models.ops.boxes import centres, sizes, take
from houghnet.training.augment.bank import ImageBank
from houghnet.training.augment.mosaics import Draws, Mosaic
from houghnet.training.losses.aligned import per_process
from houghnet.training.losses.dense import Losses, quality_entropy
from houghnet.training.losses.targets import Objects, counted, ignored_cells
from houghnet.training.losses.uoi import match_targets, refinement_loss, regression_loss
from houghnet.training.tasks.mosaic import MosaicTask

PROPOSALS, GROUPS, EXAMPLES = 48, 48, 16
POSITIVE_IOU = 0.3
PARTIAL = 0.15
"""The share of the canvases whose proposals are cut to parts of their objects."""


def partial(boxes: Tensor, cuts: Tensor) -> Tensor:
    """Each side moved inwards by its share, `cuts` [..., 4], of the box's size."""
    inwards = cuts * sizes(boxes).tile(2)
    return boxes + torch.cat([inwards[..., :2], -inwards[..., 2:]], dim=-1)


class UoiTask(MosaicTask):
    def forward(self, bank: ImageBank, draws: Draws, mosaic: Mosaic) -> Losses:
        head, stage, objects = self.network.dense, self.network.uoi, mosaic.objects
        assert stage is not None
        levels = self.levels(self.features(mosaic.images), draws)
        maps = head(*levels)
        with self.float32():
            candidates = head.propose(maps, PROPOSALS)
        # The dense head knows these images too well: moving its boxes leaves something to learn.
        cuts = draws.uniform(2 * PROPOSALS, 4, high=0.25) * (draws.uniform(1, 1) < PARTIAL)
        boxes = partial(draws.jitter(candidates.boxes, 0.25), cuts)
        order = ~objects.crowd * (1 + draws.uniform(objects.crowd.shape[1]))
        examples = take(objects.boxes, order.topk(min(EXAMPLES, order.shape[1])).indices)
        hidden, candidates = maps.hidden[head.strides.index(16)], candidates._replace(boxes=boxes)
        output = stage(*levels, hidden, candidates, GROUPS, draws.jitter(examples, 0.15))
        with self.float32():
            total = per_process(~objects.crowd)
            return {name: loss / total for name, loss in self._losses(output, objects).items()}

    def _losses(self, output: SecondStageOutput, objects: Objects) -> Losses:
        assert self.network.config.uoi is not None
        config, proposals, merged = self.network.config.uoi, output.proposals, output.merged
        matched, live = match_targets(proposals.boxes, objects), merged.groups.shares > 0
        leaders, positive = matched.rows(merged.leaders), matched.overlaps > POSITIVE_IOU
        refined = live & (leaders.overlaps > POSITIVE_IOU)
        quality = (_quality_errors(output.quality, merged.boxes, objects) * live).sum()
        return (
            regression_loss(config, proposals.boxes, proposals.regressed, matched, positive)
            | refinement_loss(config, merged.boxes, leaders, refined)
            | {"quality": quality / 2, "name": _name_loss(output.names, output.named, objects) / 4}
        )


def _quality_errors(logits: Tensor, boxes: Tensor, objects: Objects) -> Tensor:
    """A box's score for its object's class learns the share of COCO's overlaps that it passes."""
    matched = match_targets(boxes, objects)
    passed = ((matched.overlaps - 0.45) / 0.5).clamp(0, 1)
    quality = torch.zeros_like(logits).scatter_(2, matched.labels[..., None], passed[..., None])
    return (quality_entropy(logits, quality) * counted(quality, objects, centres(boxes))).sum(dim=2)


def _name_loss(logits: Tensor, boxes: Tensor, objects: Objects) -> Tensor:
    """Cross-entropy, with the background last. A box that half fits is neither."""
    matched, background = match_targets(boxes, objects), logits.shape[2] - 1
    right, ignored = matched.overlaps > 0.5, ignored_cells(objects, centres(boxes), background)
    wrong = (matched.overlaps < 0.35) & ~ignored.any(dim=2)
    names = torch.where(right, matched.labels, background)
    errors = F.cross_entropy(logits.mT, names, reduction="none", label_smoothing=0.02)
    return (errors * (right + wrong / 2)).sum()
