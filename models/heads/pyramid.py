"""The voting pyramid: one vote field and one set of evidence weights, at strides 8, 16 and 32.

Voters are shallow. Each sees only its own place in the trunk's maps, so it reports a part, and the
field has to gather the parts. A deep neck places the boxes and says how well each fits some
object, but it knows no classes: which class an object has comes from the votes alone.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from houghnet.models.heads.dense import DenseHead, DenseMaps, gather_votes
from houghnet.models.heads.edges import EdgeAttention
from houghnet.models.ops.boxes import cell_of, centres, iou, take
from houghnet.models.ops.decoding import (
    Detections,
    box_voting,
    class_overlaps,
    cluster_nms,
    padded_topk,
)
from houghnet.models.ops.layers import NormedResidual, conv_norm, per_cell
from houghnet.models.spec.architectures import DetrArchitecture

WIDTHS = (96, 192, 256)
TOWER_WIDTHS = (64, 96, 96)
LATERAL_WIDTH = 160
BINS = 16
"""Each side of a box is a distribution over 0 to 15 cells (Li et al., 2020)."""
CANDIDATES, NMS_IOU, NMS_ROUNDS, VOTING_IOU = 500, 0.55, 4, 0.75


def _up(x: Tensor) -> Tensor:
    return F.interpolate(x, scale_factor=2.0).to(x.dtype)


def _stage(inputs: int, width: int, *dilations: int) -> nn.Sequential:
    blocks = (NormedResidual(width, dilation) for dilation in dilations)
    return nn.Sequential(conv_norm(inputs, width, 1), *blocks)


class PathAggregation(nn.Module):
    """A top-down path, then a bottom-up one (Liu et al., 2018). Gives maps of WIDTHS channels."""

    def __init__(self, channels: tuple[int, int, int]) -> None:
        super().__init__()
        fine, middle, coarse = WIDTHS
        self.top32 = _stage(channels[2], coarse, 1, 2, 1)
        self.top16 = _stage(channels[1] + coarse, middle, 1, 1)
        self.top8 = _stage(channels[0] + middle, fine, 1, 1)
        self.down8 = conv_norm(fine, fine, stride=2)
        self.bottom16 = _stage(fine + middle, middle, 1, 2)
        self.down16 = conv_norm(middle, middle, stride=2)
        self.bottom32 = _stage(middle + coarse, coarse, 1, 2)

    def forward(self, stride8: Tensor, stride16: Tensor, p32: Tensor) -> list[Tensor]:
        """`p32` has been through `top32`."""
        p16 = self.top16(torch.cat([stride16, _up(p32)], dim=1))
        p8 = self.top8(torch.cat([stride8, _up(p16)], dim=1))
        p16 = self.bottom16(torch.cat([self.down8(p8), p16], dim=1))
        return [p8, p16, self.bottom32(torch.cat([self.down16(p16), p32], dim=1))]


class BoxBranch(nn.Module):
    def __init__(self, channels: tuple[int, int, int], *, edge_attention: bool) -> None:
        super().__init__()
        self.neck = PathAggregation(channels)
        self.towers = nn.ModuleList(
            nn.Sequential(conv_norm(inputs, width), conv_norm(width, width))
            for inputs, width in zip(WIDTHS, TOWER_WIDTHS, strict=True)
        )
        self.sides = nn.ModuleList(nn.Conv2d(width, 4 * BINS, 1) for width in TOWER_WIDTHS)
        for layer in self.sides:  # boxes start out a few cells wide
            nn.init.normal_(layer.get_parameter("weight"), std=0.005)
            layer.get_parameter("bias").data = -0.4 * torch.arange(BINS).repeat(4)
        self.edges = EdgeAttention(channels[2], WIDTHS[2], BINS) if edge_attention else None

    def forward(
        self, stride8: Tensor, stride16: Tensor, stride32: Tensor
    ) -> tuple[list[Tensor], Tensor]:
        """Each level's features, and the sides' logits [B, cells, 4, BINS]."""
        p32 = self.neck.top32(stride32)
        p32, edges = self.edges(stride32, p32) if self.edges else (p32, 0)
        features = _each(self.towers, self.neck(stride8, stride16, p32))
        *finer, coarsest = _each(self.sides, features)
        return features, _per_cell([*finer, coarsest + edges]).unflatten(2, (4, BINS))

    def freeze_coarse(self) -> None:
        for part in filter(
            None, (self.neck.top32, self.neck.down16, self.neck.bottom32, self.edges)
        ):
            part.requires_grad_(False)


class PartVoters(nn.Module):
    """The hidden features that vote. Every layer is 1x1, so only the field joins neighbours."""

    def __init__(self, channels: tuple[int, int, int], width: int) -> None:
        super().__init__()
        self.lateral8 = conv_norm(channels[0], LATERAL_WIDTH, 1)
        self.lateral16, self.lateral32 = (
            nn.Sequential(conv_norm(inputs, inner, 1), conv_norm(inner, LATERAL_WIDTH, 1))
            for inputs, inner in ((channels[1], 256), (channels[2], 512))
        )
        self.hidden = nn.ModuleList(
            nn.Sequential(
                conv_norm(LATERAL_WIDTH, LATERAL_WIDTH, 1), conv_norm(LATERAL_WIDTH, width, 1)
            )
            for _ in WIDTHS
        )

    def forward(self, stride8: Tensor, stride16: Tensor, stride32: Tensor) -> list[Tensor]:
        p32 = self.lateral32(stride32)
        p16 = self.lateral16(stride16) + _up(p32)
        return _each(self.hidden, (self.lateral8(stride8) + _up(p16), p16, p32))


class PyramidHead(DenseHead):
    strides = (8, 16, 32)

    def __init__(
        self, channels: tuple[int, int, int], config: DetrArchitecture, classes: int
    ) -> None:
        super().__init__(config.width, classes, config.field)
        self.parts = PartVoters(channels, config.width)
        self.box_branch = BoxBranch(channels, edge_attention=config.edge_attention)
        self.objectness = nn.ModuleList(nn.Conv2d(inputs, 1, 1) for inputs in TOWER_WIDTHS)

    def forward(
        self, stride8: Tensor, stride16: Tensor, stride32: Tensor, voters: Sequence[Tensor] = ()
    ) -> DenseMaps:
        levels = stride8, stride16, stride32
        features, sides = self.box_branch(*levels)
        return self.assemble(self.parts(*levels), features, sides, voters)

    def assemble(
        self, hidden: list[Tensor], features: list[Tensor], sides: Tensor, voters: Sequence[Tensor]
    ) -> DenseMaps:
        """From the outputs of `parts` and `box_branch`."""
        points, strides = self.grid(hidden)
        reach = (sides.softmax(dim=-1) * torch.arange(BINS, device=sides.device)).sum(-1) * strides
        boxes = torch.cat([points - reach[..., :2], points + reach[..., 2:]], dim=-1)
        objectness = _per_cell(_each(self.objectness, features))[..., 0]
        return DenseMaps(
            hidden, gather_votes(self.voting, hidden, voters), objectness, boxes, sides
        )

    def decode(self, maps: DenseMaps, count: int) -> Detections:
        return self._suppress(maps, count)[0]

    def propose(self, maps: DenseMaps, count: int) -> Detections:
        kept, duplicates = self._suppress(maps, count)
        return kept.joined(duplicates.best(count)).best()

    def cells_near(self, maps: DenseMaps, boxes: Tensor) -> Tensor:
        """The best cells, and those at each box's centre: a tenth of them all."""
        cells, first = [padded_topk(self.best_logits(maps), CANDIDATES)[0]], 0
        for level, stride in zip(maps.hidden, self.strides, strict=True):
            cells.append(first + cell_of(centres(boxes), level, stride))
            first += level.shape[2] * level.shape[3]
        return torch.cat(cells, dim=1)

    def _suppress(self, maps: DenseMaps, count: int) -> tuple[Detections, Detections]:
        """The best `count` candidates that NMS keeps, after box voting, and those that it drops."""
        found = self._candidates(maps)
        alive = cluster_nms(class_overlaps(found) > NMS_IOU, NMS_ROUNDS) > 0
        kept = found.where(alive).best(count)
        same_class = kept.labels[:, :, None] == found.labels[:, None]
        overlaps = iou(kept.boxes[:, :, None], found.boxes[:, None]) * same_class
        boxes = box_voting(kept.boxes, overlaps, found.logits[:, None], found.boxes, VOTING_IOU)
        return kept._replace(boxes=boxes), found.where(~alive)

    def _candidates(self, maps: DenseMaps) -> Detections:
        """The best (cell, class) pairs. They lie in the best cells, which are quicker to rank."""
        classes = len(self.prior)
        cells, padding = padded_topk(self.best_logits(maps), CANDIDATES)
        votes = take(maps.votes, cells).flatten(1)
        priors = ((take(maps.objectness, cells) + padding)[..., None] + self.prior).flatten(1)
        pairs = (priors + votes).topk(CANDIDATES, dim=1).indices
        rows = pairs // classes
        cells, labels = take(cells, rows), pairs - rows * classes
        return Detections(
            take(maps.boxes, cells), labels, take(priors, pairs), take(votes, pairs), cells
        )


def _each(layers: nn.ModuleList, levels: Sequence[Tensor]) -> list[Tensor]:
    return [layer(x) for layer, x in zip(layers, levels, strict=True)]


def _per_cell(levels: Sequence[Tensor]) -> Tensor:
    """[B, cells, channels]."""
    return torch.cat([per_cell(x).float() for x in levels], dim=1)
