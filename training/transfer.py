"""Start a network from what another one has learnt."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from houghnet.models.network import HoughNet


def transfer(source: HoughNet, target: HoughNet) -> list[str]:
    """Copy every part that fits, and return the names of the classes that `source` knew."""
    old, new = source.card, target.card
    classes = _rows([c.name for c in old.categories], [c.name for c in new.categories])
    target.trunk.load_state_dict(source.trunk.state_dict())
    _copy(source.dense, target.dense, classes, len(old.categories))
    if source.masks and target.masks and type(source.masks) is type(target.masks):
        target.masks.load_state_dict(source.masks.state_dict())
    if source.keypoints and target.keypoints and old.skeleton and new.skeleton:
        joints = _rows(old.skeleton.joints, new.skeleton.joints)
        _copy(source.keypoints, target.keypoints, joints, len(old.skeleton.joints))
    return [c.name for c, row in zip(new.categories, classes, strict=True) if row is not None]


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
        if key in ("prior", "voting.evidence.weight"):
            value = pick(value.unflatten(0, (-1, count)))
        if key in weights and value.shape == weights[key].shape:
            weights[key] = value
    target.load_state_dict(weights)
