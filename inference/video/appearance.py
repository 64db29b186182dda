"""What an object looks like, to re-identify it. It needs pixels alone, so every model has it."""

import cv2
import numpy as np

from houghnet.inference.preprocess.geometry import Floats
from houghnet.inference.preprocess.images import Photo

STRIPES = 4
CROP = (10, 40)
"""The width and height that each box is sampled at."""
BINS = (6, 5, 5)
"""Of brightness, red against green, and blue against green."""


def embed(photo: Photo, boxes: Floats) -> Floats:
    """Unit vectors [N, 600] for boxes [N, 4] in the original's pixels.

    Each is the square root of a colour histogram for each horizontal stripe of the box, so the dot
    product of two is their Bhattacharyya coefficient.
    """
    height, width = photo.pixels.shape[:2]
    scale = [width / photo.width, height / photo.height] * 2
    crops = np.empty((len(boxes), *CROP[::-1], 3), np.float32)
    for crop, (x1, y1, x2, y2) in zip(crops, boxes * scale, strict=True):
        inset = 0.2 * (x2 - x1)  # a box's sides are mostly background
        left, right = np.clip([x1 + inset, x2 - inset], 0, width - 1).astype(int)
        top, bottom = np.clip([y1, y2], 0, height - 1).astype(int)
        inside = photo.pixels[top : bottom + 1, left : right + 1]
        crop[:] = cv2.resize(inside, CROP, interpolation=cv2.INTER_AREA)
    stripes = crops.reshape(len(boxes), STRIPES, CROP[0] * CROP[1] // STRIPES, 3)
    red, green, blue = np.moveaxis(stripes, -1, 0)
    grey = stripes.mean(axis=-1)
    chroma = (0.5 + 1.5 * (channel - green) / (grey + 30) for channel in (red, blue))
    # Each pixel is shared between its two nearest bins, so a small change of light moves little.
    shares = [
        (1 - np.abs(values.clip(0, 1)[..., None] * (bins - 1) - np.arange(bins))).clip(0)
        for values, bins in zip((np.sqrt(grey / 255), *chroma), BINS, strict=True)
    ]
    counts = np.einsum("nspa,nspb,nspc->nsabc", *shares, optimize=True) / np.prod(CROP)
    return np.asarray(np.sqrt(counts).reshape(len(boxes), STRIPES * np.prod(BINS)), np.float32)
