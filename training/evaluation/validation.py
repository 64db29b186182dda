"""Box AP of a network that is still in torch, to choose checkpoints and the threshold."""

from collections.abc import Callable

import torch

from houghnet.inference.forward_pass import ForwardPass
from houghnet.inference.replies import Detection
from houghnet.inference.result import to_detection
from houghnet.models.backbones.trunk import LEVELS, Features
from houghnet.models.families.detr import DetrNet
from houghnet.models.heads.dense import DenseMaps
from houghnet.models.network import Tensors
from houghnet.models.ops.decoding import Detections
from houghnet.models.spec.card import Card
from houghnet.training.augment.views import View
from houghnet.training.data.dataset import Dataset
from houghnet.training.evaluation.metrics import Scores, score
from houghnet.training.tasks.base import Source


@torch.no_grad()
def detect_all(
    card: Card, data: Dataset, detect: Callable[[View], Tensors]
) -> dict[int, list[Detection]]:
    """By sample id. `detect` gives the main graph's outputs."""
    found = {}
    for sample in data.samples:
        outputs = detect(view := View(sample, card.size))
        look = ForwardPass(
            view.fit, {key: outputs[key].cpu().numpy() for key in Detections._fields}
        )
        limits = sample.width, sample.height
        found[sample.id] = [to_detection("", f, card, limits) for f in look.detections(0)]
    return found


def validate(card: Card, data: Dataset, detect: Callable[[View], Tensors]) -> Scores:
    return score(data, detect_all(card, data, detect), "boxes")


@torch.no_grad()
def dense_outputs(network: DetrNet, view: View, source: Source) -> tuple[Features, DenseMaps]:
    features = {name: value.float() for name, value in source([view]).items()}
    return features, network.dense(*(features[level] for level in LEVELS))


def validate_dense(network: DetrNet, data: Dataset, source: Source, *, alone: bool) -> Scores:
    """The whole model, or its dense branch `alone`."""

    def detect(view: View) -> Tensors:
        features, maps = dense_outputs(network, view, source)
        if alone:
            return network.detect(maps.votes, maps.boxes)._asdict()
        return network.postprocess(features, maps)

    return validate(network.card, data, detect)
