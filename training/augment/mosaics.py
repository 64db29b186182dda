"""Mosaics (Bochkovskiy et al., 2020) with copy-paste (Ghiasi et al., 2021), made on the device.

A canvas has five sources: four tiles, and an image whose chosen objects are pasted on top. Every
shape is fixed and nothing is read back, so a GPU never waits for the host.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from houghnet.models.ops.boxes import area, intersection, sizes, take
from houghnet.models.ops.roi_align import roi_align
from houghnet.training.augment.bank import MASK_SIDE, ImageBank
from houghnet.training.losses.targets import Objects

TILES, GREY = 4, 114
PASTED = 12
MIN_VISIBLE = 0.2
TILE_SCALES = 0.35, 1.05
"""A tile's long side, as a share of the size that the model is served at."""


class Draws:
    """One step's random numbers. They are drawn for the whole batch, and each process keeps its
    share, so the number of processes does not change them."""

    def __init__(self, seed: int, batch_size: int, share: slice, device: torch.device) -> None:
        self._generator = torch.Generator(device).manual_seed(seed)
        self._batch_size, self._share, self._device = batch_size, share, device

    def uniform(self, *shape: int, low: float = 0, high: float = 1) -> Tensor:
        """[B, *shape]."""
        whole = torch.rand(self._batch_size, *shape, generator=self._generator, device=self._device)
        return whole[self._share] * (high - low) + low

    def dropout(self, share: float, *shape: int) -> Tensor:
        return (self.uniform(*shape) >= share) / (1 - share)

    def jitter(self, boxes: Tensor, amount: float) -> Tensor:
        """Each side of boxes [B, N, 4] moved as a detector's would be, by a share of the size."""
        noise = self.uniform(*boxes.shape[1:]) - self.uniform(*boxes.shape[1:])
        return boxes + noise * self.uniform(boxes.shape[1], 1) * amount * sizes(boxes).tile(2)


class Layout(NamedTuple):
    """A source's point p lands at `gain * p + offset`, if that is inside its tile."""

    side: int
    rows: Tensor
    """[B, 5] of the bank."""
    gain: Tensor
    """[B, 5, 2]. A negative x is a mirror."""
    offset: Tensor
    tiles: Tensor
    """[B, 5, 4]."""
    colours: Tensor
    """[B, 3, 4]: an affine map of RGB."""
    pasted: Tensor | None
    """[B, S]: which of the last source's objects to paste."""


class Mosaic(NamedTuple):
    """B canvases, with M rows of objects each."""

    images: Tensor
    """[B, side, side, 3], from 0 to 255."""
    objects: Objects
    masks: Tensor
    """[B, M] rows of the bank's masks."""
    extents: Tensor
    """[B, M, 4]: where each mask's first and last corners land, before any cut."""
    cover: Tensor | None
    """[B, 1, side / 4, side / 4]: what the pasted objects hide."""
    on_top: Tensor
    """[B, M]: true for those objects."""
    joints: Tensor
    """[B, M, joints, 3]."""


def draw_layout(
    bank: ImageBank,
    draws: Draws,
    size: int,
    mosaic: float,
    paste: float,
    scales: tuple[float, float],
) -> Layout:
    """`mosaic` and `paste` are the shares of the canvases that have four tiles, and pasting.
    `scales` are for an image that has a canvas to itself."""
    side, uniform = 32 * math.ceil(size / 40), draws.uniform
    rows = torch.searchsorted(bank.cumulative, uniform(5)).clamp(max=len(bank.cumulative) - 1)
    tiled = uniform(1) < mosaic
    small = tiled | (torch.arange(5, device=rows.device) == TILES)
    low, high = (torch.where(small, *ends) for ends in zip(TILE_SCALES, scales, strict=True))
    long_side = size * low * (high * torch.where(small, bank.detail[rows], 1) / low) ** uniform(5)
    stretch = uniform(5, low=-0.08, high=0.08).exp()
    scale = long_side / bank.sizes[rows].amax(dim=-1)
    scale = torch.stack([scale * stretch, scale / stretch], dim=-1)

    x, y = torch.where(tiled, (uniform(2, low=0.25, high=0.75) * side).round(), side).unbind(-1)
    o, s = torch.zeros_like(x), torch.full_like(x, side)
    corners = [o, o, x, y, x, o, s, y, o, y, x, s, x, y, s, s, o, o, s, s]
    tiles, extent = torch.stack(corners, dim=-1).unflatten(1, (5, 4)), bank.sizes[rows] * scale
    offset = tiles[..., :2] + uniform(5, 2) * (sizes(tiles) - extent)
    mirrored = F.pad(uniform(5, 1) < 0.5, (0, 1))
    gain, offset = torch.where(mirrored, -scale, scale), offset + mirrored * extent
    pasted = None
    if paste and len(bank.masks) > 1:
        pasted = (uniform(bank.boxes.shape[1]) < 0.4) & (uniform(1) < paste)
    return Layout(side, rows, gain, offset, tiles, _draw_colours(draws), pasted)


