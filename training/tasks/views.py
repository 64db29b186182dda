"""What the other families' tasks share: a DataLoader makes batches of augmented images."""

import math
import random
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import chain, count, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import send_to_device
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from houghnet.models.heads.masks import Masks
from houghnet.models.network import Network
from houghnet.models.ops.boxes import sizes
from houghnet.models.ops.roi_align import roi_align
from houghnet.models.spec.card import Card, Category
from houghnet.training.augment.views import View, draw_view
from houghnet.training.data.dataset import Instance, Sample
from houghnet.training.losses.dense import Losses
from houghnet.training.losses.instances import mask_errors
from houghnet.training.losses.targets import Objects
from houghnet.training.recipe import Recipe
from houghnet.training.tasks.task import Task

TRUTH_STRIDE = 2
WORKERS = {"cpu": 0, "cuda": 8}
Batch = list[tuple[View, int]]
"""Each view with its seed."""
GT_PROPOSALS = 16


class Labels(NamedTuple):
    """In input pixels. Each task has the boxes [N, 4] of the objects that are labelled for it."""

    objects: Objects
    gt_proposals: Tensor
    """[HINTS, 4]: true boxes with their sides moved, for a second stage to learn from early on."""
    masked: Tensor
    masks: list[Tensor]
    posed: Tensor
    joints: Tensor
    """[N, joints, 3]."""
    boxes_with_3d: Tensor
    cuboids: Tensor
    """[N, 5]: height, width, length, alpha, and depth for each pixel of focal length."""


def objects_in(view: View, categories: Sequence[Category]) -> Objects:
    index = {category.id: label for label, category in enumerate(categories)}
    instances = view.instances
    return Objects(
        torch.from_numpy(view.boxes(instances)),
        torch.tensor([index[instance.category_id] for instance in instances], dtype=torch.long),
        torch.tensor([instance.crowd for instance in instances], dtype=torch.bool),
    )


def labels_of(view: View, card: Card, seed: int) -> Labels:
    def boxes(instances: list[Instance]) -> Tensor:
        return torch.from_numpy(view.boxes(instances))

    real, tasks = [instance for instance in view.instances if not instance.crowd], card.tasks
    masked = [i for i in real if "masks" in tasks and i.segmentation is not None]
    posed = [i for i in real if card.skeleton and i.keypoints is not None and i.keypoints.any()]
    boxes_with_3d = [i for i in real if "boxes3d" in tasks and i.cuboid]
    joints = view.keypoints(posed, card.skeleton) if card.skeleton and posed else np.empty(0)

    rng = np.random.default_rng(seed)
    gt_proposals = rng.choice(
        view.boxes(real) if real else np.array([[0, 0, *view.fit.canvas]]), GT_PROPOSALS
    )
    proposals = torch.from_numpy(gt_proposals).float()
    noise = torch.from_numpy(rng.normal(0, 0.12, proposals.shape).clip(-0.3, 0.3)).float()
    return Labels(
        objects_in(view, card.categories),
        proposals + noise * sizes(proposals).tile(2),
        boxes(masked),
        [torch.from_numpy(view.mask(instance, TRUTH_STRIDE)) for instance in masked],
        boxes(posed),
        torch.from_numpy(joints),
        boxes(boxes_with_3d),
        torch.tensor([_cuboid(view, instance) for instance in boxes_with_3d]).reshape(-1, 5),
    )


def _cuboid(view: View, instance: Instance) -> list[float]:
    assert instance.cuboid is not None
    assert view.sample.camera is not None
    cuboid, focal = instance.cuboid, view.sample.camera[5] * float(view.fit.scale[1]) * view.zoom
    alpha = math.pi - cuboid.alpha if view.flip else cuboid.alpha
    return [*cuboid.dimensions, alpha, cuboid.location[2] / focal]


def mask_losses(masks: Masks, coverages: Sequence[Tensor]) -> Losses:
    """`coverages` are each object's, of the whole input at TRUTH_STRIDE, from 0 to 255."""
    side = masks.logits.shape[-1]
    truth = [
        roi_align(coverage[None] / 255, frame[None], TRUTH_STRIDE, (side, side))[0].float()
        for coverage, frame in zip(coverages, masks.frames, strict=True)
    ]
    return {"mask": mask_errors(masks.logits, torch.cat(truth)).sum()}


class ViewTask(Task):
    leaves_out = True  # the head of a task that a batch has no labels for

    def __init__(
        self, network: Network, samples: Sequence[Sample], recipe: Recipe, accelerator: Accelerator
    ) -> None:
        super().__init__()
        self.network, self.samples, self.recipe = network, samples, recipe
        self.rank, self.processes = accelerator.process_index, accelerator.num_processes
        self.device = accelerator.device
        self.steps_per_epoch = len(self._epoch(0))

    def losses(self, *inputs: Any) -> Losses:
        """Sums over this process's share of a batch."""
        raise NotImplementedError

    def load(self, batch: Batch) -> tuple[Any, ...]:
        """The inputs of `losses`. Use only each view's seed for randomness."""
        images = torch.from_numpy(np.stack([view.render() for view, _ in batch]))
        return images, [labels_of(view, self.network.card, seed) for view, seed in batch]

    def shape(self, view: View) -> Hashable:
        """Only views of one shape share a batch."""
        return view.fit.canvas

    def batches(self, first_step: int) -> Iterator[tuple[Any, ...]]:
        plan = islice(chain.from_iterable(map(self._epoch, count())), first_step, None)
        workers = WORKERS[self.device.type]
        loader: DataLoader[Any] = DataLoader(
            _Identity(), None, sampler=plan, collate_fn=self._load_share, num_workers=workers
        )
        return (send_to_device(batch, self.device) for batch in loader)

    def forward(self, weight: float, *inputs: Any) -> Losses:
        return {name: weight * loss for name, loss in self.losses(*inputs).items()}

    def _load_share(self, batch: Any) -> tuple[Any, ...]:
        """Processes average their gradients. One with no share still takes part, at no weight."""
        share = batch[self.rank :: self.processes]
        objects = sum(not i.crowd for view, _ in batch for i in view.instances)
        return bool(share) * self.processes / max(objects, len(batch)), *self.load(
            share or batch[:1]
        )

    def _epoch(self, epoch: int) -> list[Batch]:
        recipe, size = self.recipe, self.recipe.whole.batch_size
        rng, shapes = random.Random(f"{recipe.seed} {epoch}"), defaultdict(list)
        index = recipe.first_view + epoch % recipe.views
        for sample in rng.sample(self.samples, len(self.samples)):
            view = draw_view(sample, index, recipe.sizes, recipe.seed)
            shapes[self.shape(view)].append((view, rng.getrandbits(63)))
        batches = [
            views[i : i + size] for views in shapes.values() for i in range(0, len(views), size)
        ]
        return rng.sample(batches, len(batches))


class _Identity(Dataset[Any]):
    """The sampler gives whole batches of views, and the collate function renders them."""

    def __getitem__(self, batch: Any) -> Any:
        return batch
