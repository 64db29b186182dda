"""Union-over-Intersections (Bhowmik, Mettes, Oswald and Snoek, 2025), for any detector.

Each proposal regresses only to its intersection with its object. Proposals are grouped by their own
overlap, a group's best intersections are united, and a refinement takes the union to the whole
box. The classic way, regress to the object and keep the best, runs through the same code. Every
shape is fixed, so that code trains and exports.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from houghnet.models.heads.box_refiner import BoxRefiner
from houghnet.models.ops.boxes import intersection, iou, shared_area, take
from houghnet.models.ops.decoding import SUPPRESSED, Detections, cluster_nms
from houghnet.models.spec.architectures import UoiConfig

CLUSTER_ROUNDS = 8
SOFT_SIGMA = 0.5


class Proposals(NamedTuple):
    """[B, N] each, best first."""

    boxes: Tensor
    """[B, N, 4], in input pixels."""
    regressed: Tensor
    """[B, N, 4]: each one's estimate of its `targets`."""
    scores: Tensor
    """Not negative. A row with a score of 0 holds nothing."""
    labels: Tensor


class Groups(NamedTuple):
    members: Tensor
    """[B, K, top] rows of the proposals, leader first. A small group repeats its leader."""
    shares: Tensor
    """[B, K]: how much of its leader's score a group keeps. 0 marks a row that holds nothing."""


class Merged(NamedTuple):
    groups: Groups
    parts: Tensor
    """[B, K, top, 4]: the members' regressed boxes."""
    boxes: Tensor
    """[B, K, 4]: their union, refined."""
    features: Tensor
    """[B, K, width]: what the refinement saw."""

    @property
    def leaders(self) -> Tensor:
        return self.groups.members[..., 0]


def targets(config: UoiConfig, proposals: Tensor, objects: Tensor) -> Tensor:
    """What proposals [..., 4] should regress to, given the object of each."""
    return intersection(proposals, objects) if config.method == "uoi" else objects


def affinity(config: UoiConfig, proposals: Proposals, rows: Tensor | None = None) -> Tensor:
    """[B, rows, N]: how strongly each of `rows`, by default all, claims each proposal."""
    ours = proposals if rows is None else Proposals(*(take(field, rows) for field in proposals))
    box, part = ours.boxes[:, :, None], ours.regressed[:, :, None]
    boxes, parts = proposals.boxes[:, None], proposals.regressed[:, None]
    same_class = ours.labels.float()[:, :, None] == proposals.labels.float()[:, None]
    if config.method == "classic":
        return iou(part, parts) * same_class
    overlap = iou(box, boxes) * same_class
    if not config.agreement:
        return overlap
    # Two intersections with one object are the same rectangle inside both proposals.
    both = shared_area(intersection(part, box), intersection(parts, boxes))
    either = shared_area(part, boxes) + shared_area(parts, box) - both + 1e-6
    return overlap * (both >= config.agreement * either)


def group(config: UoiConfig, proposals: Proposals, count: int) -> Groups:
    """The best `count` groups."""
    leaders, left = (_cluster if config.grouping == "cluster" else _in_turn)(
        config, proposals, count
    )
    shares = left / take(proposals.scores, leaders).clamp(min=1e-6)
    if config.method == "classic":
        return Groups(leaders[..., None], shares)
    order = torch.arange(proposals.scores.shape[1], device=leaders.device)
    is_leader = order == leaders[..., None]
    claims = (affinity(config, proposals, leaders) >= config.overlap) * left[..., None]
    if config.grouping != "soft":  # a proposal then belongs only to the first leader that claims it
        first = claims.argmax(dim=1, keepdim=True)
        claims = claims * (first == torch.arange(count, device=leaders.device)[:, None])
    rank = torch.where(is_leader, 1e4, (claims > 0) * proposals.scores[:, None])
    rank, members = rank.topk(config.top, dim=2)
    return Groups(torch.where(rank > 0, members, leaders[..., None]), shares)


def _cluster(config: UoiConfig, proposals: Proposals, count: int) -> tuple[Tensor, Tensor]:
    """A proposal leads a group if no better leader claims it."""
    leads = cluster_nms(affinity(config, proposals) >= config.overlap, CLUSTER_ROUNDS)
    left, leaders = (leads * proposals.scores).topk(count, dim=1)
    return leaders, left


def _in_turn(config: UoiConfig, proposals: Proposals, count: int) -> tuple[Tensor, Tensor]:
    """The best that is left leads. Greedy removes those it claims, and Soft-NMS weakens them."""
    overlap = affinity(config, proposals)
    soft = config.grouping == "soft"
    kept = (-overlap.square() / SOFT_SIGMA).exp() if soft else (overlap < config.overlap).float()
    kept = kept * (1 - torch.eye(overlap.shape[1], device=overlap.device))
    scores, turns = proposals.scores, []
    for _ in range(count):
        turns.append(scores.max(dim=1, keepdim=True))
        scores = scores * take(kept, turns[-1].indices)[:, 0]
    left, leaders = (torch.cat(column, dim=1) for column in zip(*turns, strict=True))
    return leaders, left


def union(parts: Tensor) -> Tensor:
    """The box around parts [..., top, 4]."""
    return torch.cat([parts[..., :2].amin(dim=-2), parts[..., 2:].amax(dim=-2)], dim=-1)


class Merger(nn.Module):
    """Group, unite and refine, looking at maps [B, channels, H, W] of the given stride."""

    def __init__(self, config: UoiConfig, channels: int, stride: int, side: int) -> None:
        super().__init__()
        self.config = config
        self.refiner = BoxRefiner(channels, stride, side)

    def forward(self, maps: Tensor, proposals: Proposals, count: int) -> Merged:
        with torch.no_grad(), torch.autocast(maps.device.type, enabled=False):
            groups = group(self.config, proposals, count)
            parts = take(proposals.regressed, groups.members.flatten(1)).unflatten(1, (count, -1))
        return Merged(groups, parts, *self.refiner(maps, union(parts)))


def weakened(merged: Merged, leaders: Detections) -> Detections:
    """The leaders, with the share of its score that each group keeps."""
    shares = merged.groups.shares
    chance = (leaders.logits.sigmoid() * shares).clamp(1e-6, 1 - 1e-6)
    priors = torch.where(
        shares < 0.999, (chance / (1 - chance)).log() - leaders.votes, leaders.priors
    )
    return leaders._replace(priors=torch.where(shares > 0, priors, SUPPRESSED))


def ranked(config: UoiConfig, merged: Merged, detections: Detections) -> dict[str, Tensor]:
    """A graph's outputs: one detection a group, best first, with its `parts` if any were united."""
    order = detections.ranking()
    outputs: dict[str, Tensor] = detections.rows(order)._asdict()
    if config.method == "uoi":
        outputs["parts"] = take(merged.parts.flatten(2), order).unflatten(2, (-1, 4))
    return outputs
