"""The shapes of labelling tools, as boxes, polygons and RLE. Points are [n, 2] pixels: x, y."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pycocotools import mask as coco_mask

Box = tuple[float, float, float, float]
Points = NDArray[np.float64]
ELLIPSE_POINTS = 48


def enclose(points: ArrayLike) -> Box:
    pairs = np.reshape(np.asarray(points, float), (-1, 2))
    if not len(pairs):
        raise ValueError("the shape has no points")
    (x1, y1), (x2, y2) = pairs.min(axis=0).tolist(), pairs.max(axis=0).tolist()
    return x1, y1, x2, y2


def turn(points: Points, degrees: float, centre: ArrayLike) -> Points:
    """Clockwise, as the image is seen."""
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return (np.subtract(points, centre) @ np.array([[cos, sin], [-sin, cos]]) + centre).round(6)


def turned_box(box: Sequence[float], degrees: float, centre: ArrayLike | None = None) -> Box:
    """The upright box around `box` turned about `centre`, by default its middle."""
    x1, y1, x2, y2 = box
    if not degrees or x2 < x1 or y2 < y1:
        return x1, y1, x2, y2
    corners = np.array([(x1, y1), (x2, y1), (x2, y2), (x1, y2)], float)
    return enclose(turn(corners, degrees, corners.mean(axis=0) if centre is None else centre))


def ellipse(centre: ArrayLike, radii: ArrayLike, degrees: float = 0) -> Points:
    angles = np.linspace(0, 2 * np.pi, ELLIPSE_POINTS, endpoint=False)
    return turn(np.column_stack([np.cos(angles), np.sin(angles)]) * radii + centre, degrees, centre)


def encode_patch(patch: NDArray[Any], left: int, top: int, size: Sequence[int]) -> dict[str, Any]:
    """The RLE of an image of `size` (width, height), empty but for `patch`."""
    mask = np.zeros((size[1], size[0]), np.uint8, order="F")
    patch = patch[max(-top, 0) :, max(-left, 0) :]
    window = mask[max(top, 0) :, max(left, 0) :][: patch.shape[0], : patch.shape[1]]
    window[:] = patch[: window.shape[0], : window.shape[1]] > 0
    return coco_mask.encode(mask)


def rle_box(rle: dict[str, Any]) -> Box:
    if isinstance(rle["counts"], list):
        rle = coco_mask.frPyObjects(rle, *rle["size"])
    x, y, width, height = coco_mask.toBbox(rle).tolist()
    return x, y, x + width, y + height
