"""Whether two frames show one scene. Across a cut, an auxiliary frame would invent objects."""

import cv2
import numpy as np

from houghnet.inference.preprocess.geometry import Floats, resize
from houghnet.inference.preprocess.images import Pixels

SIDE, SLACK = 40, 3
SAME_SCENE = 0.4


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
