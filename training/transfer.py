"""Start a network from what another one has learnt."""

from collections.abc import Sequence
from itertools import islice

import torch
from torch import Tensor, nn

from houghnet.models.backbones.trunk import LEVELS
from houghnet.models.families.detr import DetrNet
from houghnet.models.heads.extents import STRIDE
from houghnet.models.network import Network
from houghnet.models.ops.boxes import at_centres
from houghnet.training.augment.views import View
from houghnet.training.data.dataset import Instance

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


def transfer(source: DetrNet, target: DetrNet, views: Sequence[View]) -> dict[str, str]:
    """Copy every part that fits. Returns the old class that each class starts from, if any.

    That is the class of the same name, or else one that `source` sees in its objects in `views`.
    """
    old, new = source.card, target.card
    named = _rows([c.name for c in old.categories], [c.name for c in new.categories])
    classes, allowance = [], EXAMPLES
    for category, row in zip(new.categories, named, strict=True):
        if row is None and allowance > 0:
            row, allowance = _resemblance(source, category.id, views), allowance - EXAMPLES_A_CLASS
        classes.append(row)
    target.trunk.load_state_dict(source.trunk.state_dict())
    _copy(source.dense, target.dense, classes, len(old.categories))
    if source.uoi and target.uoi:
        _copy(source.uoi, target.uoi, classes, len(old.categories))
    if source.masks and target.masks and type(source.masks) is type(target.masks):
        target.masks.load_state_dict(source.masks.state_dict())
    if source.keypoints and target.keypoints and old.skeleton and new.skeleton:
        joints = _rows(old.skeleton.joints, new.skeleton.joints)
        _copy(source.keypoints, target.keypoints, joints, len(old.skeleton.joints))
    pairs = zip(new.categories, classes, strict=True)
    return {own.name: old.categories[row].name for own, row in pairs if row is not None}


def transfer_whole(source: Network, target: Network) -> None:
    """Copy every tensor that fits. A head that votes also finds its classes again by name."""
    _copy(source, target, [], 0)
    names = ([category.name for category in own.card.categories] for own in (source, target))
    classes, theirs = _rows(*names), dict(source.named_modules())
    for name, ours in target.named_modules():
        if name.endswith("presence") and name in theirs and theirs[name].mix is ours.mix is None:
            _copy(theirs[name], ours, classes, len(source.card.categories))


@torch.no_grad()
def _resemblance(source: DetrNet, category_id: int, views: Sequence[View]) -> int | None:
    """A "pedestrian" starts from all that is known of a "person"."""

    def objects(view: View) -> list[Instance]:
        return [instance for instance in view.instances if instance.category_id == category_id]

    chances = []
    for view in islice(filter(objects, views), EXAMPLES_A_CLASS):
        features = source.trunk(torch.from_numpy(view.render())[None])
        logits = source.dense.logits(source.dense(*(features[level] for level in LEVELS)).votes)
        nearby = nn.functional.max_pool2d(logits.sigmoid(), 3, stride=1, padding=1)
        chances.append(at_centres(nearby, [torch.from_numpy(view.boxes(objects(view)))], STRIDE))
    if not chances:
        return None
    probability, row = torch.cat(chances).mean(dim=0).max(dim=0)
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
