"""Measure what each costly layer is fed, so that export can quantise without any images."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save
from torch import Tensor, nn

from houghnet.inference.preprocess.geometry import Resize
from houghnet.inference.preprocess.images import Pixels, find_files, read
from houghnet.inference.runtime.bundle import CALIBRATION
from houghnet.models.backbones.backbone import Backbone
from houghnet.models.backbones.trunk import LEVELS
from houghnet.models.errors import InputError
from houghnet.models.families.detr import DetrNet
from houghnet.models.files import write_atomically
from houghnet.models.heads.masks import RegionMasks
from houghnet.models.heads.pyramid import PyramidHead
from houghnet.models.network import Tensors
from houghnet.models.ops.layers import Residual, Upsample
from houghnet.models.spec.card import Card

IMAGES, BOXES_AN_IMAGE = 32, 4
SAMPLES_AN_IMAGE = 20_000
STEPS = 255


def photos_in(folder: Path, card: Card) -> Iterator[Pixels]:
    """Some of a folder's photos, as the network sees them."""
    if not (files := find_files(folder) if folder.is_dir() else []):
        raise InputError(f"{folder} is not a folder of images")
    for file in files[:: max(1, len(files) // IMAGES)][:IMAGES]:
        try:
            photo = read(file, card.size)
        except InputError as error:
            raise InputError(f"{file}: {error}") from None
        yield Resize.plan(photo.width, photo.height, card.size, card.padding).apply(photo.pixels)


def save_calibration(calibration: Tensors, checkpoint: Path) -> None:
    write_atomically(checkpoint / CALIBRATION, save(calibration))


def calibrate_backbone(backbone: Backbone, images: Iterable[Pixels]) -> Tensors:
    layers = [layer for layer in backbone.body.modules() if isinstance(layer, nn.Conv2d)]
    return _calibrate(backbone, "backbone", layers, backbone, images)


def calibrate_detr(network: DetrNet, images: Iterable[Pixels]) -> Tensors:
    """The layers that hold the work and bear rounding. Attention's queries and keys do not."""
    layers: list[nn.Module] = [
        layer
        for name, layer in network.trunk.named_modules()
        if isinstance(layer, nn.Conv2d) or name.endswith(("fc1", "fc2", "v_proj", "out_proj"))
    ]
    if isinstance(dense := network.dense, PyramidHead):
        inner = (dense.parts, dense.box_branch.neck, dense.box_branch.towers)
        layers += [m for part in inner for m in part.modules() if isinstance(m, nn.Conv2d)]
        layers += [edges.project[0]] if (edges := dense.box_branch.edges) else []
    else:
        layers.append(dense.get_submodule("hidden.0"))
    layers += [m[0] for m in network.modules() if isinstance(m, Upsample)]
    if isinstance(network.masks, RegionMasks):
        layers.append(network.masks.logits[1])
    if network.keypoints:
        layers.append(network.keypoints.get_submodule("hidden.0"))
    for head in filter(None, (dense, network.masks, network.keypoints)):
        blocks = [block for block in head.modules() if isinstance(block, Residual)]
        layers += [layer for block in blocks for layer in block.children()]

    def run(image: Tensor) -> None:
        features, maps = network.dense_maps(image)
        for head in filter(None, (network.masks, network.keypoints)):
            head(*(features[k] for k in LEVELS), dense.decode(maps, BOXES_AN_IMAGE).boxes)

    return _calibrate(network, "", layers, run, images)


@torch.no_grad()
def _calibrate(
    owner: nn.Module,
    prefix: str,
    layers: Sequence[nn.Module],
    run: Callable[[Tensor], object],
    images: Iterable[Pixels],
) -> Tensors:
    """`<name>.range` [2] and `<name>.mean` of the input of each of `layers` that `run` uses."""
    values: dict[str, list[Tensor]] = {}
    means: dict[str, list[Tensor]] = {}
    rng = torch.Generator().manual_seed(0)

    def record(name: str, layer: nn.Module, inputs: tuple[Tensor]) -> None:
        cells = inputs[0].movedim(1 if isinstance(layer, nn.Conv2d) else -1, -1)
        cells = cells.flatten(0, -2).cpu()
        picked = torch.randint(cells.numel(), (SAMPLES_AN_IMAGE,), generator=rng)
        values.setdefault(name, []).append(cells.flatten()[picked])
        means.setdefault(name, []).append(cells.mean(dim=0))

    hooks = [
        module.register_forward_pre_hook(partial(record, name))
        for name, module in owner.named_modules(prefix=prefix)
        if module in layers
    ]
    for image in images:
        run(torch.from_numpy(image)[None].to(next(owner.parameters()).device))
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
        return float(clipping + ((bounds[1] - bounds[0]) / STEPS) ** 2 / 12)

    return min((extremes * share for share in torch.linspace(0.2, 1, 33)), key=error)
