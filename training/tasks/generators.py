"""pix2pix and CycleGAN, as least-squares GANs whose players all step at once."""

import random
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

from houghnet.inference.preprocess.geometry import resize
from houghnet.inference.preprocess.images import Pixels, read
from houghnet.models.errors import DataError, InputError
from houghnet.models.families.generators import Generator, GeneratorNet, halving, to_signed
from houghnet.training.data.dataset import Sample
from houghnet.training.engine.loop import Stage
from houghnet.training.losses.dense import Losses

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
        """The generator's loss, which leaves the critic alone, and the critic's, the reverse."""
        frozen = {name: parameter.detach() for name, parameter in self.named_parameters()}
        fooling = _mean((functional_call(self, frozen, fake).float() - 1).square())
        judged_real, judged_fake = self(torch.cat([real, fake.detach()])).float().chunk(2)
        return fooling, _mean((judged_real - 1).square() + judged_fake.square()) / 2


def _mean(errors: Tensor) -> Tensor:
    """Within each image, and summed over the batch."""
    return errors.flatten(1).mean(dim=1).sum()


class Pix2Pix(nn.Module):
    def __init__(self, network: GeneratorNet) -> None:
        super().__init__()
        self.generator, self.discriminator = (
            network.generator,
            Discriminator(6, network.config.width),
        )

    def forward(self, labels: Tensor, photos: Tensor) -> Losses:
        fakes = self.generator(labels)
        pairs = (torch.cat([labels, own], dim=1) for own in (photos, fakes))
        fooling, judging = self.discriminator.losses(*pairs)
        distance = _mean(F.l1_loss(fakes, photos, reduction="none"))
        return {"generator": fooling, "critic": judging, "L1": L1_WEIGHT * distance}


class CycleGan(nn.Module):
    def __init__(self, network: GeneratorNet) -> None:
        super().__init__()
        self.generators = nn.ModuleList([network.generator, Generator(network.config)])
        self.to_photo, self.to_labels = (Discriminator(3, network.config.width) for _ in range(2))

    def forward(self, labels: Tensor, photos: Tensor) -> Losses:
        there, back = self.generators
        fake_photos, fake_labels = there(labels), back(photos)
        sides = (
            self.to_photo.losses(photos, fake_photos),
            self.to_labels.losses(labels, fake_labels),
        )
        fooling, judging = (a + b for a, b in zip(*sides, strict=True))
        cycle = _mean((back(fake_photos) - labels).abs() + (there(fake_labels) - photos).abs())
        return {"generator": fooling, "critic": judging, "cycle": CYCLE_WEIGHT * cycle}


def halves(sample: Sample, size: int) -> tuple[Pixels, Pixels]:
    """The label map and the photo, each as a square of `size`."""
    try:
        pixels = read(sample.path, 2 * size).pixels
    except InputError as error:
        raise DataError(f"{sample.path}: {error}") from None
    photo, labels = np.split(resize(pixels, 2 * size, size), 2, axis=1)
    return labels, photo


class PairStage(Stage[Sample]):
    """CycleGAN never sees a label map beside its own photo, except by chance."""

    def __init__(self, network: GeneratorNet, samples: Sequence[Sample]) -> None:
        self.paired, self.samples = network.config.method == "pix2pix", samples
        self.network, self.size = (Pix2Pix if self.paired else CycleGan)(network), network.card.size

    def items(self, epoch: int) -> Sequence[Sample]:
        return self.samples

    def count(self, item: Sample) -> int:
        return 1

    def load(self, items: Sequence[Sample], seeds: Sequence[int]) -> tuple[list[Tensor], None]:
        pairs = np.array([self._pair(*own) for own in zip(items, seeds, strict=True)])
        return [to_signed(side) for side in torch.from_numpy(pairs).unbind(1)], None

    def losses(self, outputs: Losses, targets: None) -> Losses:
        return outputs

    def _pair(self, sample: Sample, seed: int) -> list[Pixels]:
        rng, large = random.Random(seed), round(self.size * ENLARGEMENT)
        labels, photo = halves(sample, large)
        photo = photo if self.paired else halves(rng.choice(self.samples), large)[1]
        x, y = (rng.randint(0, large - self.size) for _ in range(2))
        step = rng.choice((1, -1))
        return [own[y : y + self.size, x : x + self.size][:, ::step] for own in (labels, photo)]