def _draw_colours(draws: Draws) -> Tensor:
    """A turn of the hue, then saturation, gain, white balance and brightness."""
    angle = draws.uniform(1, 1, low=-0.15, high=0.15)
    saturation = draws.uniform(1, 1, low=0.5, high=1.4) * (draws.uniform(1, 1) > 0.03)
    eye = torch.eye(3, device=angle.device)
    turn = (eye.roll(1, 0) - eye.roll(-1, 0)) / math.sqrt(3)
    matrix = 1 / 3 + saturation * (angle.cos() * (eye - 1 / 3) + angle.sin() * turn)
    gain = draws.uniform(1, 1, low=0.65, high=1.3) * draws.uniform(3, 1, low=0.95, high=1.05)
    return torch.cat([matrix * gain, draws.uniform(1, 1, low=-14, high=14).expand(-1, 3, 1)], 2)


def compose(bank: ImageBank, layout: Layout) -> Mosaic:
    rows, slots = layout.rows, bank.boxes.shape[1]
    gain, offset = layout.gain[:, :, None], layout.offset[:, :, None]
    extents = bank.boxes[rows] * gain.tile(2) + offset.tile(2)  # [B, 5, S, 4]
    first, last = extents.chunk(2, dim=-1)
    whole = torch.cat([first.minimum(last), first.maximum(last)], dim=-1)
    boxes, masks = intersection(whole, layout.tiles[:, :, None]), bank.mask_rows[rows]

    edge = torch.arange(layout.side, device=rows.device)
    x, y = layout.tiles[:, 0, 2:, None, None].unbind(1)
    images = _sample(bank, layout, (edge >= x) + 2 * (edge[:, None] >= y))
    visible, cover, pasted = area(boxes), None, torch.zeros_like(masks[:, 0], dtype=torch.bool)
    if layout.pasted is not None:
        fits = (area(whole) < 0.3 * layout.side**2) & (sizes(boxes).amin(dim=-1) > 10)
        pasted = layout.pasted & (fits & (masks > 0) & bank.objects[rows])[:, TILES]
        pasted &= pasted.cumsum(dim=1) <= PASTED
        chosen = pasted.float().topk(min(PASTED, slots)).indices
        alpha = _paint(
            bank.masks[take(masks[:, TILES] * pasted, chosen)],
            take(extents[:, TILES], chosen),
            edge,
        )
        on_top = _sample(bank, layout, torch.full_like(alpha, TILES, dtype=torch.long))
        images, cover = images.lerp(on_top, alpha[:, None]), F.avg_pool2d(alpha[:, None], 4)
        hidden = roi_align(cover, boxes[:, :TILES].flatten(1, 2), 4, (4, 4)).mean(dim=(2, 3, 4))
        visible = visible * F.pad(1 - 1.3 * hidden.unflatten(1, (TILES, -1)), (0, 0, 0, 1), value=1)
    images = layout.colours[..., 3:].baddbmm(layout.colours[..., :3], images.flatten(2))

    # An object that is mostly cut off or hidden is neither right nor wrong to detect.
    shown = (area(boxes) > 0) & F.pad(pasted[:, None], (0, 0, TILES, 0), value=True)
    good = shown & bank.objects[rows] & (visible > MIN_VISIBLE * area(whole))
    good &= (sizes(boxes).amin(dim=-1) > 2) & (area(boxes) > 24)
    rank = shown * (1 + area(boxes) / layout.side**2) + 2 * good
    kept = rank.flatten(1).topk(min(5 * slots, max(80, 2 * slots - 48))).indices

    def pick(values: Tensor) -> Tensor:
        flat = values.flatten(1, 2)
        return flat.take_along_dim(kept.reshape(*kept.shape, *[1] * (flat.dim() - 2)), dim=1)

    objects = Objects(pick(boxes * shown[..., None]), pick(bank.labels[rows]), ~pick(good))
    return Mosaic(
        images.clamp(0, 255).mT.unflatten(1, (layout.side, layout.side)),
        objects,
        pick(masks),
        pick(extents),
        cover,
        kept >= TILES * slots,
        pick(_place_joints(bank, layout)),
    )


