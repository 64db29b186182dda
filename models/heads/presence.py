"""The paper's ways from features to each class's presence: by votes, or by its baselines."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from houghnet.models.ops.layers import conv
from houghnet.models.spec.architectures import Presence
from houghnet.models.vote_field import VoteField
from houghnet.models.voting import Voting

INITIAL_PRIOR = -4.6


class PresenceOutput(NamedTuple):
    votes: Tensor
    """[B, classes, H, W]: each cell's logit, less the class's prior."""
    hidden: Tensor | None = None
    """[B, width + 1, H, W], if the head votes: what the evidence is a linear function of."""
    shared: Tensor | None = None
    """[B, N, H, W]: the scalable head's maps, after their ReLU."""


class PresenceHead(nn.Module):
    def __init__(
        self, kind: Presence, field: VoteField, sizes: tuple[int, int, int], shared: int = 0
    ) -> None:
        """`sizes` are the channels that come in, the hidden ones, and the classes."""
        super().__init__()
        channels, width, classes = sizes
        self.hidden = conv(channels, width)
        self.prior = nn.Parameter(torch.full((classes,), INITIAL_PRIOR))
        self.voting: Voting | None = None
        self.mix: nn.Conv2d | None = None
        if kind == "voting":
            self.voting = Voting(field, width + 1, classes)
        elif kind == "scalable":
            self.voting = Voting(field, width + 1, shared)
            nn.init.normal_(self.voting.evidence.weight, std=0.02)  # a ReLU at 0 would never learn
            self.mix = nn.Conv2d(shared, classes, 3, padding=1, bias=False)
        elif kind == "dilated":
            self.mix = nn.Conv2d(width, classes, 4, padding=33, dilation=22, bias=False)
        else:
            self.mix = nn.Conv2d(width, classes, 1, bias=False)

    def forward(self, features: Tensor) -> PresenceOutput:
        return self.count(F.relu(self.hidden(features)))

    def count(self, hidden: Tensor) -> PresenceOutput:
        if self.voting is None:
            assert self.mix is not None
            return PresenceOutput(self.mix(hidden).float())
        # The evidence has a bias, and a cell near the border gets fewer such votes.
        hidden = torch.cat([hidden, torch.ones_like(hidden[:, :1])], dim=1)
        votes = self.voting(hidden)
        if self.mix is None:
            return PresenceOutput(votes.float(), hidden)
        shared = F.relu(votes)
        return PresenceOutput(self.mix(shared).float(), hidden, shared)

    def logits(self, votes: Tensor) -> Tensor:
        return votes + self.prior[:, None, None]
