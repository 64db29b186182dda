"""Labelled images, in the one form that every reader produces."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as coco_mask

from houghnet.models.spec.card import Category, Skeleton
from houghnet.models.spec.names import Task

Segmentation = list[list[float]] | dict[str, Any]
"""COCO's: polygons as flat x, y lists, or RLE."""


class Cuboid(NamedTuple):
    """As `Box3d` has it, with KITTI's two measures of how hard an object is."""

    location: tuple[float, float, float]
    dimensions: tuple[float, float, float]
    yaw: float
    alpha: float
    truncation: float = 0
    occlusion: float = 0


@dataclass(frozen=True, slots=True)
class Instance:
    """One object, in pixels of the upright image. A label that is None is unknown, not empty."""

    category_id: int
    box: tuple[float, float, float, float]
    """x1, y1, x2, y2."""
    area: float
    crowd: bool = False
    segmentation: Segmentation | None = None
    keypoints: NDArray[np.float32] | None = None
    """[joints, 3]: x, y and COCO's visibility, where 0 is not labelled."""
    cuboid: Cuboid | None = None


@dataclass(frozen=True, slots=True)
class Sample:
    id: int
    path: Path
    width: int
    height: int
    instances: list[Instance] = field(default_factory=list)
    clip: str | None = None
    """For a frame of a video, which one. A clip's frames are listed in order."""
    camera: tuple[float, ...] | None = None
    """The 3x4 projection, row by row."""

    def rle(self, instance: Instance) -> dict[str, Any]:
        """An instance's mask as compressed RLE."""
        shape = instance.segmentation
        assert shape is not None
        if isinstance(shape, list):
            return coco_mask.merge(coco_mask.frPyObjects(shape, self.height, self.width))
        if isinstance(shape["counts"], list):
            return coco_mask.frPyObjects(shape, self.height, self.width)
        return shape

    def mask(self, instance: Instance) -> NDArray[np.uint8]:
        return coco_mask.decode(self.rle(instance))


@dataclass(frozen=True)
class Dataset:
    categories: tuple[Category, ...]
    samples: list[Sample]
    skeleton: Skeleton | None = None

    def having(self, samples: list[Sample]) -> Dataset:
        return replace(self, samples=samples)

    @property
    def tasks(self) -> list[Task]:
        """The tasks that at least one object is labelled for."""
        instances = [instance for sample in self.samples for instance in sample.instances]
        present: dict[Task, bool] = {
            "boxes": True,
            "masks": any(i.segmentation is not None and not i.crowd for i in instances),
            "keypoints": any(
                i.keypoints is not None and i.keypoints[:, 2].any() for i in instances
            ),
            "boxes3d": any(instance.cuboid for instance in instances),
        }
        return [task for task, found in present.items() if found]

    def labelled_for(self, task: Task) -> list[Sample]:
        """The samples in which no object lacks that task's label."""

        def complete(instance: Instance) -> bool:
            if task == "keypoints" and self.skeleton:
                exempt = instance.crowd or instance.category_id != self.skeleton.category_id
                return exempt or instance.keypoints is not None
            return task != "masks" or instance.segmentation is not None

        return [sample for sample in self.samples if all(map(complete, sample.instances))]
