"""A pose head learns from the objects that have joints."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from houghnet.models.heads.keypoints import JointHead, JointMaps
from houghnet.models.ops.boxes import cell_centres, sizes
from houghnet.models.spec.card import Skeleton
from houghnet.training.augment.views import View
from houghnet.training.data.dataset import Instance
from houghnet.training.losses.dense import Losses, penalty_reduced_focal
from houghnet.training.tasks.base import HeadStage, Source, Views

Truth = list[tuple[Tensor, Tensor]]
"""For each image, its boxes [N, 4] and their joints [N, joints, 3]."""


class KeypointStage(HeadStage):
    network: JointHead

    def __init__(
        self,
        network: JointHead,
        views: Views,
        source: Source,
        dropout: float,
        *,
        skeleton: Skeleton,
    ) -> None:
        super().__init__(network, views, source, dropout)
        self.skeleton = skeleton

    def teaches(self, instance: Instance) -> bool:
        return instance.keypoints is not None and bool(instance.keypoints[:, 2].any())

    def load(self, items: Sequence[View], seeds: Sequence[int]) -> tuple[list[Any], Truth]:
        boxes = [self.jittered_boxes(*pair, 0.08) for pair in zip(items, seeds, strict=True)]
        joints = [torch.from_numpy(v.keypoints(self.instances(v), self.skeleton)) for v in items]
        return [*self.levels(items, seeds), boxes], list(zip(boxes, joints, strict=True))

    def losses(self, outputs: JointMaps, targets: Truth) -> Losses:
        logits = outputs.votes.flatten(2) + self.network.prior[:, None]
        grid = cell_centres(outputs.votes, 1)
        boxes, joints = (torch.cat(part) for part in zip(*targets, strict=True))
        labelled = (joints[..., 2] > 0) / joints.shape[1]
        if outputs.guesses is None:
            return _region_losses(logits, _distances(joints, outputs.frames, grid), labelled)
        distances = torch.stack(
            [
                _distances(own, frame[None], grid).amin(dim=0)
                for (_, own), frame in zip(targets, outputs.frames, strict=True)
            ]
        )
        heat = torch.where(distances <= 0.5, 1, (-distances / 2).exp())
        error = ((outputs.guesses - joints[..., :2]) / sizes(boxes)[:, None]).abs().sum(dim=-1)
        return {
            "joints": penalty_reduced_focal(logits, heat).sum() / joints.shape[1],
            "guesses": 8 * (error * labelled).sum(),
        }


def _distances(joints: Tensor, frames: Tensor, grid: Tensor) -> Tensor:
    """[N, joints, cells]: squared, in cells, and huge for a joint that is not labelled."""
    frames = frames[:, None]
    points = (joints[..., :2] - frames[..., :2]) / sizes(frames) * (grid[-1] + 0.5)
    x, y = points[..., :1] - grid[:, 0], points[..., 1:] - grid[:, 1]
    return x * x + y * y + 1e4 * (joints[..., 2:] == 0)


def _region_losses(logits: Tensor, distances: Tensor, labelled: Tensor) -> Losses:
    """A softmax over the box places each joint, and its peak learns whether it is placed well."""
    place = -((-distances / (2 * 0.7**2)).softmax(dim=-1) * logits.log_softmax(dim=-1)).sum(dim=-1)
    peak, cell = logits.max(dim=-1, keepdim=True)
    closeness = (-distances.gather(-1, cell) / (2 * 2.0**2)).exp()
    score = F.binary_cross_entropy_with_logits(peak, closeness, reduction="sum")
    return {"joints": (place * labelled).sum(), "scores": 0.3 * score / logits.shape[1]}
