"""The paper's network learns all its tasks at once, on each of its stacks."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from houghnet.models.families.houghnet import STRIDE, Heads, HoughNet, corners
from houghnet.models.heads.cuboids import BIN_CENTRES, BIN_REACH, bins_of, depth_of
from houghnet.models.ops.boxes import around, cell_centres, cell_of, centres, sizes
from houghnet.training.losses.dense import Losses, dense_losses, penalty_reduced_focal, summed
from houghnet.training.losses.targets import assign_centres
from houghnet.training.tasks.views import Labels, ViewTask, mask_losses


class HoughNetTask(ViewTask):
    network: HoughNet

    def losses(self, images: Tensor, labels: Sequence[Labels]) -> Losses:
        stacks = zip(self.network.heads, self.network.backbone(images), strict=True)
        losses = summed(self._stack(heads, features, labels) for heads, features in stacks)
        return {name: loss / len(self.network.heads) for name, loss in losses.items()}

    def _stack(self, heads: nn.Module, features: Tensor, labels: Sequence[Labels]) -> Losses:
        assert isinstance(heads, Heads)
        logits = heads.presence.logits(heads.presence(features).votes)
        objects = [own.objects for own in labels]
        losses = dense_losses(logits, heads.boxes(features), objects, STRIDE, self.recipe.objective)
        if masks := [mask for own in labels for mask in own.masks]:
            boxes = [own.masked for own in labels]
            losses |= mask_losses(heads.masks(features, boxes, _cells(boxes, features)), masks)
        if any(len(own.posed) for own in labels):
            losses |= _pose_losses(heads, features, labels)
        if any(len(own.boxes_with_3d) for own in labels):
            losses |= _cuboid_losses(heads, features, labels, self.network.config.focal)
        return losses


def _cells(boxes: Sequence[Tensor], features: Tensor) -> list[Tensor]:
    return [cell_of(centres(own), features, STRIDE) for own in boxes]


def _pose_losses(heads: Heads, features: Tensor, labels: Sequence[Labels]) -> Losses:
    """An image with no labelled pose teaches nothing, as its people may be unlabelled."""
    assert heads.joints is not None
    logits = heads.joints.logits(heads.joints(features).votes).flatten(2).mT
    places = STRIDE * (corners(features) + heads.regress("hp_offset", features).flatten(2).mT)
    guesses = heads.guesses(features, _cells([own.posed for own in labels], features))
    points, joints, every = cell_centres(features, STRIDE), logits.shape[2], []
    each = guesses.split([len(own.posed) for own in labels])
    for own_logits, own_places, own_guesses, own in zip(logits, places, each, labels, strict=True):
        if len(own.posed):
            person, joint = (own.joints[..., 2] > 0).nonzero().unbind(1)
            wanted = own.joints[person, joint, :2]
            spots = around(wanted, sizes(own.posed)[person])  # a joint has its person's radius
            target = assign_centres(spots, joint, points, STRIDE, joints)
            losses = {
                "joints": penalty_reduced_focal(own_logits, target.presence).sum(),
                "joint offsets": (own_places[target.cells] - wanted).abs().sum() / (2 * STRIDE),
                "guesses": (own_guesses[person, joint] - wanted).abs().sum() / (2 * STRIDE),
            }
            every.append({name: loss / joints for name, loss in losses.items()})
    return summed(every)


def _cuboid_losses(
    heads: Heads, features: Tensor, labels: Sequence[Labels], focal: float
) -> Losses:
    cells = _cells([own.boxes_with_3d for own in labels], features)
    dep, dim, rot = (heads.at(name, features, cells) for name in ("dep", "dim", "rot"))
    dimensions, alpha, depth = torch.cat([own.cuboids for own in labels]).split([3, 1, 1], dim=1)
    logits, turns = bins_of(rot)
    turn = alpha - alpha.new_tensor(BIN_CENTRES)  # [N, 2]
    inside = turn.cos() > alpha.new_tensor(BIN_REACH).cos()
    errors = F.smooth_l1_loss(turns, torch.stack([turn.sin(), turn.cos()], -1), reduction="none")
    bins = F.cross_entropy(logits.flatten(0, 1), inside.flatten().long(), reduction="sum")
    return {
        "depth": 2 * (depth_of(dep).clamp(min=1e-3) / (focal * depth[:, 0])).log().abs().sum(),
        "dimensions": (dim - dimensions).abs().mean(dim=1).sum(),
        "orientation": (bins + (errors.sum(dim=-1) * inside).sum()) / 2,
    }
