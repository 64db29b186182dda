"""Joins the votes with a decoder's queries."""

from collections.abc import Sequence

import torch
from torch import Tensor

from houghnet.models.heads.dense import DenseHead, DenseMaps
from houghnet.models.heads.rescorer import Candidates, Rescorer
from houghnet.models.ops.boxes import centres, iou, sizes, take
from houghnet.models.ops.decoding import DETECTIONS, SUPPRESSED, Detections, box_voting, rivals

PEAKS = 50
COVERED_IOU = 0.7
FLOOR = 1e-4


class Fusion(Rescorer):
    """Its candidates are the decoder's best (query, class) pairs, then the dense head's best."""

    columns: Tensor

    def __init__(self, category_ids: Sequence[int], *, pyramid: bool) -> None:
        super().__init__(9 if pyramid else 8)
        self.pyramid = pyramid
        self.register_buffer("columns", torch.tensor(category_ids), persistent=False)

    def candidates(
        self, head: DenseHead, maps: DenseMaps, query_logits: Tensor, query_boxes: Tensor
    ) -> Candidates:
        """Each row's prior is the decoder's log-odds."""
        scores = query_logits.softmax(dim=-1)[..., self.columns]  # [B, Q, classes]
        score, pairs = scores.flatten(1).topk(DETECTIONS, dim=1)
        queries = pairs // len(self.columns)
        labels, boxes = pairs - queries * len(self.columns), take(query_boxes, queries)
        cells, votes, voted_boxes = _match_cells(head, maps, boxes, labels)

        # A dense detection takes the score of the query that overlaps it.
        peaks = head.decode(maps, PEAKS)
        overlap = iou(peaks.boxes[:, :, None], query_boxes[:, None])  # [B, peaks, Q]
        peak_score, peak_queries = (overlap * take(scores.mT, peaks.labels)).max(dim=2)

        score = torch.cat([score, peak_score], dim=1).clamp(FLOOR, 1 - FLOOR)
        odds = (score / (1 - score)).log()
        joined = Detections(boxes, labels, odds[:, :DETECTIONS], votes, cells).joined(peaks)
        is_peak = torch.cat([torch.zeros_like(votes), torch.ones_like(peak_score)], dim=1)
        rivalry, dense_boxes = rivals(joined), torch.cat([voted_boxes, peaks.boxes], dim=1)
        features = [
            odds / 4,
            score,
            is_peak,
            iou(joined.boxes, dense_boxes) * (1 - is_peak),
            rivalry * (1 - is_peak),
            rivalry * is_peak,
            (sizes(joined.boxes).clamp(min=1) / 64).log().mean(dim=-1),
            head.prior[joined.labels] - head.prior.mean(),
        ]
        features += [take(maps.objectness, joined.cells) / 4] if self.pyramid else []
        dropped = (joined.priors < SUPPRESSED / 2) | (rivalry * is_peak > COVERED_IOU)
        priors = torch.where(dropped, 2 * SUPPRESSED, odds)
        return Candidates(
            joined._replace(priors=priors),
            dense_boxes,
            torch.stack(features, dim=-1),
            torch.cat([queries, peak_queries], dim=1),
        )


def _match_cells(
    head: DenseHead, maps: DenseMaps, boxes: Tensor, labels: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """For each of boxes [B, K, 4]: the cell that most surely sees the same box, or else the one at
    its centre, that cell's votes for the box's label, and the box as the dense head sees it."""
    pool = head.cells_near(maps, boxes)
    dense_boxes, points = take(maps.boxes, pool), head.grid(maps.hidden)[0][pool]
    votes = take(take(maps.votes, pool).mT, labels)  # [B, K, pool]
    logits = votes + take(maps.objectness, pool)[:, None] + head.prior[labels][..., None]
    (x, y), (cell_x, cell_y) = centres(boxes).split(1, -1), points[:, None].unbind(-1)
    remoteness = ((x - cell_x).abs() + (y - cell_y).abs()) / (sizes(boxes).sum(-1, True) + 16)
    agreement = iou(boxes[:, :, None], dense_boxes[:, None])
    best = (logits + 6 * (agreement + 0.05).log() - 4 * remoteness).argmax(dim=2)
    voted = box_voting(take(dense_boxes, best), agreement, logits, dense_boxes)
    return take(pool, best), votes.gather(2, best[..., None])[..., 0], voted
