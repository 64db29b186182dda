"""Temporal votes, from the difference between the reference frame and an auxiliary one."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from houghnet.models.heads.dense import gather_votes
from houghnet.models.vote_field import VoteField
from houghnet.models.voting import Voting

MOTION_FIELD = VoteField(radii=(2,), centre=False)
"""The paper's 4 regions. At stride 16 they have the paper's reach, 32 pixels."""


class TemporalHead(nn.Module):
    """There is no bias anywhere, so a frame that equals the reference casts no vote."""

    def __init__(self, width: int, classes: int, kernel: int = 1) -> None:
        super().__init__()
        self.motion = nn.Conv2d(width, 2 * width, kernel, padding=kernel // 2, bias=False)
        self.voting = Voting(MOTION_FIELD, 2 * width, classes)

    @torch.no_grad()
    def imitate(self, spatial: Voting, share: float = 0.3) -> None:
        """Start out moving each logit by `share` towards the auxiliary frame's, for every class."""
        identity, middle = torch.eye(self.motion.in_channels), self.motion.kernel_size[0] // 2
        self.motion.weight.zero_()[:, :, middle, middle] = torch.cat([-identity, identity])
        near = spatial.evidence_weights()[:, : 1 + spatial.field.angle_bins].sum(dim=1)
        each = torch.cat([near, -near], dim=1) * share / MOTION_FIELD.regions
        self.voting.evidence.weight.copy_(each.repeat(MOTION_FIELD.regions, 1))

    def forward(
        self, reference: Sequence[Tensor], auxiliary: Sequence[Tensor]
    ) -> tuple[list[Tensor], Tensor]:
        """Each level's hidden features, and votes [B, cells, classes].

        A level of `reference` is [B, C, H, W], and of `auxiliary` [B, A, C, H, W]. The auxiliary
        frames' evidence is averaged, then votes once.
        """
        hidden = []
        for now, others in zip(reference, auxiliary, strict=True):
            motion = F.relu(self.motion((now[:, None] - others).flatten(0, 1)))
            hidden.append(motion.unflatten(0, (now.shape[0], -1)).mean(dim=1))
        return hidden, gather_votes(self.voting, hidden)
