"""Peak decoding. Every shape is fixed, so it runs inside the exported graph."""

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

    def rows(self, rows: Tensor) -> "Detections":
        return Detections(*(take(field, rows) for field in self))

    def joined(self, other: "Detections") -> "Detections":
        return Detections(*(torch.cat(pair, dim=1) for pair in zip(self, other, strict=True)))

    def best(self, count: int | None = None) -> "Detections":
        return self.rows(self.ranking(count))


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
    best = (priors + flat).topk(count, dim=1).indices
    labels = best // area
    cells = best - labels * area
    return Detections(take(boxes, cells), labels, take(priors, best), take(flat, best), cells)


def rivals(detections: Detections) -> Tensor:
    """[B, K]: each row's highest IoU with an earlier row of its class."""
    boxes, labels = detections.boxes, detections.labels
    order = torch.arange(labels.shape[1], device=labels.device)
    earlier = (labels[:, :, None] == labels[:, None]) & (order < order[:, None])
    return (iou(boxes[:, :, None], boxes[:, None]) * earlier).amax(dim=2)


def fast_nms(detections: Detections) -> Detections:
    """A large object can have several peaks: keep the best of those whose boxes agree."""
    duplicate = rivals(detections) > DUPLICATE_IOU
    return detections._replace(priors=torch.where(duplicate, SUPPRESSED, detections.priors))


def box_voting(boxes: Tensor, overlaps: Tensor, logits: Tensor, dense_boxes: Tensor) -> Tensor:
    """Average each of boxes [B, K, 4] over the cells that see the same, by how sure each is.

    `overlaps` and `logits` are [B, K, cells]. A box that no cell sees stays.
    """
    weights = logits.sigmoid() * (overlaps > DUPLICATE_IOU)
    own = 1e-6  # no smaller: the ONNX optimiser takes 1e-9 for zero
    return (weights @ dense_boxes + own * boxes) / (weights.sum(dim=-1, keepdim=True) + own)
