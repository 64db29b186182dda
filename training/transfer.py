"""Start a network from what another one has learnt."""

from collections.abc import Sequence
from itertools import islice

import torch
from torch import Tensor, nn

from houghnet.models.backbones.adapters import merge_adapters
from houghnet.models.families.detr import DetrNet
from houghnet.models.network import Network
from houghnet.models.ops.boxes import iou
from houghnet.training.augment.views import View
from houghnet.training.data.dataset import Instance, Sample
from houghnet.training.evaluation.validation import as_input

EXAMPLES_A_CLASS, EXAMPLES = 6, 48
RESEMBLANCE = 0.3
BY_CLASS = (
    "prior",
    "voting.evidence.weight",
    "quality.2.weight",
    "quality.2.bias",
    "name.weight",
    "name.bias",
)


def transfer(source: DetrNet, target: DetrNet, samples: Sequence[Sample]) -> list[int | None]:
    """Copy every part that fits. Returns the old class that each class starts from, if any.

    That is the class of the same name, or else one that `source` sees in its objects in `samples`.
    """
    old, new = source.card, target.card
    named = _rows([c.name for c in old.categories], [c.name for c in new.categories])
    classes, allowance, size = [], EXAMPLES, max(new.size, min(old.sizes))
    for category, row in zip(new.categories, named, strict=True):
        if row is None and allowance > 0:
            row = _resemblance(source, category.id, samples, size)
            allowance -= EXAMPLES_A_CLASS
        classes.append(row)
    _copy_trunk(source, target)
    _copy(source.dense, target.dense, classes, len(old.categories))
    if source.uoi and target.uoi:
        _copy(source.uoi, target.uoi, classes, len(old.categories))
    if source.masks and target.masks and type(source.masks) is type(target.masks):
        target.masks.load_state_dict(source.masks.state_dict())
    if source.keypoints and target.keypoints and old.skeleton and new.skeleton:
        joints = _rows(old.skeleton.joints, new.skeleton.joints)
        _copy(source.keypoints, target.keypoints, joints, len(old.skeleton.joints))
    return classes


def _copy_trunk(source: DetrNet, target: DetrNet) -> None:
    """Adapters that the target lacks are merged into its weights."""
    if source.config.adapter_rank != target.config.adapter_rank:
        merge_adapters(source.trunk)
    weights = target.trunk.state_dict()
    for key, value in source.trunk.state_dict().items():
        adapted = key.removesuffix("weight") + "parametrizations.weight.original"
        weights[key if key in weights else adapted] = value
    target.trunk.load_state_dict(weights)


def transfer_whole(source: Network, target: Network) -> None:
    """Copy every tensor that fits. A head that votes also finds its classes again by name."""
    _copy(source, target, [], 0)
    names = ([category.name for category in own.card.categories] for own in (source, target))
    classes, theirs = _rows(*names), dict(source.named_modules())
    for name, ours in target.named_modules():
        if name.endswith("presence") and name in theirs and theirs[name].mix is ours.mix is None:
            _copy(theirs[name], ours, classes, len(source.card.categories))


@torch.no_grad()
def _resemblance(
    source: DetrNet, category_id: int, samples: Sequence[Sample], size: int
) -> int | None:
    """A "pedestrian" starts from all that is known of a "person"."""

    def objects(view: View) -> list[Instance]:
        return [instance for instance in view.instances if instance.category_id == category_id]

    scores, views = [], (View(sample, size) for sample in samples)
    for view in islice(filter(objects, views), EXAMPLES_A_CLASS):
        _, maps = source.dense_maps(as_input(source, [view.render()]))
        boxes = torch.from_numpy(view.boxes(objects(view))).to(maps.boxes)
        found = iou(boxes[:, None], maps.boxes) > 0.5  # [objects, cells]
        scores += [
            (source.dense.logits(maps)[0].sigmoid() * cells[:, None]).amax(0) for cells in found
        ]
    if not scores:
        return None
    probability, row = torch.stack(scores).mean(dim=0).max(dim=0)
    return int(row) if probability >= RESEMBLANCE else None


def _rows(old: Sequence[str], new: Sequence[str]) -> list[int | None]:
    known = {name.casefold(): row for row, name in enumerate(old)}
    return [known.get(name.casefold()) for name in new]


def _copy(source: nn.Module, target: nn.Module, rows: list[int | None], count: int) -> None:
    """A new class or joint starts as the average of the old ones: it looks for any object."""

    def pick(values: Tensor) -> Tensor:
        own = [values.mean(dim=1) if row is None else values[:, row] for row in rows]
        return torch.stack(own, dim=1).flatten(0, 1)

    weights = target.state_dict()
    for key, value in source.state_dict().items():
        if key in BY_CLASS:
            value = pick(value.unflatten(0, (-1, count)))
        if key in weights and value.shape == weights[key].shape:
            weights[key] = value
    target.load_state_dict(weights)
