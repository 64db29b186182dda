"""Rescores detections by a second opinion: logit = prior + gain * votes."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from houghnet.models.ops.decoding import Detections


class Candidates(NamedTuple):
    """What a rescorer decides on. Nothing here is learned by it."""

    detections: Detections
    """With a first guess of the prior, and the votes at a gain of 1."""
    other_boxes: Tensor
    """[B, K, 4]: a second opinion of each row's box."""
    features: Tensor
    """[B, K, features]: what else is known of each row. Its own votes are not one."""
    queries: Tensor | None = None
    """[B, K]: the decoder's query that gave each row's prior, if one did."""


class Rescorer(nn.Module):
    """A tiny network turns the features into the prior, and decides how far to trust each box.

    It is fitted on held-out images, where the opinions are as often wrong as they will be in use.
    """

    def __init__(self, features: int) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(0.5))
        self.deference = nn.Parameter(torch.tensor(0.5))  # the weight of the first guess
        self.prior = nn.Sequential(nn.Linear(features, 24), nn.ReLU(), nn.Linear(24, 1))
        self.blend = nn.Sequential(nn.Linear(features + 1, 24), nn.ReLU(), nn.Linear(24, 1))

    def forward(self, candidates: Candidates) -> Detections:
        detections, other_boxes, features, _ = candidates
        priors = self.prior(features)[..., 0] + self.deference * detections.priors
        share = self.blend(torch.cat([features, detections.votes[..., None] / 4], dim=-1)).sigmoid()
        return detections._replace(
            boxes=detections.boxes + share * (other_boxes - detections.boxes),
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
