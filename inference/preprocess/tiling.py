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
        fit = Resize.plan(pixels.shape[1] * scale_x, pixels.shape[0] * scale_y, size, padding)
        yield replace(fit, origin=(x * scale_x, y * scale_y)), pixels


def _starts(length: int, side: int) -> list[int]:
    spare = max(length - side, 0)
    count = math.ceil(spare / (side * (1 - OVERLAP))) + 1
    return [round(start) for start in np.linspace(0, spare, count)]


def merge(findings: list[RawDetection], photo: Photo) -> list[RawDetection]:
    """Drop what a tile's edge cut, and the worse of two looks at one object. Best first."""
    whole = [finding for finding in findings if not _is_cut(finding, photo)]
    kept: dict[int, list[RawDetection]] = {}
    for finding in sorted(whole, key=lambda finding: -finding.score):
        same_class = kept.setdefault(finding.label, [])
        rivals = [other.box for other in same_class if other.look is not finding.look]
        if not rivals or iou(finding.box[None], np.stack(rivals)).max() < 0.5:
            same_class.append(finding)
    return sorted((f for group in kept.values() for f in group), key=lambda f: -f.score)


def _is_cut(finding: RawDetection, photo: Photo) -> bool:
    fit = finding.look.fit
    tile = np.array([*fit.origin, *np.add(fit.origin, fit.original)])
    inner = np.abs(tile - [0, 0, photo.width, photo.height]) > 1
    return bool((inner & (np.abs(finding.box - tile) < EDGE * max(fit.original))).any())
