"""The dense branch's candidates as proposals for Union-over-Intersections."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from houghnet.models.architectures import Merging
from houghnet.models.boxes import around, centres, sizes
from houghnet.models.dense import INITIAL_PRIOR
from houghnet.models.layers import Upsample, conv, residuals
from houghnet.models.peaks import Detections, find_peaks
from houghnet.models.refiner import Refiner
from houghnet.models.regions import crop
from houghnet.models.uoi import Merged, Merger, Proposals

WIDTH, CONTEXT = 64, 256
PEAKS, NEIGHBOURS = 120, 100
GAIN = 0.5
"""A logit is the mean of the two stages', so the votes count for half."""


class Verdict(NamedTuple):
    proposals: Proposals
    merged: Merged
    logits: Tensor
    """[B, K, classes]: the second stage's own opinion of each refined box."""


def propose(votes: Tensor, prior: Tensor, boxes: Tensor, peaks: int, others: int) -> Detections:
    """The best peaks and the best cells that are not peaks, which mostly lie beside one."""
    both = find_peaks(votes, prior, boxes, peaks), find_peaks(votes, prior, boxes, others, False)
    return Detections(*(torch.cat(pair, dim=1) for pair in zip(*both, strict=True))).best()


class SecondStage(nn.Module):
    def __init__(
        self, plan: Merging, channels: tuple[int, int, int], hidden: int, classes: int
    ) -> None:
        super().__init__()
        self.coarse = conv(channels[2], CONTEXT, 1)
        self.coarse_up = Upsample(CONTEXT, WIDTH)
        self.middle = conv(channels[1] + hidden, WIDTH, 1)
        self.merge = residuals(WIDTH, 1)
        self.middle_up = Upsample(WIDTH, WIDTH)
        self.fine = conv(channels[0], WIDTH, 1)
        self.regress = Refiner(WIDTH, 16, 6)
        self.merger = Merger(plan, WIDTH, 8, 12)
        self.classify = nn.Sequential(
            nn.Linear(CONTEXT + 2 * WIDTH, CONTEXT), nn.GELU(), nn.Linear(CONTEXT, classes)
        )
        nn.init.constant_(self.classify.get_parameter("2.bias"), INITIAL_PRIOR * 3 / 4)

    def forward(
        self,
        stride8: Tensor,
        stride16: Tensor,
        stride32: Tensor,
        hidden: Tensor,
        candidates: Detections,
        count: int,
    ) -> Verdict:
        coarse = self.coarse(stride32)
        middle = self.middle(torch.cat([stride16, hidden.to(stride16)], dim=1))
        middle = self.merge(middle + self.coarse_up(coarse))
        regressed, _ = self.regress(middle, candidates.boxes)
        scores = candidates.logits.sigmoid()
        proposals = Proposals(candidates.boxes, regressed, scores, candidates.labels)
        merged: Merged = self.merger(self.middle_up(middle) + self.fine(stride8), proposals, count)
        boxes = merged.boxes.detach()
        context = crop(coarse, around(centres(boxes), sizes(boxes) / 2), 32, (1, 1)).flatten(2)
        logits = self.classify(torch.cat([context, merged.features.to(context)], dim=-1))
        return Verdict(proposals, merged, logits.float())

    def conclude(self, candidates: Detections, verdict: Verdict) -> dict[str, Tensor]:
        """A group has its leader's class, cell and voters."""
        leaders = candidates.rows(verdict.merged.leaders)
        own = verdict.logits.gather(2, leaders.labels[..., None])[..., 0]
        detections = leaders._replace(
            boxes=verdict.merged.boxes,
            priors=GAIN * leaders.priors + (1 - GAIN) * own,
            votes=GAIN * leaders.votes,
        )
        return self.merger.conclude(verdict.merged, detections)
