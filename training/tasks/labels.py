"""All of a view's labels as tensors, and the stage that feeds them to a learner."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from houghnet.models.spec.card import Card
from houghnet.training.augment.views import View
from houghnet.training.data.dataset import Instance
from houghnet.training.losses.dense import Losses
from houghnet.training.losses.targets import Objects
from houghnet.training.tasks.base import Views, ViewStage, jittered
from houghnet.training.tasks.boxes import objects_in
from houghnet.training.tasks.masks import TRUTH_STRIDE

GT_PROPOSALS = 16


class Labels(NamedTuple):
    """In input pixels. Each task has the boxes [N, 4] of the objects that are labelled for it."""

    objects: Objects
    gt_proposals: Tensor
    """[HINTS, 4]: true boxes with their sides moved, for a second stage to learn from early on."""
    masked: Tensor
    masks: list[Tensor]
    posed: Tensor
    joints: Tensor
    """[N, joints, 3]."""
    boxes_with_3d: Tensor
    cuboids: Tensor
    """[N, 5]: height, width, length, alpha, and depth for each pixel of focal length."""


def labels_of(view: View, card: Card, seed: int) -> Labels:
    def boxes(instances: list[Instance]) -> Tensor:
        return torch.from_numpy(view.boxes(instances))

    real, tasks = [instance for instance in view.instances if not instance.crowd], card.tasks
    masked = [i for i in real if "masks" in tasks and i.segmentation is not None]
    posed = [i for i in real if card.skeleton and i.keypoints is not None and i.keypoints.any()]
    boxes_with_3d = [i for i in real if "boxes3d" in tasks and i.cuboid]
    joints = view.keypoints(posed, card.skeleton) if card.skeleton and posed else np.empty(0)

    rng = np.random.default_rng(seed)
    gt_proposals = rng.choice(
        view.boxes(real) if real else np.array([[0, 0, *view.fit.canvas]]), GT_PROPOSALS
    )
    return Labels(
        objects_in(view, card.categories),
        jittered(torch.from_numpy(gt_proposals).float(), rng, 0.12, 0.3),
        boxes(masked),
        [torch.from_numpy(view.mask(instance, TRUTH_STRIDE)) for instance in masked],
        boxes(posed),
        torch.from_numpy(joints),
        boxes(boxes_with_3d),
        torch.tensor([_cuboid(view, instance) for instance in boxes_with_3d]).reshape(-1, 5),
    )


def _cuboid(view: View, instance: Instance) -> list[float]:
    assert instance.cuboid is not None
    assert view.sample.camera is not None
    cuboid, focal = instance.cuboid, view.sample.camera[5] * float(view.fit.scale[1]) * view.zoom
    alpha = math.pi - cuboid.alpha if view.flip else cuboid.alpha
    return [*cuboid.dimensions, alpha, cuboid.location[2] / focal]


class WholeStage(ViewStage):
    learns_from_empty = True
    leaves_out = True  # the head of a task that a batch has no labels for

    def __init__(self, learner: nn.Module, card: Card, views: Views) -> None:
        super().__init__(learner, views)
        self.card = card

    def load(self, items: Sequence[View], seeds: Sequence[int]) -> tuple[list[Any], None]:
        images = torch.from_numpy(np.stack([view.render() for view in items]))
        labels = [labels_of(view, self.card, seed) for view, seed in zip(items, seeds, strict=True)]
        return [images, labels], None

    def losses(self, outputs: Losses, targets: None) -> Losses:
        return outputs