def _sample(bank: ImageBank, layout: Layout, sources: Tensor) -> Tensor:
    """[B, 3, side, side]: bilinear samples of each pixel's source, given as [B, side, side]."""
    centres = torch.arange(layout.side, device=sources.device) + 0.5
    size = bank.sizes[layout.rows][..., None]
    places = (centres - layout.offset[..., None]) / layout.gain[..., None]  # [B, 5, axis, side]
    inside, places = (places > 0) & (places < size), (places - 0.5).clamp(min=0).minimum(size - 1)
    before, after = places.floor().long(), places.ceil().long()

    def along(axis: int, table: Tensor) -> Tensor:
        lines = table[:, :, axis].unsqueeze(2 + axis).expand(-1, -1, layout.side, layout.side)
        return lines.gather(1, sources[:, None])

    def planes(places: Tensor) -> Tensor:
        pixels = F.embedding(places[:, 0], bank.pixels).movedim(-1, 1)
        return pixels.to(torch.float32, memory_format=torch.contiguous_format)

    starts, widths = bank.starts[layout.rows][..., None, None], size[:, :, :1].long()
    left, right, share = along(0, before), along(0, after), along(0, places.frac())
    top, bottom = (
        planes(row + left).lerp_(planes(row + right), share)
        for row in (along(1, starts + before * widths), along(1, starts + after * widths))
    )
    pixels = top.lerp_(bottom, along(1, places.frac()))
    return pixels.masked_fill_(~(along(0, inside) & along(1, inside)), GREY)


def _mask_weights(extents: Tensor, points: Tensor, axis: int) -> Tensor:
    """[..., P, MASK_SIDE]: the bilinear weights, along one axis, of points [..., P] in masks."""
    first, last = extents[..., axis, None], extents[..., axis + 2, None]
    places = (points - first) / torch.where(first == last, 1, last - first) * MASK_SIDE
    cells = torch.arange(MASK_SIDE, device=points.device) + 0.5
    weights = (1 - (places.clamp(0.5, MASK_SIDE - 0.5)[..., None] - cells).abs()).relu()
    return weights * ((places > 0) & (places < MASK_SIDE))[..., None]


def _paint(masks: Tensor, extents: Tensor, edge: Tensor) -> Tensor:
    """[B, side, side]: the union of masks [B, K, MASK_SIDE, MASK_SIDE]."""
    across, down = (_mask_weights(extents, edge + 0.5, axis) for axis in (0, 1))
    columns = (masks / 255 @ across.mT).flatten(1, 2)
    return (down.transpose(1, 2).flatten(2) @ columns).clamp(max=1)


def mask_targets(
    bank: ImageBank, mosaic: Mosaic, rows: Tensor, frames: Tensor, side: int
) -> Tensor:
    """[B, R, side, side]: what is visible of the objects `rows` [B, R] in frames [B, R, 4]."""
    extents, boxes = take(mosaic.extents, rows), take(mosaic.objects.boxes, rows)
    steps = (torch.arange(side, device=frames.device) + 0.5) / side

    def weights(axis: int) -> Tensor:
        points = frames[..., axis, None] + steps * sizes(frames)[..., axis, None]
        inside = (points > boxes[..., axis, None]) & (points < boxes[..., axis + 2, None])
        return _mask_weights(extents, points, axis) * inside[..., None]

    truth = weights(1) @ (bank.masks[take(mosaic.masks, rows)] / 255) @ weights(0).mT
    if mosaic.cover is None:
        return truth
    hidden = roi_align(mosaic.cover, frames, 4, (side, side))[:, :, 0].clamp(max=1)
    return truth * (1 - hidden * ~take(mosaic.on_top, rows)[..., None, None])


def _place_joints(bank: ImageBank, layout: Layout) -> Tensor:
    """[B, 5, S, joints, 3]. A mirror swaps left and right, and a joint cut off is unlabelled."""
    gain, offset, tiles = (x[:, :, None, None] for x in (layout.gain, layout.offset, layout.tiles))
    joints = bank.joints[layout.rows]
    joints = torch.where(gain[..., :1] < 0, joints[..., bank.mirror, :], joints)
    points = joints[..., :2] * gain + offset
    inside = ((points >= tiles[..., :2]) & (points <= tiles[..., 2:])).all(dim=-1, keepdim=True)
    return torch.cat([points, joints[..., 2:] * inside], dim=-1)
