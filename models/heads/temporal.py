"""Temporal votes, from the difference between the reference frame and an auxiliary one."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from houghnet.models.vote_field import VoteField
from houghnet.models.voting import Voting

MOTION_FIELD = VoteField(radii=(2,), centre=False)
"""The paper's 4 regions with the paper's reach, 32 pixels, on a map at stride 16."""


class TemporalHead(nn.Module):
    """There is no bias anywhere, so a frame that equals the reference casts no vote."""

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.motion = nn.Conv2d(width, 2 * width, 3, padding=1, bias=False)
        self.voting = Voting(MOTION_FIELD, 2 * width, classes)

    @torch.no_grad()
    def imitate(self, spatial: Voting, share: float = 0.3) -> None:
        """Start out moving each logit by `share` towards the auxiliary frame's, for every class."""
        identity = torch.eye(self.motion.in_channels)
        self.motion.weight.zero_()[:, :, 1, 1] = torch.cat([-identity, identity])
        near = spatial.evidence_weights()[:, : 1 + spatial.field.angle_bins].sum(dim=1)
        each = torch.cat([near, -near], dim=1) * share / MOTION_FIELD.regions
        self.voting.evidence.weight.copy_(each.repeat(MOTION_FIELD.regions, 1))

    def forward(self, reference: Tensor, auxiliary: Tensor) -> tuple[Tensor, Tensor]:
        """Hidden features and votes, of reference [B, C, H, W] and auxiliary [B, A, C, H, W].

        The auxiliary frames' evidence is averaged, then votes once.
        """
        motion = (reference[:, None] - auxiliary).flatten(0, 1)
        hidden = F.relu(self.motion(motion)).unflatten(0, (reference.shape[0], -1)).mean(dim=1)
        return hidden, self.voting(hidden).float()
