"""Whether two frames show one scene.

An auxiliary frame must line up with its reference, or its votes would invent objects: that is
`same_scene`. Tracks need only the same place, so they also go on if `share_background`.
"""

import cv2
import numpy as np

from houghnet.inference.preprocess.geometry import Floats, resize, shrink
from houghnet.inference.preprocess.images import Pixels

SIDE, SLACK = 40, 3
SAME_SCENE = 0.4
THUMBNAIL_SIDE = 400
BLANK_RANGE = 12
"""Grey levels."""
GRID, SHARED_CELLS = 8, 10
"""Frames share a background if corners match in 10 cells of an 8x8 grid."""


def outline(pixels: Pixels) -> Floats:
    """A thumbnail's edges. Blur leaves them, and two scenes with sky above do not share them."""
    small = resize(pixels, SIDE, SIDE).astype(np.float32)
    edges = cv2.GaussianBlur(small, (0, 0), 0.8) - cv2.GaussianBlur(small, (0, 0), 2.5)
    return np.asarray(np.tanh(edges / (np.abs(edges).mean() + 1e-3)), np.float32)


def likeness(a: Floats, b: Floats) -> float:
    """The best correlation of two outlines over small shifts."""
    return float(cv2.matchTemplate(a, b[SLACK:-SLACK, SLACK:-SLACK], cv2.TM_CCORR_NORMED).max())


def same_scene(a: Floats, b: Floats) -> bool:
    return likeness(a, b) >= SAME_SCENE


def thumbnail(pixels: Pixels) -> Pixels:
    """Grey, [height, width]."""
    return np.asarray(cv2.cvtColor(shrink(pixels, THUMBNAIL_SIDE), cv2.COLOR_RGB2GRAY), np.uint8)


def is_blank(grey: Pixels) -> bool:
    """A flash, a dropout or the middle of a fade, but for a caption or a clock."""
    low, high = np.percentile(grey[::4, ::4], [3, 97])
    return bool(high - low < BLANK_RANGE)


def share_background(a: Pixels, b: Pixels) -> bool:
    """Whether one camera motion maps corners of one thumbnail to corners of the other.

    Outlines differ when something large passes or the camera turns, and this does not. The corners
    must be spread out, as a logo or a clock stays across a cut.
    """
    if min(*a.shape, *b.shape) < 2 * GRID:
        return False
    orb = cv2.ORB.create(600, nlevels=3, edgeThreshold=15, patchSize=15, fastThreshold=10)
    (corners_a, codes_a), (corners_b, codes_b) = (orb.detectAndCompute(g, None) for g in (a, b))
    if not corners_a or not corners_b:
        return False
    matches = cv2.BFMatcher(cv2.NORM_HAMMING, crossCheck=True).match(codes_a, codes_b)
    if len(matches) < SHARED_CELLS:
        return False
    before = np.array([corners_a[match.queryIdx].pt for match in matches])
    after = np.array([corners_b[match.trainIdx].pt for match in matches])
    _, inliers = cv2.estimateAffinePartial2D(before, after, ransacReprojThreshold=2)
    cells = (before[inliers.ravel() > 0] * GRID // a.shape[::-1]).astype(int)
    return len(np.unique(cells, axis=0)) >= SHARED_CELLS
