"""Fit the projections that make the trunk's wide maps narrow."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from houghnet.inference.preprocess.images import Pixels
from houghnet.models.backbones.trunk import DetrTrunk


@torch.no_grad()
def fit_reduction(trunk: DetrTrunk, images: Iterable[Pixels]) -> None:
    """Set the trunk's projections to the principal components of its features on `images`."""
    cells: tuple[list[Tensor], list[Tensor]] = ([], [])
    for image in images:
        batch = torch.from_numpy(image)[None].to(trunk.reduce8.weight.device)
        maps = trunk.borrowed.stages(trunk.normalise(batch))
        for seen, features, step in zip(cells, maps, (4, 2), strict=False):
            seen.append(features[0, :, ::step, ::step].flatten(1).T.cpu())
    _fit(trunk.reduce8, torch.cat(cells[0]))
    _fit(trunk.reduce16, torch.cat(cells[1]))


def _fit(projection: nn.Conv2d, cells: Tensor) -> None:
    """PCA of standardised channels, half whitened: weak components are raised, but stay weaker."""
    mean, deviation = cells.mean(dim=0), cells.std(dim=0)
    deviation += 0.1 * deviation.mean()  # a nearly dead channel must not be amplified
    variances, axes = torch.linalg.eigh(((cells - mean) / deviation).T.cov().double())
    variances, axes = (x[..., -projection.out_channels :].flip(-1) for x in (variances, axes))
    gain = variances**-0.25 / variances.sqrt().mean().sqrt()
    weight = (axes * gain).T.float() / deviation
    projection.load_state_dict({"weight": weight[..., None, None], "bias": -weight @ mean})
