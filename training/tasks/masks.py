"""A mask head learns from the objects that have a mask."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from houghnet.models.heads.masks import Masks
from houghnet.models.ops.roi_align import roi_align
from houghnet.training.augment.views import View
from houghnet.training.data.dataset import Instance
from houghnet.training.losses.dense import Losses
from houghnet.training.tasks.base import HeadStage

TRUTH_STRIDE = 2


class MaskStage(HeadStage):
    def teaches(self, instance: Instance) -> bool:
        return not instance.crowd and instance.segmentation is not None

    def load(self, items: Sequence[View], seeds: Sequence[int]) -> tuple[list[Any], list[Tensor]]:
        boxes = [self.jittered_boxes(*pair, 0.06) for pair in zip(items, seeds, strict=True)]
        truth = [
            torch.from_numpy(view.mask(instance, TRUTH_STRIDE))
            for view in items
            for instance in self.instances(view)
        ]
        return [*self.levels(items, seeds), boxes], truth

    def losses(self, outputs: Masks, targets: list[Tensor]) -> Losses:
        return mask_losses(outputs, targets)


def mask_losses(masks: Masks, coverages: Sequence[Tensor]) -> Losses:
    """`coverages` are each object's, of the whole input at TRUTH_STRIDE, from 0 to 255."""
    side = masks.logits.shape[-1]
    truth = torch.cat(
        [
            roi_align(coverage[None] / 255, frame[None], TRUTH_STRIDE, (side, side))[0].float()
            for coverage, frame in zip(coverages, masks.frames, strict=True)
        ]
    )
    entropy = F.binary_cross_entropy_with_logits(masks.logits, truth, reduction="none")
    predicted = masks.logits.sigmoid()
    dice = 2 * (predicted * truth).sum((1, 2)) / ((predicted + truth).sum((1, 2)) + 1)
    return {"mask": 2 * entropy.mean((1, 2)).sum(), "dice": (1 - dice).sum()}
