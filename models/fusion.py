"""Joins the votes with a decoder's queries: logit = prior + gain * votes."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from houghnet.models.boxes import cell_centres, centres, iou, sizes, take
from houghnet.models.geometry import STRIDE
from houghnet.models.peaks import DETECTIONS, SUPPRESSED, Detections, consensus, rivals

PEAKS = 50
COVERED_IOU = 0.7
CUES = 8


class Candidates(NamedTuple):
    """The best (query, class) pairs, then the best peaks. Nothing here is learned."""

    detections: Detections
    """With the decoder's own log-odds as the prior, and the votes at a gain of 1."""
    dense_boxes: Tensor
    """[B, K, 4]: each row's box as the dense branch sees it."""
    cues: Tensor
    """[B, K, CUES]: what the decoder and the boxes say of each row. The votes are not one."""


class Fusion(nn.Module):
    """A tiny network turns the cues into the prior, and decides how far to trust each box."""

    columns: Tensor

    def __init__(self, category_ids: Sequence[int]) -> None:
        super().__init__()
        self.register_buffer("columns", torch.tensor(category_ids), persistent=False)
        self.gain = nn.Parameter(torch.tensor(0.5))
        self.deference = nn.Parameter(torch.tensor(0.5))
        self.prior = nn.Sequential(nn.Linear(CUES, 24), nn.ReLU(), nn.Linear(24, 1))
        self.blend = nn.Sequential(nn.Linear(CUES + 1, 24), nn.ReLU(), nn.Linear(24, 1))

    def forward(self, candidates: Candidates) -> Detections:
        detections, dense_boxes, cues = candidates
        priors = self.prior(cues)[..., 0] + self.deference * detections.priors
        share = self.blend(torch.cat([cues, detections.votes[..., None] / 4], dim=-1)).sigmoid()
        return detections._replace(
            boxes=detections.boxes + share * (dense_boxes - detections.boxes),
            priors=priors,
            votes=self.gain * detections.votes,
        )

    @torch.no_grad()
    def rescale(self, slope: float, shift: float) -> None:
        """Make every logit `slope * logit + shift`."""
        last = self.prior.get_submodule("2")
        for parameter in (self.gain, self.deference, *last.parameters()):
            parameter.mul_(slope)
        last.get_parameter("bias").add_(shift)

    def candidates(
        self,
        query_logits: Tensor,
        query_boxes: Tensor,
        votes: Tensor,
        prior: Tensor,
        dense_boxes: Tensor,
        peaks: Detections,
    ) -> Candidates:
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
        joined = Detections(*(torch.cat(pair, 1) for pair in zip(from_queries, peaks, strict=True)))
        is_peak = torch.cat([torch.zeros_like(heard), torch.ones_like(peak_chance)], dim=1)
        rivalry = rivals(joined)
        logits = received + prior[labels][..., None]
        seen = consensus(take(dense_boxes, cells), agreement, logits, dense_boxes)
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
