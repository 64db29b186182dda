"""A view is one augmented look at a sample: it renders the input and moves the labels to match."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import cv2
import numpy as np
from numpy.typing import NDArray

from houghnet.inference.preprocess.geometry import PADDING, Floats, Resize
from houghnet.inference.preprocess.images import Pixels, read
from houghnet.models.errors import DataError, InputError
from houghnet.models.spec.card import Skeleton
from houghnet.training.augment.photometric import damaged, tinted
from houghnet.training.data.dataset import Instance, Sample

MAX_UPSCALE = 2
MIN_VISIBLE = 0.3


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
    damage: int | None = None
    """The seed of blur, or of patches that hide parts of objects."""

    @cached_property
    def fit(self) -> Resize:
        return Resize.plan(self.sample.width, self.sample.height, self.size)

    @property
    def settings(self) -> str:
        """All that decides the pixels, besides the file."""
        moved = f" {self.zoom} {self.shift}" if self.moved else ""
        tinted = "" if self.tint is None else f" tint {self.tint}"
        damaged = (
            "" if self.damage is None else f" {self.damage} {self.boxes(self.instances).tolist()}"
        )
        return f"{self.fit.content} {self.fit.canvas} {self.flip}{moved}{tinted}{damaged}"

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
        try:
            pixels = self.fit.apply(read(self.sample.path, self.size).pixels)
        except InputError as error:
            raise DataError(f"{self.sample.path}: {error}") from None
        if self.tint is not None:
            pixels = tinted(pixels, self.tint)
        if self.flip or self.moved:
            pixels = _warp(pixels, *self._motion, self.fit.canvas, PADDING)
        if self.damage is not None:
            pixels = damaged(pixels, self.boxes(self.instances), self.damage)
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
    own = random.Random(f"{seed} {sample.path.name}")
    limit = MAX_UPSCALE * max(sample.width, sample.height)
    fitting = sorted(size for size in sizes if size <= limit)[-2:] or [min(sizes)]
    flip = (own.randrange(2) + index) % 2 == 1
    view = View(sample, fitting[(own.randrange(2) + index) % len(fitting)], flip)
    if index == 0:
        return view
    own.seed(f"{seed} {sample.path.name} {index}")
    return replace(jolt(view, own, zoom=0.35, shift=0.12), tint=own.getrandbits(32))


def jolt(view: View, rng: random.Random, *, zoom: float, shift: float) -> View:
    """Move the camera, by at most these amounts."""
    x, y = (round(start + rng.uniform(-shift, shift), 4) for start in view.shift)
    return replace(
        view, zoom=round(view.zoom * math.exp(rng.uniform(-zoom, zoom)), 4), shift=(x, y)
    )
