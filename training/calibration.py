"""Measure what each convolution is fed, so that export can quantise without any images."""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save
from torch import Tensor, nn

from houghnet.inference.bundle import CALIBRATION
from houghnet.inference.geometry import Fit
from houghnet.inference.images import Pixels, find_files, read
from houghnet.models.backbones.backbone import Backbone
from houghnet.models.base import Tensors
from houghnet.models.card import Card
from houghnet.models.errors import InputError
from houghnet.models.files import write_atomically

IMAGES = 32
SAMPLES_AN_IMAGE = 20_000
LEVELS = 255


def photos_in(folder: Path, card: Card) -> Iterator[Pixels]:
    """Some of a folder's photos, as the network sees them."""
    if not (files := find_files(folder) if folder.is_dir() else []):
        raise InputError(f"{folder} is not a folder of images")
    for file in files[:: max(1, len(files) // IMAGES)][:IMAGES]:
        try:
            photo = read(file, card.size)
        except InputError as error:
            raise InputError(f"{file}: {error}") from None
        yield Fit.plan(photo.width, photo.height, card.size, card.padding).apply(photo.pixels)


def save_calibration(calibration: Tensors, checkpoint: Path) -> None:
    write_atomically(checkpoint / CALIBRATION, save(calibration))


def calibrate_backbone(backbone: Backbone, images: Iterable[Pixels]) -> Tensors:
    return calibrate(backbone, images, backbone.body, "backbone.body")


@torch.no_grad()
def calibrate(trunk: nn.Module, images: Iterable[Pixels], part: nn.Module, prefix: str) -> Tensors:
    """Run `trunk`. For each convolution of its `part`: `<name>.range` [2] and `<name>.mean`."""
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
        for name, module in part.named_modules(prefix=prefix)
        if isinstance(module, nn.Conv2d)
    ]
    for image in images:
        trunk(torch.from_numpy(image)[None].to(next(trunk.parameters()).device))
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
