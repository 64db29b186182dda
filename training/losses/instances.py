"""The losses of masks and poses, for each object."""

import torch
import torch.nn.functional as F
from torch import Tensor

from houghnet.models.heads.keypoints import JointMaps
from houghnet.models.ops.boxes import cell_centres, sizes
from houghnet.training.losses.dense import Losses, penalty_reduced_focal


def mask_errors(logits: Tensor, truth: Tensor) -> Tensor:
    """[N], of masks [N, side, side]: cross-entropy and Dice."""
    entropy = F.binary_cross_entropy_with_logits(logits, truth, reduction="none").mean((1, 2))
    predicted = logits.sigmoid()
    dice = 2 * (predicted * truth).sum((1, 2)) / ((predicted + truth).sum((1, 2)) + 1)
    return 2 * entropy + 1 - dice


def pose_losses(maps: JointMaps, prior: Tensor, boxes: Tensor, joints: Tensor) -> Losses:
    """Sums over boxes [B, N, 4] with joints [B, N, joints, 3]. One with no joint adds nothing."""
    logits, grid = maps.votes.flatten(2) + prior[:, None], cell_centres(maps.votes, 1)
    labelled = (joints[..., 2] > 0) / joints.shape[2]
    if maps.guesses is None:
        distances = _distances(joints.flatten(0, 1), maps.frames, grid)
        return _region_losses(logits, distances, labelled.flatten(0, 1))
    distances = _distances(joints, maps.frames[:, None], grid).amin(dim=1)
    heat = torch.where(distances <= 0.5, 1, (-distances / 2).exp())
    errors = maps.guesses.unflatten(0, boxes.shape[:2]) - joints[..., :2]
    errors = (errors / sizes(boxes).clamp(min=1)[:, :, None]).abs().sum(dim=-1)
    focal = penalty_reduced_focal(logits, heat).sum(dim=(1, 2)) * labelled.amax(dim=(1, 2))
    return {"joints": focal.sum(), "guesses": 8 * (errors * labelled).sum()}


def _distances(joints: Tensor, frames: Tensor, grid: Tensor) -> Tensor:
    """[..., joints, cells]: squared, in cells, and huge for a joint that is not labelled."""
    frames = frames[..., None, :]
    points = (joints[..., :2] - frames[..., :2]) / sizes(frames) * (grid[-1] + 0.5)
    x, y = points[..., :1] - grid[:, 0], points[..., 1:] - grid[:, 1]
    return x * x + y * y + 1e4 * (joints[..., 2:] == 0)


def _region_losses(logits: Tensor, distances: Tensor, labelled: Tensor) -> Losses:
    """A softmax over the box places each joint, and its peak learns whether it is placed well."""
    place = -((-distances / (2 * 0.7**2)).softmax(dim=-1) * logits.log_softmax(dim=-1)).sum(dim=-1)
    peak, cell = logits.max(dim=-1, keepdim=True)
    closeness = (-distances.gather(-1, cell) / (2 * 2.0**2)).exp()
    score = F.binary_cross_entropy_with_logits(peak, closeness, reduction="none").sum(dim=(1, 2))
    return {
        "joints": (place * labelled).sum(),
        "joint scores": 0.3 * (score * labelled.amax(dim=1)).sum(),
    }
