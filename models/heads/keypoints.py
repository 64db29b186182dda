"""Poses, by voting on joint heat maps. A head takes the trunk's levels and boxes [B, N, 4]."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from houghnet.models.heads.extents import STRIDE
from houghnet.models.heads.single_level import Neck
from houghnet.models.ops.boxes import at_centres, cell_centres, cell_of, centres, sizes, take
from houghnet.models.ops.layers import Upsample, conv, zeroed
from houghnet.models.ops.roi_align import RegionNet, enlarge
from houghnet.models.vote_field import VoteField
from houghnet.models.voting import Voting

INITIAL_PRIOR = -4.6
FAINT_PEAK = 0.1
JOINT_FIELD = VoteField(radii=(1, 4, 10))


class JointMaps(NamedTuple):
    """M heat maps: one for each box, or one for each image."""

    hidden: Tensor
    """[M, width, H, W]."""
    votes: Tensor
    """[M, joints, H, W]."""
    frames: Tensor
    """[M, 4]: the part of the input that each map covers."""
    guesses: Tensor | None = None
    """[N, joints, 2]: the joints as regressed from each box's centre, in input pixels."""


class Joints(NamedTuple):
    """[N, joints] each."""

    points: Tensor
    """[N, joints, 2], in input pixels."""
    priors: Tensor
    votes: Tensor
    cells: Tensor


class JointHead(nn.Module):
    """A joint's logit in a cell is that joint's constant `prior` plus the votes it receives."""

    def __init__(self, width: int, joints: int) -> None:
        super().__init__()
        self.hidden = nn.Sequential(conv(width, width), nn.GELU())
        self.voting = Voting(JOINT_FIELD, width, joints)
        self.prior = nn.Parameter(torch.full((joints,), INITIAL_PRIOR))

    def vote(self, features: Tensor, frames: Tensor, guesses: Tensor | None = None) -> JointMaps:
        hidden = self.hidden(features)
        return JointMaps(hidden, self.voting(hidden).float(), frames, guesses)

    def locate(self, maps: JointMaps, boxes: Tensor) -> Joints:
        """The joints of one image's boxes."""
        raise NotImplementedError


class RegionKeypoints(JointHead):
    """Votes inside each person's box, where every joint has one peak."""

    def __init__(self, channels: tuple[int, int, int], joints: int) -> None:
        super().__init__(64, joints)
        self.regions = RegionNet(channels, 128, (32, 24))

    def forward(
        self, stride8: Tensor, stride16: Tensor, stride32: Tensor, boxes: Tensor
    ) -> JointMaps:
        frames = enlarge(boxes, 1.2)
        return self.vote(self.regions(stride8, stride16, stride32, frames), frames.flatten(0, 1))

    def locate(self, maps: JointMaps, boxes: Tensor) -> Joints:
        votes, cells = maps.votes.flatten(2).max(dim=2)
        return Joints(
            _refine(maps, cells[..., None], 3)[:, :, 0], self.prior.expand_as(votes), votes, cells
        )


class BottomUpKeypoints(JointHead):
    """The paper's head: heat maps for the whole image, grouped by joints regressed from centres."""

    stride = 8
    peaks = 32

    def __init__(self, channels: tuple[int, int, int], joints: int) -> None:
        super().__init__(64, joints)
        self.neck = Neck(channels, 96)
        self.up = Upsample(96, 64)
        self.fine = conv(channels[0], 64, 1)
        self.regress = nn.Sequential(conv(96, 96), nn.ReLU(), zeroed(conv(96, 2 * joints, 1)))

    def forward(
        self, stride8: Tensor, stride16: Tensor, stride32: Tensor, boxes: Tensor
    ) -> JointMaps:
        merged = self.neck(stride8, stride16, stride32)
        offsets = (
            at_centres(self.regress(merged), list(boxes), STRIDE).float().unflatten(1, (-1, 2))
        )
        every = boxes.flatten(0, 1)[:, None]
        extent = cell_centres(stride8, self.stride)[-1] + self.stride / 2
        frames = torch.cat([0 * extent, extent]).expand(len(boxes), -1)
        guesses = centres(every) + offsets * sizes(every) / 2
        return self.vote(self.up(merged) + self.fine(stride8), frames, guesses)

    def locate(self, maps: JointMaps, boxes: Tensor) -> Joints:
        assert maps.guesses is not None
        return snap_joints(
            maps.votes,
            self.prior,
            maps.guesses,
            boxes,
            stride=self.stride,
            peaks=self.peaks,
            place=lambda cells: _refine(maps, cells[None], 1.5)[0],
        )


def snap_joints(
    votes: Tensor,
    prior: Tensor,
    guesses: Tensor,
    boxes: Tensor,
    *,
    stride: int,
    peaks: int,
    place: Callable[[Tensor], Tensor],
) -> Joints:
    """Snap each guess to the nearest peak of its joint, if that is near and inside the box.

    `votes` is [1, joints, H, W] and `guesses` [N, joints, 2]. `place` takes cells to points.
    """
    is_peak = votes >= F.max_pool2d(votes, 3, stride=1, padding=1)
    logits = torch.where(is_peak, votes + prior[:, None, None], -1e4)
    logits, cells = logits[0].flatten(1).topk(peaks, dim=1)  # [joints, peaks]
    points, guesses = place(cells), guesses.transpose(0, 1)  # [joints, N, 2]
    distance = (guesses[:, :, None] - points[:, None]).square().sum(dim=-1).sqrt()
    distance, nearest = (distance + 1e4 * (logits.sigmoid() <= FAINT_PEAK)[:, None]).min(2)
    found = take(points, nearest)
    margin = torch.minimum(found - boxes[:, :2], boxes[:, 2:] - found).amin(dim=-1)
    snap = (margin >= 0) & (distance <= 0.3 * sizes(boxes).amax(dim=-1))
    points = torch.where(snap[..., None], found, guesses)
    cells = torch.where(snap, take(cells, nearest), cell_of(guesses, votes, stride))
    received = take(votes[0].flatten(1), cells).T
    return Joints(points.transpose(0, 1), prior.expand_as(received), received, cells.T)


def _refine(maps: JointMaps, cells: Tensor, radius: float) -> Tensor:
    """Cells [M, joints, K] to points [M, joints, K, 2]: the mean of the heat around each."""
    grid = cell_centres(maps.votes, 1)
    x, y = (
        (grid[cells, axis, None] - 0.5 - torch.arange(length, device=cells.device)).square()
        for axis, length in enumerate(maps.votes.shape[:1:-1])
    )
    close = (y[..., None] <= radius**2 - x[..., None, :]).flatten(3)
    near = torch.where(close, maps.votes.flatten(2)[:, :, None], -1e4)
    frames = maps.frames[:, None, None]
    return frames[..., :2] + near.softmax(dim=-1) @ grid / (grid[-1] + 0.5) * sizes(frames)
