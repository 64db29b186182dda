"""Overlapping tiles, for objects that are too small to see in the whole photo."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import numpy as np

from houghnet.inference.forward_pass import RawDetection
from houghnet.inference.preprocess.geometry import Resize, iou
from houghnet.inference.preprocess.images import Photo, Pixels

MAX_TILES = 36
"""A photo that would need more at full resolution gets larger tiles."""
MAX_TILED_SIDE = 4096
OVERLAP = 0.2
EDGE = 0.01


def tiles(photo: Photo, size: int, padding: int | None = None) -> Iterator[tuple[Resize, Pixels]]:
    """Each tile's place in the original, and its pixels. A photo that fits in one has none."""
    height, width = photo.pixels.shape[:2]
    side = size
    while len(_starts(width, side)) * len(_starts(height, side)) > MAX_TILES:
        side = math.ceil(side * 1.05)
    if max(width, height) <= side:
        return
    scale_x, scale_y = photo.width / width, photo.height / height
    for y, x in product(_starts(height, side), _starts(width, side)):
        pixels = photo.pixels[y : y + side, x : x + side]
        resize = Resize.plan(pixels.shape[1] * scale_x, pixels.shape[0] * scale_y, size, padding)
        yield replace(resize, origin=(x * scale_x, y * scale_y)), pixels


def _starts(length: int, side: int) -> list[int]:
    spare = max(length - side, 0)
    count = math.ceil(spare / (side * (1 - OVERLAP))) + 1
    return [round(start) for start in np.linspace(0, spare, count)]


def merge(detections: list[RawDetection], photo: Photo) -> list[RawDetection]:
    """Drop what a tile's edge cut, and the worse of two looks at one object. Best first."""
    whole = [raw for raw in detections if not _is_cut(raw, photo)]
    kept: dict[int, list[RawDetection]] = {}
    for raw in sorted(whole, key=lambda raw: -raw.score):
        same_class = kept.setdefault(raw.label, [])
        rivals = [other.box for other in same_class if other.forward_pass is not raw.forward_pass]
        if not rivals or iou(raw.box[None], np.stack(rivals)).max() < 0.5:
            same_class.append(raw)
    return sorted((f for group in kept.values() for f in group), key=lambda f: -f.score)


def _is_cut(raw: RawDetection, photo: Photo) -> bool:
    resize = raw.forward_pass.resize
    tile = np.array([*resize.origin, *np.add(resize.origin, resize.original)])
    inner = np.abs(tile - [0, 0, photo.width, photo.height]) > 1
    return bool((inner & (np.abs(raw.box - tile) < EDGE * max(resize.original))).any())
