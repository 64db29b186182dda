"""The temporal head learns what another frame adds to the finished dense branch's votes."""

import random
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from houghnet.models.backbones.trunk import LEVELS
from houghnet.models.families.detr import DetrNet
from houghnet.models.heads.dense import DenseMaps
from houghnet.models.heads.extents import STRIDE
from houghnet.training.augment.views import View, jolt
from houghnet.training.engine.loop import Stage
from houghnet.training.losses.dense import Losses, dense_losses
from houghnet.training.losses.targets import Objects
from houghnet.training.tasks.base import Source, frozen_dense
from houghnet.training.tasks.boxes import objects_in

NEARBY = 4
Pair = tuple[View, View]
"""Reference, auxiliary."""


def make_pairs(views: Sequence[View], count: int, seed: int) -> list[Pair]:
    """Pair a video's frame with one nearby, and a still with itself after the camera has moved.

    The second frame is often blurred or partly hidden. Each pair is used both ways round.
    """
    rng, pairs = random.Random(seed), []
    for index in rng.sample(range(len(views)), min(count, len(views))):
        view = views[index]
        if view.sample.clip is None:
            speed = rng.random()
            other = jolt(view, rng, zoom=0.04 * speed, shift=0.025 * speed)
        else:
            around = views[max(index - NEARBY, 0) : index + NEARBY + 1]
            frames = [v.sample for v in around if v.sample.clip == view.sample.clip]
            other = replace(view, sample=rng.choice(frames))
        if rng.random() < 0.7:
            other = replace(other, damage=rng.getrandbits(32))
        pairs += [(view, other), (other, view)]
    return pairs


class Targets(NamedTuple):
    logits: Tensor
    boxes: Tensor
    objects: list[Objects]


class TemporalStage(Stage[Pair]):
    def __init__(self, whole: DetrNet, pairs: Sequence[Pair], source: Source) -> None:
        assert whole.temporal is not None
        self.network, self.whole, self.pairs, self.source = whole.temporal, whole, pairs, source

    def items(self, epoch: int) -> Sequence[Pair]:
        return self.pairs

    def count(self, item: Pair) -> int:
        return len(item[0].instances)

    def shape(self, item: Pair) -> Hashable:
        return item[0].fit.canvas

    def load(self, items: Sequence[Pair], seeds: Sequence[int]) -> tuple[list[Tensor], Targets]:
        references, auxiliaries = zip(*items, strict=True)
        maps, other = self._dense(references), self._dense(auxiliaries)
        objects = [objects_in(view, self.whole.card.categories) for view in references]
        logits = self.whole.dense.logits(maps.votes).detach()
        return [maps.hidden, other.hidden[:, None]], Targets(logits, maps.boxes, objects)

    def losses(self, outputs: tuple[Tensor, Tensor], targets: Targets) -> Losses:
        logits = targets.logits + outputs[1]
        losses = dense_losses(logits, targets.boxes, targets.objects, STRIDE, "aligned")
        return {"presence": losses["presence"]}

    def _dense(self, views: Sequence[View]) -> DenseMaps:
        features = self.source(views)
        return frozen_dense(self.whole, [features[level] for level in LEVELS])
