"""Joins the votes with a decoder's queries."""

from collections.abc import Sequence

import torch
from torch import Tensor

from houghnet.models.heads.extents import STRIDE
from houghnet.models.heads.rescorer import Candidates, Rescorer
from houghnet.models.ops.boxes import cell_centres, centres, iou, sizes, take
from houghnet.models.ops.decoding import DETECTIONS, SUPPRESSED, Detections, box_voting, rivals

PEAKS = 50
COVERED_IOU = 0.7
CUES = 8


class Fusion(Rescorer):
    columns: Tensor

    def __init__(self, category_ids: Sequence[int]) -> None:
        super().__init__(CUES)
        self.register_buffer("columns", torch.tensor(category_ids), persistent=False)

    def candidates(
        self,
        query_logits: Tensor,
        query_boxes: Tensor,
        votes: Tensor,
        prior: Tensor,
        dense_boxes: Tensor,
        peaks: Detections,
    ) -> Candidates:
        """The best (query, class) pairs, then the best peaks, with the decoder's log-odds."""
        chances = query_logits.softmax(dim=-1)[..., self.columns]  # [B, Q, classes]
        chance, pairs = chances.flatten(1).topk(DETECTIONS, dim=1)
        queries = pairs // len(self.columns)
        labels, boxes = pairs - queries * len(self.columns), take(query_boxes, queries)

        # A query listens to the cell that most surely sees the same box, or else to its centre.
        received = take(votes.flatten(2), labels)  # [B, K, cells]
        (x, y), (cell_x, cell_y) = (
            centres(boxes).split(1, -1),
            cell_centres(votes, STRIDE).unbind(-1),
        )
        remoteness = ((x - cell_x).abs() + (y - cell_y).abs()) / (
            sizes(boxes).sum(-1, True) + STRIDE
        )
        agreement = iou(boxes[:, :, None], dense_boxes[:, None])
        cells = (received + 6 * (agreement + 0.05).log() - 4 * remoteness).argmax(dim=2)
        heard = received.gather(2, cells[..., None])[..., 0]

        # A peak takes the opinion of the queries that overlap it.
        overlap = iou(peaks.boxes[:, :, None], query_boxes[:, None])  # [B, peaks, Q]
        peak_chance = (overlap * take(chances.transpose(1, 2), peaks.labels)).amax(dim=2)

        chance = torch.cat([chance, peak_chance], dim=1).clamp(1e-4, 1 - 1e-4)
        odds = (chance / (1 - chance)).log()
        from_queries = Detections(boxes, labels, odds[:, :DETECTIONS], heard, cells)
        joined = from_queries.joined(peaks)
        is_peak = torch.cat([torch.zeros_like(heard), torch.ones_like(peak_chance)], dim=1)
        rivalry = rivals(joined)
        logits = received + prior[labels][..., None]
        seen = box_voting(take(dense_boxes, cells), agreement, logits, dense_boxes)
        own_boxes = torch.cat([seen, peaks.boxes], dim=1)
        cues = [
            odds / 4,
            chance,
            is_peak,
            iou(joined.boxes, own_boxes) * (1 - is_peak),
            rivalry * (1 - is_peak),
            rivalry * is_peak,
            (sizes(joined.boxes).clamp(min=1) / 64).log().mean(dim=-1),
            prior[joined.labels] - prior.mean(),
        ]
        dropped = (joined.priors < SUPPRESSED / 2) | (rivalry * is_peak > COVERED_IOU)
        priors = torch.where(dropped, 2 * SUPPRESSED, odds)
        return Candidates(joined._replace(priors=priors), own_boxes, torch.stack(cues, dim=-1))
