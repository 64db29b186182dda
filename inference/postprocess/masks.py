"""Masks as run lengths: from a head's logits, and to small bitmaps and polygons."""

import math

import cv2
import numpy as np
from pycocotools import mask as coco_mask

from houghnet.inference.preprocess.geometry import Floats
from houghnet.inference.replies import Rle

POLYGON_TOLERANCE = 0.9
"""Pixels. It smooths the steps of a slanted edge, so that a person can edit the outline."""


def paste(logits: Floats, frame: Floats, width: int, height: int) -> Rle:
    """Where the bilinear enlargement of logits [side, side] over `frame` is positive.

    COCO's runs go down the columns, and down a column that enlargement is piecewise linear. So
    the runs end at its zero crossings, and the cost follows the object's width, not its area.
    """
    x1, y1, x2, y2 = map(float, frame)
    rows, columns = logits.shape
    xs = np.arange(max(math.ceil(x1 - 0.5), 0), min(math.ceil(x2 - 0.5), width))
    along = ((xs + 0.5 - x1) / max(x2 - x1, 1e-6) * columns - 0.5).clip(0, columns - 1)
    left = along.astype(int).clip(max=columns - 2)
    share = (along - left)[:, None]
    profiles = logits.T[left] * (1 - share) + logits.T[left + 1] * share  # [xs, rows]

    inside = np.zeros((len(xs), rows + 2), bool)
    inside[:, 1:-1] = profiles > 0
    column, gap = np.nonzero(inside[:, 1:] != inside[:, :-1])  # gap g lies before sample g
    above, below = profiles[column, (gap - 1).clip(min=0)], profiles[column, gap.clip(max=rows - 1)]
    between = gap - 0.5 + above / np.where(above == below, 1, above - below)
    crossing = np.where((gap == 0) | (gap == rows), gap, between)
    ys = np.ceil(y1 + crossing * (y2 - y1) / rows - 0.5).clip(0, height).astype(np.int64)

    edges, repeats = np.unique(xs[column] * height + ys, return_counts=True)
    edges = edges[(repeats % 2 == 1) & (edges < width * height)]  # two edges in one place cancel
    runs = {"size": [height, width], "counts": np.diff(edges, prepend=0, append=width * height)}
    return Rle(size=(height, width), counts=coco_mask.frPyObjects(runs, height, width)["counts"])


def reduced(mask: Rle, width: int, height: int) -> np.ndarray:
    """The mask sampled at [height, width], at a cost that does not grow with the original."""
    full_height, full_width = mask.size
    xs = ((np.arange(width) + 0.5) * full_width / width).astype(np.int64)
    ys = ((np.arange(height) + 0.5) * full_height / height).astype(np.int64)
    edges = np.cumsum(_runs(mask.counts))
    passed = np.searchsorted(edges, (xs[:, None] * full_height + ys).ravel(), side="right")
    return np.asarray((passed & 1).astype(bool).reshape(width, height).T)


def bitmap(mask: Rle) -> np.ndarray:
    """[height, width] of booleans."""
    runs = _runs(mask.counts)
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(mask.size, order="F")


def polygons(mask: Rle) -> list[Floats]:
    """The outline [points, 2] of each piece, largest first. Holes are filled."""
    x, y, width, height = coco_mask.toBbox(mask.model_dump()).astype(int)
    if not width:
        return []
    inside = bitmap(mask)[y : y + height, x : x + width].astype(np.uint8)
    # Contours run through pixels' centres. Those of a doubled mask round to the pixels' corners.
    doubled = inside.repeat(2, axis=0).repeat(2, axis=1)
    contours, _ = cv2.findContours(doubled, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    outlines = []
    for contour in sorted(contours, key=cv2.contourArea, reverse=True):
        exact = (contour + 1) // 2
        simple = cv2.approxPolyDP(exact, POLYGON_TOLERANCE, closed=True)
        points = simple if len(simple) > 3 else exact
        outlines.append((points[:, 0] + [x, y]).astype(np.float32))
    return outlines


def _runs(counts: str) -> list[int]:
    """COCO's compressed form: a run is signed base 32, less the run two before."""
    runs: list[int] = []
    value = shift = 0
    for code in counts.encode():
        digit = code - 48
        value |= (digit & 31) << shift
        shift += 5
        if not digit & 32:
            value -= bool(digit & 16) << shift
            runs.append(value + (runs[-2] if len(runs) > 2 else 0))
            value = shift = 0
    return runs
