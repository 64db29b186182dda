"""HoughNet as in the paper: a backbone, and one small head for each output, at stride 4."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from houghnet.models.backbones.backbone import Backbone
from houghnet.models.backbones.necks import UpsamplingNeck
from houghnet.models.heads.keypoints import Joints, snap_joints
from houghnet.models.heads.masks import Masks, attend
from houghnet.models.heads.presence import PresenceHead, PresenceOutput
from houghnet.models.network import Network, Tensors, Voters
from houghnet.models.ops.boxes import around, cell_centres
from houghnet.models.ops.decoding import DETECTIONS, find_peaks
from houghnet.models.ops.layers import conv
from houghnet.models.spec.architectures import PaperArchitecture
from houghnet.models.spec.card import Card
from houghnet.models.vote_field import LIGHT, TEMPORAL

STRIDE = 4
JOINT_PEAKS = 100
UNITS = {"wh": 16, "hps": 16}
"""These heads answer in units of so many cells, which a short run can reach."""
STARTS = {"wh": 0.5, "reg": 0.5, "hp_offset": 0.5, "dep": -3.0, "dim": 2.0}


class Heads(nn.Module):
    """One stack's heads. The regressions keep the authors' names."""

    def __init__(self, card: Card, config: PaperArchitecture, channels: int, width: int) -> None:
        super().__init__()
        sizes = channels, width, len(card.categories)
        self.presence = PresenceHead(config.presence, config.field, sizes, config.shared)
        self.temporal = PresenceHead("voting", TEMPORAL, sizes) if config.temporal else None
        self.joints: PresenceHead | None = None
        outputs = {"wh": 2, "reg": 2}
        if config.masks:
            outputs |= {"saliency": 1, "shape": 14 * 14}
        if config.keypoints and card.skeleton:
            joints = len(card.skeleton.joints)
            self.joints = PresenceHead(config.keypoints, LIGHT, (channels, width, joints))
            outputs |= {"hps": 2 * joints, "hp_offset": 2}
        if config.boxes3d:
            outputs |= {"dep": 1, "rot": 8, "dim": 3}
        self.regressions = nn.ModuleDict()
        for name, count in outputs.items():
            last = conv(width, count, 1)
            nn.init.normal_(last.weight, std=1e-3)
            nn.init.constant_(last.get_parameter("bias"), STARTS.get(name, 0))
            self.regressions[name] = nn.Sequential(conv(channels, width), nn.ReLU(), last)

    def regress(self, name: str, features: Tensor) -> Tensor:
        """[B, outputs, H, W]. Lengths are in cells."""
        return self.regressions[name](features).float() * UNITS.get(name, 1)

    def at(self, name: str, features: Tensor, cells: Sequence[Tensor]) -> Tensor:
        """[N, outputs], at each image's cells."""
        maps = self.regress(name, features).flatten(2).transpose(1, 2)
        return torch.cat([maps[image][own] for image, own in enumerate(cells)])

    def boxes(self, features: Tensor) -> Tensor:
        """[B, H * W, 4], in input pixels."""
        size, offset = (self.regress(name, features).flatten(2).mT for name in ("wh", "reg"))
        return STRIDE * around(corners(features) + offset, size)

    def motion(self, features: Tensor, auxiliary: Tensor) -> PresenceOutput:
        """Temporal votes, given the features [B, A, C, H, W] of other frames."""
        assert self.temporal is not None
        hidden = F.relu(self.temporal.hidden((features[:, None] - auxiliary).flatten(0, 1)))
        return self.temporal.count(hidden.unflatten(0, (features.shape[0], -1)).mean(dim=1))

    def masks(self, features: Tensor, boxes: Sequence[Tensor], cells: Sequence[Tensor]) -> Masks:
        return attend(self.regress("saliency", features), self.at("shape", features, cells), boxes)

    def guesses(self, features: Tensor, cells: Sequence[Tensor]) -> Tensor:
        """[N, joints, 2]: the joints as regressed from each centre cell, in input pixels."""
        offsets = self.at("hps", features, cells).unflatten(1, (-1, 2))
        return STRIDE * (corners(features)[torch.cat(list(cells))][:, None] + offsets)

    def poses(
        self, features: Tensor, boxes: Tensor, cells: Tensor
    ) -> tuple[Joints, PresenceOutput]:
        """Of one image."""
        assert self.joints is not None
        presence: PresenceOutput = self.joints(features)
        points = corners(features) + self.regress("hp_offset", features)[0].flatten(1).T
        joints = snap_joints(
            presence.votes,
            self.joints.prior,
            self.guesses(features, [cells]),
            boxes,
            stride=STRIDE,
            peaks=JOINT_PEAKS,
            place=lambda peaks: STRIDE * points[peaks],
        )
        return joints, presence


def corners(maps: Tensor) -> Tensor:
    """Each cell's top left, in cells: the paper measures offsets from there."""
    return cell_centres(maps, 1) - 0.5


class HoughNet(Network):
    def __init__(self, card: Card) -> None:
        super().__init__(card)
        assert isinstance(card.architecture, PaperArchitecture)
        self.config = config = card.architecture
        self.backbone = Backbone(config)
        width = 64 if isinstance(self.backbone.neck, UpsamplingNeck) else 256
        self.heads = nn.ModuleList(Heads(card, config, c, width) for c in self.backbone.channels)

    @property
    def last(self) -> Heads:
        """Earlier stacks only help training."""
        heads = self.heads[-1]
        assert isinstance(heads, Heads)
        return heads

    def forward(self, images: Tensor) -> Tensors:
        features, heads = self.backbone(images)[-1], self.last
        presence, boxes = heads.presence(features), heads.boxes(features)
        kept = {"hidden": presence.hidden, "shared": presence.shared}
        if heads.temporal:  # a still is its own auxiliary, and the head's bias votes even then
            outputs = self.revote(features, features[:, None], presence.votes, boxes)
            kept |= {"dense_votes": presence.votes, "dense_boxes": boxes}
        else:
            outputs = self.decode(presence.votes, boxes)
        if heads.temporal or len(self.card.tasks) > 1:
            kept["features"] = features
        return outputs | {name: value for name, value in kept.items() if value is not None}

    def revote(self, features: Tensor, auxiliary: Tensor, votes: Tensor, boxes: Tensor) -> Tensors:
        motion = self.last.motion(features, auxiliary)
        assert motion.hidden is not None
        return self.decode(votes + motion.votes, boxes) | {"motion": motion.hidden}

    def decode(self, votes: Tensor, boxes: Tensor) -> Tensors:
        head = self.last.presence
        peaks: Tensors = find_peaks(votes, head.prior, boxes, DETECTIONS)._asdict()
        return peaks | {"presence": head.logits(votes).amax(dim=1)}

    def voters(self) -> dict[str, Voters]:
        last = self.last
        heads = {"spatial": last.presence, "temporal": last.temporal, "joints": last.joints}
        return {
            name: Voters(own.voting, mix=own.mix, prior=own.prior)
            for name, own in heads.items()
            if own and own.voting
        }
