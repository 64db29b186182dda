"""What the tasks of the detr family share: fresh mosaics at each step."""

import math
import random
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import count

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from houghnet.models.backbones.trunk import LEVELS, Features
from houghnet.models.errors import DataError
from houghnet.models.families.detr import DetrNet
from houghnet.models.spec.card import Card
from houghnet.training.augment.bank import ImageBank, ModelMasks, stored_bytes
from houghnet.training.augment.mosaics import Draws, Layout, compose, draw_layout
from houghnet.training.data.dataset import Sample
from houghnet.training.int8_trunk import Int8Trunk, has_shipped_trunk
from houghnet.training.recipe import Recipe, Schedule
from houghnet.training.tasks.task import Task

BANK_BYTES = {"cpu": 2**30, "cuda": 2**32}
CALM_FROM, CALM = 0.88, 0.4
"""The last steps have fewer mosaics and less pasting, to look more like photos. Masks then learn
from the data's own labels alone, as a model draws its outlines differently."""


class Shards:
    """The training images, in as many banks as it takes. One is in memory at a time."""

    def __init__(
        self, samples: Sequence[Sample], card: Card, masks: ModelMasks, device: torch.device
    ) -> None:
        total = sum(stored_bytes(sample, card.size) for sample in samples)
        # Runs of neighbours stay together, as a clip's frames are listed in order.
        runs = [samples[start : start + 16] for start in range(0, len(samples), 16)]
        self.count = min(math.ceil(total / BANK_BYTES[device.type]), len(runs))
        self.images = len(samples)

        @lru_cache(1)
        def bank(number: int) -> ImageBank:
            chosen = [sample for run in runs[number :: self.count] for sample in run]
            return ImageBank(chosen, card, masks, device)

        self.bank = bank


class MosaicTask(Task):
    def __init__(
        self,
        network: DetrNet,
        shards: Shards,
        recipe: Recipe,
        schedule: Schedule,
        accelerator: Accelerator,
    ) -> None:
        super().__init__()
        if schedule.batch_size < accelerator.num_processes:
            raise DataError(
                f"batch_size must be at least {accelerator.num_processes}, one a process"
            )
        self.network = network.requires_grad_(False)
        self.shards, self.recipe, self.schedule = shards, recipe, schedule
        self.steps_per_epoch = math.ceil(shards.images / schedule.batch_size)
        self.share = slice(accelerator.process_index, None, accelerator.num_processes)
        self.device = accelerator.device
        self.int8_trunk = None
        if self.device.type == "cpu" and not recipe.train_trunk and has_shipped_trunk(network):
            self.int8_trunk = Int8Trunk(queries=network.trunk.queries)

    @property
    def calm(self) -> bool:
        return self.progress > CALM_FROM

    def train(self, mode: bool = True) -> MosaicTask:
        """A batch norm keeps its statistics, unless its weights learn."""
        super().train(mode)
        for norm in self.modules():
            if isinstance(norm, nn.BatchNorm2d):
                norm.train(mode and norm.weight.requires_grad and not self.recipe.freeze_norms)
        return self

    def batches(self, first_step: int) -> Iterator[tuple[object, ...]]:
        recipe, batch_size = self.recipe, self.schedule.batch_size
        for step in count(first_step):
            turn = step * batch_size * self.shards.count // self.shards.images
            bank = self.shards.bank(turn % self.shards.count)
            rng = random.Random(f"{recipe.seed} {type(self).__name__} {step}")
            draws = Draws(rng.getrandbits(63), batch_size, self.share, self.device)
            calm = CALM if self.calm else 1
            size = rng.choice(recipe.sizes)
            mosaic = recipe.mosaic if size <= recipe.size else 0
            shares = calm * mosaic, calm * recipe.copy_paste
            layout = draw_layout(bank, draws, size, *shares, recipe.scales)
            yield bank, draws, *self.compose(bank, draws, layout)

    def compose(self, bank: ImageBank, draws: Draws, layout: Layout) -> tuple[object, ...]:
        return (compose(bank, layout),)

    def features(self, images: Tensor) -> Features:
        features: Features = (self.int8_trunk or self.network.trunk)(images)
        return features

    def levels(self, features: Features, draws: Draws | None = None) -> list[Tensor]:
        """The trunk's three levels. With `draws`, some of each image's channels are hidden."""
        maps, kind = [features[name] for name in LEVELS], self.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else torch.float32
        maps = [x.to(dtype, memory_format=torch.channels_last) for x in maps]
        if draws is None or not self.schedule.dropout:
            return maps
        return [x * draws.dropout(self.schedule.dropout, x.shape[1], 1, 1).to(dtype) for x in maps]

    def float32(self) -> torch.autocast:
        """For boxes and losses, whose matrix products must not be rounded."""
        return torch.autocast(self.device.type, enabled=False)
