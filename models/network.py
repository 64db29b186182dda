"""What training, checkpoints and export need of any family of network."""

from typing import NamedTuple

from torch import Tensor, nn

from houghnet.models.spec.card import Card
from houghnet.models.voting import Voting

Tensors = dict[str, Tensor]


class Voters(NamedTuple):
    """How a head's votes reach its logits."""

    voting: Voting
    gain: float = 1.0
    mix: nn.Conv2d | None = None
    """The scalable head's convolution, after its ReLU."""
    prior: Tensor | None = None
    """[classes]: the constants of the head's own logits."""


class Network(nn.Module):
    """Its parts are the submodules that its card's architecture names."""

    def __init__(self, card: Card) -> None:
        super().__init__()
        self.card = card

    def forward(self, images: Tensor) -> Tensors:
        """RGB uint8 images [B, H, W, 3] to the outputs of the bundle's main graph.

        A detector gives the fields of `Detections`, and whatever its other graphs take.
        """
        raise NotImplementedError

    def voters(self) -> dict[str, Voters]:
        """By source: spatial, temporal and joints."""
        return {}
