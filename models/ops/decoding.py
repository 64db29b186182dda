"""From dense maps to detections. Every shape is fixed, so it runs inside the exported graph."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from houghnet.models.ops.boxes import iou, take

DETECTIONS = 100
DUPLICATE_IOU = 0.6
SUPPRESSED = -1e4


class Detections(NamedTuple):
    """[B, K] each, best first. A row that holds nothing has a prior near SUPPRESSED."""

    boxes: Tensor
    """[B, K, 4], in input pixels."""
    labels: Tensor
    """Indices into the model's categories."""
    priors: Tensor
    """The part of the logit that did not come from voting."""
    votes: Tensor
    """The part that did."""
    cells: Tensor
    """The cell whose votes those are, in row order."""

    @property
    def logits(self) -> Tensor:
        return self.priors + self.votes

    def ranking(self, count: int | None = None) -> Tensor:
        return self.logits.topk(count or self.labels.shape[1], dim=1).indices

    def rows(self, rows: Tensor) -> Detections:
        return Detections(*(take(field, rows) for field in self))

    def joined(self, other: Detections) -> Detections:
        return Detections(*(torch.cat(pair, dim=1) for pair in zip(self, other, strict=True)))

    def best(self, count: int | None = None) -> Detections:
        return self.rows(self.ranking(count))

    def where(self, kept: Tensor) -> Detections:
        """With every other row suppressed."""
        return self._replace(priors=torch.where(kept, self.priors, SUPPRESSED))


def padded_topk(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Indices [B, count] of the highest of values [B, N], where N may be less than `count`.

    The second result is SUPPRESSED for the rows beyond N, and 0 for the others.
    """
    indices = F.pad(values, (count, 0), value=4 * SUPPRESSED).topk(count, dim=1).indices - count
    return indices.clamp(min=0), (indices < 0) * SUPPRESSED


def find_peaks(
    votes: Tensor, prior: Tensor, boxes: Tensor, count: int, peaks: bool = True
) -> Detections:
    """The `count` best cells that no neighbour beats, over all classes, as in the paper.

    `votes` is [B, classes, H, W], `prior` [classes] and `boxes` [B, H * W, 4]. With `peaks`
    false, they are the best of the other cells.
    """
    area = votes.shape[2] * votes.shape[3]
    is_peak = votes >= F.max_pool2d(votes, 3, stride=1, padding=1)
    priors = torch.where(is_peak if peaks else ~is_peak, prior[:, None, None], SUPPRESSED).flatten(
        1
    )
    flat = votes.flatten(1)
    best, padding = padded_topk(priors + flat, count)
    labels = best // area
    cells = best - labels * area
    return Detections(
        take(boxes, cells), labels, take(priors, best) + padding, take(flat, best), cells
    )


def class_overlaps(detections: Detections) -> Tensor:
    """[B, K, K]: the IoU of each two rows, or 0 if their classes differ."""
    boxes, labels = detections.boxes, detections.labels.float()
    return iou(boxes[:, :, None], boxes[:, None]) * (labels[:, :, None] == labels[:, None])


def _earlier(pairs: Tensor) -> Tensor:
    """Of pairs [..., K, K], only those whose first row comes before the second."""
    order = torch.arange(pairs.shape[-1], device=pairs.device).float()
    return pairs.float() * (order[:, None] < order)


def rivals(detections: Detections) -> Tensor:
    """[B, K]: each row's highest IoU with an earlier row of its class."""
    return _earlier(class_overlaps(detections)).amax(dim=1)


def cluster_nms(duplicates: Tensor, rounds: int) -> Tensor:
    """Cluster-NMS (Zheng et al., 2020). [B, K] is 1 for the rows that are kept, and else 0.

    `duplicates` [B, K, K] marks the pairs that show one object, among rows sorted best first. The
    result is greedy NMS's, unless more than `rounds` rows overlap in a chain.
    """
    suppresses = _earlier(duplicates)
    kept = torch.ones_like(suppresses[:, :1])
    for _ in range(rounds):
        kept = (1 - kept @ suppresses).relu()
    return kept[:, 0]


def fast_nms(detections: Detections) -> Detections:
    """A large object can have several peaks: keep the best of those whose boxes agree."""
    return detections.where(cluster_nms(class_overlaps(detections) > DUPLICATE_IOU, 1) > 0)


def box_voting(
    boxes: Tensor,
    overlaps: Tensor,
    logits: Tensor,
    dense_boxes: Tensor,
    least: float = DUPLICATE_IOU,
) -> Tensor:
    """Average each of boxes [B, K, 4] with the cells' boxes that overlap it, weighted by score.

    `overlaps` and `logits` are [B, K, cells]. A box that none overlaps stays.
    """
    weights = logits.sigmoid() * (overlaps > least)
    epsilon = 1e-6  # no smaller: the ONNX optimiser takes 1e-9 for zero
    return (weights @ dense_boxes + epsilon * boxes) / (weights.sum(dim=-1, keepdim=True) + epsilon)
