"""A view is one augmentation of a sample: it renders the input and moves the labels to match."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torchvision.transforms.v2 import functional as F

from houghnet.inference.preprocess.geometry import PADDING, Floats, Resize
from houghnet.inference.preprocess.images import Pixels, read
from houghnet.models.errors import DataError, InputError
from houghnet.models.spec.card import Skeleton
from houghnet.training.data.dataset import Instance, Sample

MAX_UPSCALE = 2
MIN_VISIBLE = 0.3


def read_sample(sample: Sample, size: int) -> Pixels:
    """At no less than `size`, if the file is larger."""
    try:
        return read(sample.path, size).pixels
    except InputError as error:
        raise DataError(f"{sample.path}: {error}") from None


@dataclass(frozen=True)
class View:
    """The served preprocessing, then a mirror, then a zoom and shift about the centre."""

    sample: Sample
    size: int
    flip: bool = False
    zoom: float = 1.0
    shift: tuple[float, float] = (0.0, 0.0)
    """As a share of the input's width and height."""
    tint: int | None = None
    """The seed of a change of brightness, contrast and colour."""

    @cached_property
    def fit(self) -> Resize:
        return Resize.plan(self.sample.width, self.sample.height, self.size)

    @property
    def moved(self) -> bool:
        return self.zoom != 1 or any(self.shift)

    @cached_property
    def instances(self) -> list[Instance]:
        """The objects that are still in sight."""
        every = self.sample.instances
        whole, seen = (
            np.prod(b[:, 2:] - b[:, :2], 1) for b in (self._boxes(every), self.boxes(every))
        )
        return [every[i] for i in np.flatnonzero(seen > MIN_VISIBLE * whole)]

    def render(self) -> Pixels:
        pixels = self.fit.apply(read_sample(self.sample, self.size))
        if self.tint is not None:
            pixels = _tinted(pixels, self.tint)
        if self.flip or self.moved:
            pixels = _warp(pixels, *self._motion, self.fit.canvas, PADDING)
        return pixels

    def points(self, points: Floats) -> Floats:
        """Points [..., 2] from the sample's pixels to the input's."""
        gain, offset = self._motion
        return points * self.fit.scale * gain + offset

    def boxes(self, instances: Sequence[Instance]) -> Floats:
        """[N, 4], clipped to the input."""
        return self._boxes(instances).clip(0, np.array(2 * self.fit.canvas, np.float32))

    def keypoints(self, instances: Sequence[Instance], skeleton: Skeleton) -> Floats:
        """[N, joints, 3]. A mirror swaps left and right, and a joint out of sight is unlabelled."""
        joints = np.array([instance.keypoints for instance in instances], np.float32)
        joints[..., :2] = self.points(joints[..., :2])
        joints[..., 2] *= ((joints[..., :2] >= 0) & (joints[..., :2] <= self.fit.canvas)).all(-1)
        return joints[:, skeleton.mirror] if self.flip else joints

    def mask(self, instance: Instance, stride: int) -> NDArray[np.uint8]:
        """The object's coverage of each cell of the input, from 0 to 255."""
        width, height = (max(1, side // stride) for side in self.fit.content)
        full = np.ascontiguousarray(self.sample.mask(instance)) * np.uint8(255)
        small = np.asarray(
            cv2.resize(full, (width, height), interpolation=cv2.INTER_AREA), np.uint8
        )
        gain, offset = self._motion
        canvas = self.fit.canvas[0] // stride, self.fit.canvas[1] // stride
        return _warp(small, gain, offset / np.float32(stride), canvas, (0,))

    @cached_property
    def _motion(self) -> tuple[Floats, Floats]:
        """The gain and offset, along x and y, from the plain input to this one."""
        canvas = np.array(self.fit.canvas, np.float32)
        gain = np.array([-self.zoom if self.flip else self.zoom, self.zoom], np.float32)
        return gain, canvas * (0.5 + np.array(self.shift, np.float32) - gain / 2)

    def _boxes(self, instances: Sequence[Instance]) -> Floats:
        corners = np.array([instance.box for instance in instances], np.float32).reshape(-1, 2, 2)
        return np.sort(self.points(corners), axis=1).reshape(-1, 4)


def _tinted(pixels: Pixels, seed: int) -> Pixels:
    rng, image = random.Random(seed), Image.fromarray(pixels)
    for adjust in (F.adjust_brightness, F.adjust_contrast, F.adjust_saturation):
        image = adjust(image, rng.uniform(0.7, 1.3))
    return np.array(image)


def _warp(
    pixels: Pixels, gain: Floats, offset: Floats, size: tuple[int, int], fill: tuple[int, ...]
) -> Pixels:
    # OpenCV puts whole numbers at pixel centres, and labels put them at pixel edges.
    matrix = np.column_stack([np.diag(gain), offset + (gain - 1) / 2])
    return np.asarray(cv2.warpAffine(pixels, matrix, size, borderValue=fill), np.uint8)


def draw_view(sample: Sample, index: int, sizes: Sequence[int], seed: int) -> View:
    """The sample's `index`th view. Views alternate between mirrored and not.

    The size is one of the two largest that do not enlarge the image beyond MAX_UPSCALE. Every view
    but the first is also zoomed, shifted and tinted.
    """
    rng = random.Random(f"{seed} {sample.path.name}")
    limit = MAX_UPSCALE * max(sample.width, sample.height)
    fitting = sorted(size for size in sizes if size <= limit)[-2:] or [min(sizes)]
    flip = (rng.randrange(2) + index) % 2 == 1
    view = View(sample, fitting[(rng.randrange(2) + index) % len(fitting)], flip)
    if index == 0:
        return view
    rng.seed(f"{seed} {sample.path.name} {index}")
    x, y, zoom = (rng.uniform(-limit, limit) for limit in (0.12, 0.12, 0.35))
    return replace(view, zoom=math.exp(zoom), shift=(x, y), tint=rng.getrandbits(32))
