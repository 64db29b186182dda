"""Boxes, masks and poses learn together, from one pass of the trunk."""

from collections.abc import Sequence

import torch
from torch import Tensor

from houghnet.models.backbones.trunk import QUERIES, DetrTrunk, Features
from houghnet.models.heads.dense import DenseHead, DenseMaps
from houghnet.models.heads.pyramid import PyramidHead
from houghnet.models.network import Tensors
from houghnet.models.ops.boxes import area, sizes, take
from houghnet.models.ops.decoding import DETECTIONS
from houghnet.training.augment.bank import ImageBank
from houghnet.training.augment.mosaics import Draws, Mosaic, mask_targets
from houghnet.training.background import Background
from houghnet.training.losses.aligned import aligned_losses, near_miss_loss, per_process
from houghnet.training.losses.dense import Losses, dense_losses
from houghnet.training.losses.distillation import distillation_loss
from houghnet.training.losses.instances import mask_errors, pose_losses
from houghnet.training.losses.targets import Objects
from houghnet.training.tasks.mosaic import MosaicTask

MASKS_A_CANVAS, POSES_A_CANVAS = 4, 4
POSE_WEIGHT, BACKGROUND_WEIGHT = 0.7, 20


class DetectionTask(MosaicTask):
    background: Background | None = None

    def unfreeze(self, *, trunk: bool) -> DetectionTask:
        """Each part that the recipe gives any epochs learns, at its own rate."""
        network, recipe = self.network, self.recipe
        parts = {"dense": recipe.boxes, "masks": recipe.masks, "keypoints": recipe.keypoints}
        self.rates = {
            f"network.{name}.": schedule.learning_rate
            for name, schedule in parts.items()
            if schedule.epochs and getattr(network, name)
        }
        for prefix in self.rates:
            self.get_submodule(prefix.removesuffix(".")).requires_grad_(True)
        if recipe.freeze_coarse and isinstance(network.dense, PyramidHead):
            network.dense.box_branch.freeze_coarse()
        if trunk:
            network.trunk.unfreeze(borrowed=network.config.tuned_trunk)
            self.rates["network.trunk."] = recipe.trunk_rate * self.schedule.learning_rate
        self.teacher = None
        if recipe.distillation and not network.config.frozen_trunk:
            self.teacher = DetrTrunk(queries=True)  # the decoder cannot read a tuned encoder
        ids = [category.id for category in network.card.categories]
        self.columns = torch.tensor(ids, device=self.device)
        return self

    def forward(self, bank: ImageBank, draws: Draws, mosaic: Mosaic) -> Losses:
        features = self.features(mosaic.images)
        if self.teacher:
            taught = self.teacher(mosaic.images)
            features |= {name: taught[name] for name in QUERIES}
        levels = self.levels(features, draws)
        losses: Losses = {}
        if "network.dense." in self.rates:
            losses |= self.box_losses(levels, features, draws, mosaic.objects)
        if "network.masks." in self.rates:
            losses |= self._mask_losses(levels, bank, draws, mosaic)
        if "network.keypoints." in self.rates:
            losses |= self._pose_losses(levels, draws, mosaic)
        return losses

    def detect(self, images: Tensor) -> Tensors:
        """The dense head's detections alone, from the trunk that it learns from."""
        head = self.network.dense
        return head.decode(head(*self.levels(self.features(images))), DETECTIONS)._asdict()

    def box_losses(
        self, levels: Sequence[Tensor], features: Features, draws: Draws, objects: Objects
    ) -> Losses:
        head, side = self.network.dense, 8 * levels[0].shape[-1]
        # Squares of 2x2 voters are silenced, so that no score rests on the few cells at a centre.
        voters = [
            draws.dropout(self.recipe.voter_dropout, 1, *[-(-side // (2 * stride))] * 2)
            .repeat_interleave(2, dim=2)
            .repeat_interleave(2, dim=3)[..., : side // stride, : side // stride]
            for stride in (head.strides if self.recipe.voter_dropout else ())
        ]
        maps: DenseMaps = head(*levels, voters)
        losses = {}
        if self.background and self.recipe.freeze_norms and isinstance(head, PyramidHead):
            losses["background"] = BACKGROUND_WEIGHT * self.background.loss(head, maps, draws)
        return losses | self.head_losses(head, maps, features, objects)

    def head_losses(
        self, head: DenseHead, maps: DenseMaps, features: Features, objects: Objects
    ) -> Losses:
        with self.float32():
            if self.recipe.objective == "aligned":
                losses = aligned_losses(head, maps, objects)
            else:
                logits = head.logits(maps).mT.unflatten(2, maps.hidden[0].shape[2:])
                images = [Objects(*fields) for fields in zip(*objects, strict=True)]
                losses = dense_losses(logits, maps.boxes, images, head.strides[0], "paper")
                losses = {name: loss / per_process(~objects.crowd) for name, loss in losses.items()}
            if (weight := self.recipe.near_misses) and maps.sides is not None:
                losses["near misses"] = weight * near_miss_loss(head, maps, objects)
            if weight := self.recipe.distillation:
                losses["distillation"] = weight * distillation_loss(
                    maps.votes + head.prior + maps.objectness.detach()[..., None],
                    maps.boxes,
                    features["query_logits"],
                    features["query_boxes"],
                    self.columns,
                )
            return losses

    def _mask_losses(
        self, levels: Sequence[Tensor], bank: ImageBank, draws: Draws, mosaic: Mosaic
    ) -> Losses:
        assert self.network.masks is not None
        labelled = (mosaic.masks > 0) & (sizes(mosaic.objects.boxes).amin(dim=-1) > 8)
        if self.calm:
            labelled &= ~bank.model_labelled[mosaic.masks]
        rows, boxes, real = _choose(mosaic.objects, labelled, MASKS_A_CANVAS, draws)
        logits, frames = self.network.masks(*levels, draws.jitter(boxes, 0.17))
        with self.float32():
            frames = frames.unflatten(0, rows.shape)
            truth = mask_targets(bank, mosaic, rows, frames, logits.shape[-1]).flatten(0, 1)
            return {"mask": (mask_errors(logits, truth) * real.flatten()).sum() / per_process(real)}

    def _pose_losses(self, levels: Sequence[Tensor], draws: Draws, mosaic: Mosaic) -> Losses:
        head = self.network.keypoints
        assert head is not None
        labelled = (mosaic.joints[..., 2] > 0).any(dim=-1) & (area(mosaic.objects.boxes) > 24**2)
        rows, boxes, real = _choose(mosaic.objects, labelled, POSES_A_CANVAS, draws)
        joints = mosaic.joints.take_along_dim(rows[..., None, None], 1) * real[..., None, None]
        maps = head(*levels, boxes := draws.jitter(boxes, 0.2))
        with self.float32():
            weight = POSE_WEIGHT / per_process(real)
            return {k: weight * v for k, v in pose_losses(maps, head.prior, boxes, joints).items()}


def _choose(objects: Objects, labelled: Tensor, count: int, draws: Draws) -> tuple[Tensor, ...]:
    """Rows [B, count] of labelled objects, their boxes, and which rows are not just filler."""
    order = (labelled & ~objects.crowd) * (1 + draws.uniform(labelled.shape[1]))
    values, rows = order.topk(count)
    return rows, take(objects.boxes, rows), values > 0
