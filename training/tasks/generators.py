"""pix2pix and CycleGAN, as least-squares GANs whose players all step at once."""

import random
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import Tensor, nn
from torch.func import functional_call

from houghnet.inference.preprocess.geometry import resize
from houghnet.inference.preprocess.images import Pixels
from houghnet.models.families.generators import Generator, GeneratorNet, halving, to_signed
from houghnet.training.augment.views import View, read_sample
from houghnet.training.data.dataset import Sample
from houghnet.training.losses.dense import Losses
from houghnet.training.recipe import Recipe
from houghnet.training.tasks.views import Batch, ViewTask

L1_WEIGHT, CYCLE_WEIGHT = 100, 10
ENLARGEMENT = 286 / 256


class Discriminator(nn.Sequential):
    """A PatchGAN: it judges each patch on its own."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__(
            nn.Conv2d(channels, width, 4, 2, 1),
            nn.LeakyReLU(0.2),
            *(halving(*pair) for pair in pairwise((width, 2 * width, 4 * width))),
            nn.Conv2d(4 * width, 1, 4, padding=1),
        )

    def losses(self, real: Tensor, fake: Tensor) -> tuple[Tensor, Tensor]:
        """The generator's loss, which leaves this network alone, and its own, the reverse."""
        frozen = {name: parameter.detach() for name, parameter in self.named_parameters()}
        fooling = _mean((functional_call(self, frozen, fake).float() - 1).square())
        judged_real, judged_fake = self(torch.cat([real, fake.detach()])).float().chunk(2)
        return fooling, _mean((judged_real - 1).square() + judged_fake.square()) / 2


def _mean(errors: Tensor) -> Tensor:
    """Within each image, and summed over the batch."""
    return errors.flatten(1).mean(dim=1).sum()


def halves(sample: Sample, size: int) -> tuple[Pixels, Pixels]:
    """The label map and the photo, each as a square of `size`."""
    photo, labels = np.split(resize(read_sample(sample, 2 * size), 2 * size, size), 2, axis=1)
    return labels, photo


class GeneratorTask(ViewTask):
    """CycleGAN never sees a label map beside its own photo, except by chance."""

    network: GeneratorNet
    leaves_out = False

    def __init__(
        self,
        network: GeneratorNet,
        samples: Sequence[Sample],
        recipe: Recipe,
        accelerator: Accelerator,
    ) -> None:
        super().__init__(network, samples, recipe, accelerator)
        config, self.paired = network.config, network.config.method == "pix2pix"
        self.photo_discriminator = Discriminator(6 if self.paired else 3, config.width)
        if not self.paired:
            self.inverse, self.label_discriminator = (
                Generator(config),
                Discriminator(3, config.width),
            )

    def shape(self, view: View) -> None:
        return None

    def load(self, batch: Batch) -> tuple[Tensor, ...]:
        pairs = np.array([self._pair(view.sample, seed) for view, seed in batch])
        return tuple(to_signed(side) for side in torch.from_numpy(pairs).unbind(1))

    def losses(self, labels: Tensor, photos: Tensor) -> Losses:
        return (self._pix2pix if self.paired else self._cyclegan)(labels, photos)

    def _pix2pix(self, labels: Tensor, photos: Tensor) -> Losses:
        fakes = self.network.generator(labels)
        pairs = (torch.cat([labels, picture], dim=1) for picture in (photos, fakes))
        fooling, judging = self.photo_discriminator.losses(*pairs)
        distance = _mean(F.l1_loss(fakes, photos, reduction="none"))
        return {"generator": fooling, "discriminator": judging, "L1": L1_WEIGHT * distance}

    def _cyclegan(self, labels: Tensor, photos: Tensor) -> Losses:
        there, back = self.network.generator, self.inverse
        fake_photos, fake_labels = there(labels), back(photos)
        sides = (
            self.photo_discriminator.losses(photos, fake_photos),
            self.label_discriminator.losses(labels, fake_labels),
        )
        fooling, judging = (a + b for a, b in zip(*sides, strict=True))
        cycle = _mean((back(fake_photos) - labels).abs() + (there(fake_labels) - photos).abs())
        return {"generator": fooling, "discriminator": judging, "cycle": CYCLE_WEIGHT * cycle}

    def _pair(self, sample: Sample, seed: int) -> list[Pixels]:
        size = self.network.card.size
        rng, large = random.Random(seed), round(size * ENLARGEMENT)
        labels, photo = halves(sample, large)
        photo = photo if self.paired else halves(rng.choice(self.samples), large)[1]
        x, y = (rng.randint(0, large - size) for _ in range(2))
        step = rng.choice((1, -1))
        return [side[y : y + size, x : x + size][:, ::step] for side in (labels, photo)]
