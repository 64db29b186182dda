"""Low-rank adapters (Hu et al., 2021), which tune borrowed weights without storing them."""

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from houghnet.models.weights import adapted


class LowRank(nn.Module):
    """Adds `scale * up @ down` to a weight, where `scale` is the norm of each output's row.

    Folded batch norms leave the rows very unequal, and each should move in proportion to its size.
    """

    def __init__(self, weight: Tensor, rank: int) -> None:
        super().__init__()
        rows = weight.detach().flatten(1)
        self.scale: Tensor
        self.register_buffer("scale", rows.norm(dim=1, keepdim=True), persistent=False)
        self.up = nn.Parameter(torch.zeros(len(rows), rank))
        self.down = nn.Parameter(torch.randn(rank, rows.shape[1]) / rows.shape[1] ** 0.5)

    def forward(self, weight: Tensor) -> Tensor:
        return adapted(weight, self.scale, self.up, self.down)


def add_adapters(module: nn.Module, rank: int) -> None:
    for layer in list(module.modules()):
        if isinstance(layer, nn.Conv2d | nn.Linear):
            parametrize.register_parametrization(layer, "weight", LowRank(layer.weight, rank))


def merge_adapters(module: nn.Module) -> None:
    for layer in list(module.modules()):
        if parametrize.is_parametrized(layer):
            parametrize.remove_parametrizations(layer, "weight")
