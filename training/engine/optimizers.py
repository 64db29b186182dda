"""Muon for weight matrices, and AdamW for the rest."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim import AdamW, Optimizer

from houghnet.training.recipe import Schedule

TRUNK_RATE, BACKBONE_RATE = 0.02, 0.25
"""What pretrained weights get of the learning rate."""


class Muon(Optimizer):
    """Jordan et al., 2024, scaled to take AdamW's rates.

    timm's and torch's orthogonalise one matrix at a time, and launching those kernels takes a GPU
    longer than the step. Here the matrices of one shape go together.
    """

    def __init__(self, groups: list[dict[str, Any]], dtype: torch.dtype) -> None:
        super().__init__(groups, {"lr": 0.0})
        self.dtype = dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            shapes = defaultdict(list)
            for parameter in group["params"]:
                if parameter.grad is not None:
                    shapes[parameter.shape].append(parameter)
            for shape, parameters in shapes.items():
                gradients = torch.stack([parameter.grad for parameter in parameters]).flatten(2)
                state = self.state[parameters[0]]
                state["momentum"] = gradients + 0.95 * state.get("momentum", 0)
                updates = _orthogonalised((gradients + 0.95 * state["momentum"]).to(self.dtype))
                rate = group["lr"] * 0.2 * max(updates.shape[1:]) ** 0.5
                updates = updates.float().reshape(-1, *shape)
                torch._foreach_mul_(parameters, 1 - group["lr"] * group["weight_decay"])
                torch._foreach_add_(parameters, updates.unbind(), alpha=-rate)


def _orthogonalised(matrices: Tensor) -> Tensor:
    """Five Newton-Schulz steps bring the singular values of each of [N, rows, columns] near 1."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = F.normalize(matrices.mT if tall else matrices, dim=(1, 2))
    for _ in range(5):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.mT if tall else x


def make_optimizers(
    parameters: Mapping[str, Tensor],
    rates: Mapping[str, float],
    schedule: Schedule,
    dtype: torch.dtype,
) -> list[Optimizer]:
    """Each group's `peak` is its highest learning rate. `rates` are those of parts that have their
    own, by the start of their parameters' names."""
    muon = schedule.optimiser == "muon"
    groups = defaultdict(list)
    for name, parameter in parameters.items():
        part = next((part for part in rates if name.startswith(part)), "")
        share, orthogonal = _pretrained_share(name), False
        decay = schedule.weight_decay if parameter.dim() > 1 and share == 1 else 0
        if muon and parameter.dim() > 1 and share == 1:
            orthogonal = len(parameter) >= 16
            # Adam moves all of an output's weights at once, so a wide one needs small steps.
            share = 1 if orthogonal or len(parameter) == 1 else min(1, 64 / parameter[0].numel())
        groups[orthogonal, share * rates.get(part, schedule.learning_rate), decay].append(parameter)
    matrices, others = (
        [
            {"params": members, "peak": peak, "weight_decay": decay}
            for (orthogonal, peak, decay), members in groups.items()
            if orthogonal == wanted
        ]
        for wanted in (True, False)
    )
    betas = schedule.momentum, 0.99 if muon else 0.999
    adam: list[Optimizer] = [AdamW(others, betas=betas)] if others else []
    return [*adam, Muon(matrices, dtype)] if matrices else adam


def _pretrained_share(name: str) -> float:
    if "trunk.borrowed." in name and not name.endswith((".up", ".down")):
        return TRUNK_RATE
    return BACKBONE_RATE if "backbone.body." in name else 1
