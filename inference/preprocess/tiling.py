"""Overlapping tiles, for objects that are too small to see in the whole photo."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import numpy as np
from numpy.typing import NDArray

from houghnet.inference.forward_pass import RawDetection
from houghnet.inference.postprocess.nms import Overlaps, nms
from houghnet.inference.preprocess.geometry import Resize
from houghnet.inference.preprocess.images import Photo, Pixels

MAX_TILES = 36
"""A photo that would need more at full resolution gets larger tiles."""
MAX_TILED_SIDE = 4096
OVERLAP = 3 / 16
"""The least that neighbours share, as a part of a tile's long side."""
EDGE = 0.01
SAME_OBJECT = 0.5


def tiles(photo: Photo, size: int, padding: int | None = None) -> Iterator[tuple[Resize, Pixels]]:
    """Each tile's place in the original, and its pixels. A photo that fits in one has none."""
    height, width = photo.pixels.shape[:2]
    side = size
    while _cover(width, side)[0] * _cover(height, side)[0] > MAX_TILES:
        side = math.ceil(side * 1.05)
    if max(width, height) <= side:
        return
    (columns, tile_width), (rows, tile_height) = _cover(width, side), _cover(height, side)
    # The long side stays whole, which keeps the scale. The other is no longer than it need be.
    if tile_width >= tile_height:
        tile_width = min(side, width)
    else:
        tile_height = min(side, height)
    scale_x, scale_y = photo.width / width, photo.height / height
    resize = Resize.plan(tile_width * scale_x, tile_height * scale_y, size, padding)
    xs = np.linspace(0, width - tile_width, columns).round().astype(int).tolist()
    ys = np.linspace(0, height - tile_height, rows).round().astype(int).tolist()
    for y, x in product(ys, xs):
        pixels = photo.pixels[y : y + tile_height, x : x + tile_width]
        yield replace(resize, origin=(x * scale_x, y * scale_y)), pixels


def _cover(length: int, side: int) -> tuple[int, int]:
    """The fewest tiles of at most `side` that cover `length`, and the least that each can be."""
    overlap = int(side * OVERLAP)
    count = max(1, math.ceil((length - overlap) / (side - overlap)))
    return count, math.ceil((length + (count - 1) * overlap) / count)


def is_cut(raw: RawDetection, photo: Photo) -> bool:
    """Whether it touches an edge of its tile that is not an edge of the photo."""
    resize = raw.forward_pass.resize
    tile = np.array([*resize.origin, *np.add(resize.origin, resize.original)])
    inner = np.abs(tile - [0, 0, photo.width, photo.height]) > 1
    return bool((inner & (np.abs(raw.box - tile) < EDGE * max(resize.original))).any())


def merge(detections: list[RawDetection]) -> list[RawDetection]:
    """Where several passes found one object, keep the best. Best first."""

    def distinct(overlaps: Overlaps) -> NDArray[np.bool_]:
        return overlaps.same_pass | ~overlaps.same_class | (overlaps.iou < SAME_OBJECT)

    return [raw for raw, _ in nms(detections, distinct)]
