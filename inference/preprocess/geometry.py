"""The one resize between a photo and the network's input, and the way back."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from houghnet.inference.preprocess.images import Pixels

Floats = NDArray[np.float32]

MULTIPLE = 32
ASPECTS = (1, 7 / 8, 3 / 4, 2 / 3, 9 / 16, 1 / 2, 2 / 5, 1 / 3)
MAX_STRETCH = 1.15
PADDING = (124, 116, 104)
MIN_PADDED = 128


def short_sides(size: int) -> list[int]:
    """The short sides that an input with the long side `size` can have."""
    return sorted({max(1, round(size * aspect / MULTIPLE)) * MULTIPLE for aspect in ASPECTS})


def canvases(sizes: Iterable[int]) -> list[tuple[int, int]]:
    """Every (width, height) that an input can have."""
    landscapes = {(size, short) for size in sizes for short in short_sides(size)}
    return sorted(landscapes | {(short, size) for size, short in landscapes})


@dataclass(frozen=True)
class Resize:
    """Where a photo sits in the network's input. Every size is (width, height).

    The photo is stretched a little to fill the nearest of a few shapes, so that nothing is padded
    and a batch needs no mask. Only a strip thinner than the thinnest shape is padded, at the end.
    """

    original: tuple[float, float]
    content: tuple[int, int]
    canvas: tuple[int, int]
    origin: tuple[float, float] = (0, 0)
    """For a tile: its corner in the whole photo. `original` is then the tile's size there."""
    margin: tuple[int, int] = (0, 0)
    """The padding before the content."""
    fill: tuple[int, int, int] = PADDING

    @classmethod
    def plan(cls, width: float, height: float, size: int, padding: int | None = None) -> Resize:
        """`size` and `padding` are a card's."""
        if padding:
            return cls.padded(width, height, min(size, max(width, height)), padding)
        exact = size * min(width, height) / max(width, height)
        short = min(short_sides(size), key=lambda side: abs(math.log(side / exact)))
        filled = short if short <= exact * MAX_STRETCH else max(1, round(exact))
        if width >= height:
            return cls((width, height), (size, filled), (size, short))
        return cls((width, height), (filled, size), (short, size))

    @classmethod
    def padded(cls, width: float, height: float, long_side: float, multiple: int) -> Resize:
        """The paper's way: centred on black. A side that is already a multiple still grows."""
        x, y = (max(1, round(side * long_side / max(width, height))) for side in (width, height))
        across, down = (max((side // multiple + 1) * multiple, MIN_PADDED) for side in (x, y))
        margin = (across - x) // 2, (down - y) // 2
        return cls((width, height), (x, y), (across, down), margin=margin, fill=(0, 0, 0))

    @property
    def scale(self) -> Floats:
        """Input pixels for each original pixel, along x and y."""
        return np.divide(self.content, self.original, dtype=np.float32)

    def apply(self, pixels: Pixels) -> Pixels:
        """The network's input."""
        pixels = resize(pixels, *self.content)
        if self.content == self.canvas:
            return pixels
        canvas = np.full((self.canvas[1], self.canvas[0], 3), self.fill, np.uint8)
        canvas[self.margin[1] :, self.margin[0] :][: self.content[1], : self.content[0]] = pixels
        return canvas

    def points_to_original(self, points: Floats) -> Floats:
        """Points [..., 2] from input pixels to the original's."""
        inside = points - np.array(self.margin, np.float32)
        return inside / self.scale + np.array(self.origin, np.float32)

    def frames_to_original(self, frames: Floats) -> Floats:
        """Rectangles [N, 4] from input pixels to the original's."""
        return self.points_to_original(frames.reshape(-1, 2, 2)).reshape(-1, 4)

    def clip(self, boxes: Floats) -> Floats:
        """Boxes [N, 4] in input pixels, cut to the part of the input that shows the photo."""
        start = np.array(2 * self.margin, np.float32)
        return boxes.clip(start, start + np.array(2 * self.content, np.float32))

    def boxes_to_original(self, boxes: Floats) -> Floats:
        return self.frames_to_original(self.clip(boxes))


def resize(pixels: Pixels, width: int, height: int) -> Pixels:
    """Bilinear when enlarging, and an area average when reducing, which does not alias."""
    reducing = width * height < pixels.shape[0] * pixels.shape[1]
    method = cv2.INTER_AREA if reducing else cv2.INTER_LINEAR
    return np.asarray(cv2.resize(pixels, (width, height), interpolation=method), np.uint8)


def shrink(pixels: Pixels, long_side: int) -> Pixels:
    """Reduce to `long_side`, if larger."""
    height, width = pixels.shape[:2]
    scale = long_side / max(height, width)
    if scale >= 1:
        return pixels
    return resize(pixels, max(1, round(width * scale)), max(1, round(height * scale)))


def iou(a: Floats, b: Floats) -> Floats:
    """[N, M], for boxes [N, 4] and [M, 4]."""
    corner = np.maximum(a[:, None, :2], b[:, :2])
    shared = (np.minimum(a[:, None, 2:], b[:, 2:]) - corner).clip(min=0).prod(axis=-1)
    area_a, area_b = ((boxes[:, 2:] - boxes[:, :2]).prod(axis=-1) for boxes in (a, b))
    return np.asarray(shared / (area_a[:, None] + area_b - shared + 1e-9))
