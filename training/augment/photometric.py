"""Changes to pixels that leave the labels where they are. Each follows from its seed alone."""

import random

import cv2
import numpy as np
from PIL import Image
from torchvision.transforms.v2 import functional as F

from houghnet.inference.preprocess.geometry import Floats
from houghnet.inference.preprocess.images import Pixels


def tinted(pixels: Pixels, seed: int) -> Pixels:
    rng, image = random.Random(seed), Image.fromarray(pixels)
    for adjust in (F.adjust_brightness, F.adjust_contrast, F.adjust_saturation):
        image = adjust(image, rng.uniform(0.7, 1.3))
    return np.array(image)


def damaged(pixels: Pixels, boxes: Floats, seed: int) -> Pixels:
    """What spoils one frame of a video: lost focus, a shaken camera, or something in the way."""
    rng = random.Random(seed)
    kind, blur = rng.random(), rng.uniform(0.002, 0.01) * max(pixels.shape)
    if kind < 0.35:
        return np.asarray(cv2.GaussianBlur(pixels, (0, 0), blur), np.uint8)
    if kind < 0.55:
        streak = round(5 * blur) | 1
        return np.asarray(cv2.blur(pixels, rng.choice([(streak, 1), (1, streak)])), np.uint8)
    pixels = pixels.copy()
    for x1, y1, x2, y2 in boxes.tolist():
        if rng.random() < 0.6:
            width, height = (side * rng.uniform(0.4, 1) for side in (x2 - x1, y2 - y1))
            x, y = rng.uniform(x1, x2 - width), rng.uniform(y1, y2 - height)
            shade = rng.choices(range(256), k=rng.choice([1, 3]))
            pixels[round(y) : round(y + height), round(x) : round(x + width)] = shade
    return pixels
