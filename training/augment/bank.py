"""Decoded images and their labels, held on the training device."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from houghnet.inference.preprocess.geometry import shrink
from houghnet.inference.preprocess.images import Pixels
from houghnet.models.spec.card import Card
from houghnet.training.augment.views import read_sample
from houghnet.training.data.dataset import Instance, Sample

MASK_SIDE = 64
RARE = 0.03
"""An image is drawn more often if it has a class that fewer than this share of the images have."""

ModelMasks = Mapping[str, NDArray[np.uint8]]
"""By sample id: a mask for each of its objects, as packed bits [objects, MASK_SIDE, bytes]."""


def stored_bytes(sample: Sample, size: int) -> float:
    scale = min(1, size / max(sample.width, sample.height))
    return 3 * sample.width * sample.height * scale**2


def box_mask(sample: Sample, instance: Instance) -> NDArray[np.uint8]:
    """The object's coverage, from 0 to 255, of each cell of a square grid over its box."""
    x1, y1, x2, y2 = instance.box
    step = np.array([x2 - x1, y2 - y1]) / MASK_SIDE
    matrix = np.column_stack([np.diag(step), np.array([x1, y1]) + (step - 1) / 2])
    mask, flags = sample.mask(instance) * np.uint8(255), cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return np.asarray(cv2.warpAffine(mask, matrix, (MASK_SIDE, MASK_SIDE), flags=flags), np.uint8)


class ImageBank:
    """N images, reduced to a long side of `card.size`. Each has S slots for objects."""

    def __init__(
        self, samples: Sequence[Sample], card: Card, model_masks: ModelMasks, device: torch.device
    ) -> None:
        def load(sample: Sample) -> Pixels:
            return shrink(read_sample(sample, card.size), card.size)

        def on_device(array: NDArray[np.generic]) -> Tensor:
            return torch.from_numpy(array).to(device)

        with ThreadPoolExecutor() as pool:
            images = list(pool.map(load, samples))
        sizes = np.array([image.shape[1::-1] for image in images])
        self.pixels = on_device(np.concatenate([image.reshape(-1, 3) for image in images]))
        """[pixels, 3] bytes: one image after another, row by row."""
        self.starts = on_device(np.cumsum(sizes.prod(axis=1)) - sizes.prod(axis=1))
        self.sizes = on_device(sizes.astype(np.float32))
        """[N, 2]: width and height."""

        shape = len(samples), max(1, *(len(sample.instances) for sample in samples))
        index = {category.id: label for label, category in enumerate(card.categories)}
        boxes = np.zeros((*shape, 4), np.float32)
        joints = np.zeros((*shape, len(card.skeleton.joints) if card.skeleton else 0, 3), "f4")
        labels, mask_rows = np.zeros((2, *shape), np.int64)
        objects, present = np.zeros(shape, bool), np.zeros((len(samples), len(index)))
        masks = [np.zeros((MASK_SIDE, MASK_SIDE), np.uint8)]
        model_labelled = [False]
        for row, sample in enumerate(samples):
            scale, predicted = sizes[row] / (sample.width, sample.height), str(sample.id)
            for slot, instance in enumerate(sample.instances):
                boxes[row, slot] = np.tile(scale, 2) * instance.box
                labels[row, slot] = index[instance.category_id]
                objects[row, slot], present[row, labels[row, slot]] = not instance.crowd, 1
                if card.skeleton and instance.keypoints is not None:
                    joints[row, slot] = instance.keypoints * (*scale, 1)
                if instance.segmentation is not None and not instance.crowd:
                    masks.append(box_mask(sample, instance))
                elif predicted in model_masks:
                    masks.append(255 * np.unpackbits(model_masks[predicted][slot], axis=-1))
                else:
                    continue
                mask_rows[row, slot] = len(masks) - 1
                model_labelled.append(instance.segmentation is None or instance.crowd)
        self.boxes, self.labels = on_device(boxes), on_device(labels)
        """[N, S, 4] and [N, S]. An empty slot has a box with no area."""
        self.objects = on_device(objects)
        """[N, S]: false for a crowd, or an empty slot."""
        self.joints = on_device(joints)
        self.masks, self.mask_rows = on_device(np.stack(masks)), on_device(mask_rows)
        """`box_mask`s, and each slot's row of them. Row 0 stands for no label."""
        self.model_labelled = on_device(np.array(model_labelled))
        """For each row of the masks."""

        # Repeat-factor sampling (Gupta et al., 2019), and detailed images more often than others.
        repeats = (present * np.sqrt(RARE / (present.mean(axis=0) + 1e-9))).max(axis=1).clip(1, 3)
        self.detail = on_device((sizes.max(axis=1) / sizes.max()).clip(0.65, 1).astype("f4"))
        weights = torch.from_numpy(repeats).to(self.detail) * self.detail
        self.cumulative = weights.cumsum(0) / weights.sum()
        clips = {sample.clip: number for number, sample in enumerate(samples)}
        numbers = [clips[s.clip] if s.clip else row for row, s in enumerate(samples)]
        self.clips = on_device(np.array(numbers))
        """[N]: equal for the frames of one clip."""
        self.mirror = on_device(np.array(card.skeleton.mirror if card.skeleton else (), np.int64))
