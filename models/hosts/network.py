"""A host: a backbone and a pyramid, the detector's guesses, and their merging."""

import torch
from torch import Tensor, nn

from houghnet.models.architectures import HostArchitecture
from houghnet.models.backbones.backbone import Backbone
from houghnet.models.base import Network, Tensors
from houghnet.models.boxes import take
from houghnet.models.card import Card
from houghnet.models.hosts.common import STRIDES, Guesses
from houghnet.models.hosts.pyramid import Pyramid
from houghnet.models.hosts.rcnn import FasterRcnn, MaskHead
from houghnet.models.hosts.yolo import Yolo
from houghnet.models.layers import conv
from houghnet.models.peaks import DETECTIONS, Detections, drop_duplicates
from houghnet.models.uoi import Merged, Merger, Proposals, ranked, weakened

PAIRS = 200
REFINER_WIDTH = 48


class HostHeads(nn.Module):
    def __init__(self, plan: HostArchitecture, channels: list[int], classes: int) -> None:
        super().__init__()
        self.pyramid = Pyramid(channels, plan.width, voting=plan.neck == "voting")
        self.detector = _detector(plan, classes)
        self.narrow = conv(plan.width, REFINER_WIDTH, 1)
        self.merger = Merger(plan.uoi, REFINER_WIDTH, STRIDES[0], 9)
        self.masks = MaskHead(plan.width) if plan.masks else None

    def merge(self, finest: Tensor, proposals: Proposals, count: int) -> Merged:
        return self.merger(self.narrow(finest), proposals, count)


class HostNet(Network):
    def __init__(self, card: Card) -> None:
        super().__init__(card)
        assert isinstance(card.architecture, HostArchitecture)
        self.plan = plan = card.architecture
        self.backbone = Backbone(plan)
        self.heads = HostHeads(plan, self.backbone.channels, len(card.categories))

    def guess(self, images: Tensor, hints: Tensor | None = None) -> tuple[Tensor, list[Guesses]]:
        """The pyramid's finest level, and the guesses of each of the detector's stages."""
        levels = self.heads.pyramid(self.backbone(images))
        return levels[0], self.heads.detector(levels, hints)

    def forward(self, images: Tensor) -> Tensors:
        finest, (*_, guesses) = self.guess(images)
        classes = guesses.logits.shape[2]
        count = DETECTIONS if self.plan.detector == "deformable-detr" else PAIRS
        logits, pairs = guesses.logits.flatten(1).topk(count, dim=1)
        rows = pairs // classes
        boxes, regressed = take(guesses.boxes, rows), take(guesses.regressed, rows)
        proposals = Proposals(boxes, regressed, logits.sigmoid(), pairs - rows * classes)
        merged = self.heads.merge(finest, proposals, DETECTIONS)
        labels, logits = take(proposals.labels, merged.leaders), take(logits, merged.leaders)
        found = Detections(merged.boxes, labels, logits, torch.zeros_like(logits), merged.leaders)
        found = weakened(merged, found)
        if self.plan.uoi.grouping != "soft":  # proposals far apart can still lead to one object
            found = drop_duplicates(found)
        outputs = ranked(self.plan.uoi, merged, found)
        return outputs | {"features": finest} if self.heads.masks else outputs


def _detector(plan: HostArchitecture, classes: int) -> nn.Module:
    if plan.detector == "deformable-detr":  # transformers takes seconds to import
        from houghnet.models.hosts.deformable_detr import DeformableDetr

        return DeformableDetr(plan.width, classes, plan.layers)
    return (FasterRcnn if plan.detector == "faster-rcnn" else Yolo)(plan.width, classes)
