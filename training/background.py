"""Examples of what a user's objects are not.

A small set shows only its own scenes, so a model that is tuned on it would fire on anything that
stands out. A checkpoint can therefore carry some cells of the trunk's maps from its own training
images. Voters see one cell each, so these are enough to teach them to vote against such things.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor

from houghnet.models.backbones.trunk import LEVELS, DetrTrunk
from houghnet.models.families.detr import DetrNet
from houghnet.models.heads.dense import DenseMaps
from houghnet.models.heads.pyramid import PyramidHead
from houghnet.models.network import Tensors
from houghnet.models.ops.boxes import cell_of, centres, sizes
from houghnet.training.augment.mosaics import Draws
from houghnet.training.augment.views import View
from houghnet.training.evaluation.validation import as_input
from houghnet.training.tasks.views import objects_in

BACKGROUND = "background.safetensors"
IMAGES, CELLS_AN_IMAGE = 256, 12
CELLS_A_CANVAS = 48


@torch.no_grad()
def sample_background(network: DetrNet, views: Iterable[View]) -> Tensors:
    """`features` [N, channels], in multiples of `step`, and the classes that each cell lies `in`.

    Three quarters of the cells are from the middles of objects, and the others from anywhere.
    """
    rng, features, inside = torch.Generator().manual_seed(0), [], []
    for view in views:
        boxes, labels, _ = objects_in(view, network.card.categories)
        places = torch.rand(CELLS_AN_IMAGE, 2, generator=rng)
        points = places * torch.tensor(view.fit.canvas)
        if len(boxes):
            count = CELLS_AN_IMAGE * 3 // 4
            chosen = boxes[torch.randint(len(boxes), (count,), generator=rng)]
            points[:count] = centres(chosen) + 0.6 * (places[:count] - 0.5) * sizes(chosen)
        maps = network.trunk(as_input(network, [view.render()]))
        levels = zip((maps[name][0].cpu() for name in LEVELS), PyramidHead.strides, strict=True)
        features.append(torch.cat([x.flatten(1)[:, cell_of(points, x, s)] for x, s in levels]).T)
        within = ((points[:, None] > boxes[:, :2]) & (points[:, None] < boxes[:, 2:])).all(dim=-1)
        inside.append(within.float() @ F.one_hot(labels, len(network.card.categories)).float() > 0)
    step = torch.cat(features).abs().amax(dim=0).clamp(min=1e-6) / 127
    rounded = (torch.cat(features) / step).round().to(torch.int8)
    return {"features": rounded, "step": step, "in": torch.cat(inside)}


class Background(NamedTuple):
    features: Tensor
    """[N, channels]: the three levels' at one place."""
    negative: Tensor
    """[N, classes]: false where a cell lies in an object of the class that this one starts from."""

    @classmethod
    def read(cls, file: Path, origins: Sequence[int | None], device: torch.device) -> Background:
        stored = {key: value.to(device) for key, value in load_file(file).items()}
        nowhere = torch.zeros_like(stored["in"][:, 0])
        inside = [nowhere if origin is None else stored["in"][:, origin] for origin in origins]
        return cls(stored["features"] * stored["step"], ~torch.stack(inside, dim=1))

    def loss(self, head: PyramidHead, maps: DenseMaps, draws: Draws) -> Tensor:
        """A field that is full of one such cell should give no detection, even with a good box."""
        rows = (draws.uniform(CELLS_A_CANVAS) * len(self.features)).long()
        cells = self.features[rows].mT[..., None].split(DetrTrunk.channels, dim=1)
        levels = [F.interpolate(x, None, 2.0**n) for x, n in zip(cells, (2, 1, 0), strict=True)]
        hidden = [x[:, :, ::n, 0] for x, n in zip(head.parts(*levels), (4, 2, 1), strict=True)]
        votes = torch.stack(hidden).mT @ head.voting.evidence_weights().sum(dim=1).T
        objectness = maps.objectness.detach().amax(dim=1)[:, None, None]
        errors = F.softplus(votes.float() + head.prior + objectness) * self.negative[rows]
        return errors.sum(dim=-1).mean()
