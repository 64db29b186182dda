"""The temporal head learns what another frame adds to the finished dense head's votes."""

import torch
import torch.nn.functional as F
from torch import Tensor

from houghnet.models.ops.boxes import around, centres, sizes
from houghnet.training.augment.bank import ImageBank
from houghnet.training.augment.mosaics import Draws, Layout, Mosaic, compose
from houghnet.training.losses.aligned import aligned_losses
from houghnet.training.losses.dense import Losses
from houghnet.training.tasks.mosaic import MosaicTask

NEARBY = 4


class TemporalTask(MosaicTask):
    """A video's frame is paired with one nearby, and a still with itself after the camera has
    moved. Either frame is often blurred or partly hidden."""

    def compose(self, bank: ImageBank, draws: Draws, layout: Layout) -> tuple[Mosaic, Tensor]:
        step = draws.uniform(1, low=-NEARBY, high=NEARBY).round().long()
        rows = (layout.rows + step).clamp(0, len(bank.clips) - 1)
        rows = torch.where(bank.clips[rows] == bank.clips[layout.rows], rows, layout.rows)
        speed, middle = draws.uniform(1, 1), layout.side / 2
        zoom = 1 + speed * draws.uniform(1, 1, low=-0.04, high=0.04)
        shift = speed * draws.uniform(1, 2, low=-0.05, high=0.05) * middle
        offset = (layout.offset - middle) * zoom + middle + shift
        reference = compose(bank, layout)
        other = compose(bank, layout._replace(rows=rows, gain=layout.gain * zoom, offset=offset))
        which = draws.uniform(1, 1, 1)
        images = torch.where(which < 0.35, _damaged(reference, draws), reference.images)
        auxiliary = torch.where(which > 0.65, _damaged(other, draws), other.images)
        return reference._replace(images=images), auxiliary

    def forward(self, bank: ImageBank, draws: Draws, mosaic: Mosaic, auxiliary: Tensor) -> Losses:
        network = self.network
        assert network.temporal is not None
        frames = mosaic.images, auxiliary
        maps, other = (network.dense(*self.levels(self.features(x))) for x in frames)
        _, votes = network.temporal(maps.hidden, [level[:, None] for level in other.hidden])
        with self.float32():
            maps = maps._replace(votes=maps.votes + votes)
            return {"presence": aligned_losses(network.dense, maps, mosaic.objects)["presence"]}


def _damaged(mosaic: Mosaic, draws: Draws) -> Tensor:
    """What spoils one frame of a video: lost focus, a shaken camera, or something in the way."""
    planes, boxes = mosaic.images.movedim(-1, 1), mosaic.objects.boxes
    pixels = torch.arange(planes.shape[-1], device=planes.device)
    kind, sigma = draws.uniform(1, 1, 1), draws.uniform(1, 1, 1, low=1.5, high=8)
    blur = F.softmax(-((pixels[:, None] - pixels) / sigma).square() / 2, dim=-1)
    streaked = planes @ blur.mT

    extent = sizes(boxes) * draws.uniform(boxes.shape[1], 2, low=0.4)
    slack = (sizes(boxes) - extent) * draws.uniform(boxes.shape[1], 2, low=-0.5, high=0.5)
    patches = around(centres(boxes) + slack, extent * (draws.uniform(boxes.shape[1], 1) < 0.6))
    x, y = ((pixels > patches[..., i, None]) & (pixels < patches[..., i + 2, None]) for i in (0, 1))
    covered = (y.float().mT @ x.float())[:, None] > 0
    hidden = torch.where(covered, draws.uniform(3, 1, 1, high=255), planes)
    blurred = torch.where(kind < 0.35, blur @ streaked, streaked)
    return torch.where(kind < 0.55, blurred, hidden).movedim(1, -1)
