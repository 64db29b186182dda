"""Box AP of a network that is still in torch, to choose checkpoints and the threshold."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from houghnet.inference.looks import Look
from houghnet.inference.result import describe_finding
from houghnet.models.network import HoughNet
from houghnet.models.trunk import LEVELS, QUERIES
from houghnet.training.data.dataset import Dataset
from houghnet.training.metrics import Scores, score
from houghnet.training.stages.base import Source
from houghnet.training.views import View


@torch.no_grad()
def dense_outputs(
    network: HoughNet, views: Sequence[View], source: Source
) -> Iterator[list[Tensor]]:
    """For each view, the arguments of `network.detect`."""
    for view in views:
        features = source([view])
        maps = network.dense(*(features[level].float() for level in LEVELS))
        yield [maps.votes, maps.boxes, *(features[name] for name in QUERIES if network.fusion)]


@torch.no_grad()
def validate(network: HoughNet, data: Dataset, source: Source, *, fused: bool) -> Scores:
    views = [View(sample, network.card.size) for sample in data.samples]
    found = {}
    for view, outputs in zip(views, dense_outputs(network, views, source), strict=True):
        detections = network.detect(*(outputs if fused else outputs[:2]))
        look = Look(
            view.fit, {key: value.cpu().numpy() for key, value in detections._asdict().items()}
        )
        limits = view.sample.width, view.sample.height
        found[view.sample.id] = [
            describe_finding("", f, network.card, limits) for f in look.findings(0)
        ]
    return score(data, found, "boxes")
