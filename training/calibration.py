"""Measure what each convolution is fed, so that export can quantise without any images."""

from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor, nn

from houghnet.inference.images import Pixels
from houghnet.models.trunk import DetrTrunk

SAMPLES_AN_IMAGE = 20_000
LEVELS = 255


@torch.no_grad()
def calibrate(trunk: DetrTrunk, images: Iterable[Pixels]) -> dict[str, Tensor]:
    """For each of the trunk's convolutions: `<name>.range` [2] and `<name>.mean` [inputs]."""
    values: dict[str, list[Tensor]] = {}
    means: dict[str, list[Tensor]] = {}
    chance = torch.Generator().manual_seed(0)

    def record(name: str, _: nn.Module, inputs: tuple[Tensor]) -> None:
        cells = inputs[0][0].permute(1, 2, 0).flatten(0, 1).cpu()
        picked = torch.randint(cells.numel(), (SAMPLES_AN_IMAGE,), generator=chance)
        values.setdefault(name, []).append(cells.flatten()[picked])
        means.setdefault(name, []).append(cells.mean(dim=0))

    hooks = [
        module.register_forward_pre_hook(partial(record, name))
        for name, module in trunk.named_modules(prefix="trunk")
        if isinstance(module, nn.Conv2d)
    ]
    for image in images:
        trunk(torch.from_numpy(image)[None].to(trunk.mean.device))
    for hook in hooks:
        hook.remove()
    ranges = {f"{name}.range": _best_range(torch.cat(seen)) for name, seen in values.items()}
    return ranges | {f"{name}.mean": torch.stack(seen).mean(dim=0) for name, seen in means.items()}


def _best_range(values: Tensor) -> Tensor:
    """The range that loses least when values are clipped to it and rounded to 8 bits."""
    extremes = torch.stack([values.min().clamp(max=0), values.max()])
    live = values[values != 0]

    def error(bounds: Tensor) -> float:
        clipping = (live - live.clamp(*bounds)).square().mean()
        return float(clipping + ((bounds[1] - bounds[0]) / LEVELS) ** 2 / 12)

    return min((extremes * share for share in torch.linspace(0.2, 1, 33)), key=error)
