"""A host: a backbone and a pyramid, the detector's guesses, and their merging."""

import torch
from torch import Tensor, nn

from houghnet.models.backbones.backbone import Backbone
from houghnet.models.families.uoi_hosts.common import STRIDES, Predictions
from houghnet.models.families.uoi_hosts.pyramid import Pyramid
from houghnet.models.families.uoi_hosts.rcnn import FasterRcnn, MaskHead
from houghnet.models.families.uoi_hosts.yolo import Yolo
from houghnet.models.network import Network, Tensors
from houghnet.models.ops.boxes import take
from houghnet.models.ops.decoding import DETECTIONS, Detections, fast_nms
from houghnet.models.ops.layers import conv
from houghnet.models.spec.architectures import HostArchitecture
from houghnet.models.spec.card import Card
from houghnet.models.uoi import Merged, Merger, Proposals, ranked, weakened

PAIRS = 200
REFINER_WIDTH = 48


class HostHeads(nn.Module):
    def __init__(self, config: HostArchitecture, channels: list[int], classes: int) -> None:
        super().__init__()
        self.pyramid = Pyramid(channels, config.width, voting=config.neck == "voting")
        self.detector = _detector(config, classes)
        self.narrow = conv(config.width, REFINER_WIDTH, 1)
        self.merger = Merger(config.uoi, REFINER_WIDTH, STRIDES[0], 9)
        self.masks = MaskHead(config.width) if config.masks else None

    def merge(self, finest: Tensor, proposals: Proposals, count: int) -> Merged:
        return self.merger(self.narrow(finest), proposals, count)


class HostNet(Network):
    def __init__(self, card: Card) -> None:
        super().__init__(card)
        assert isinstance(card.architecture, HostArchitecture)
        self.config = config = card.architecture
        self.backbone = Backbone(config)
        self.heads = HostHeads(config, self.backbone.channels, len(card.categories))

    def guess(
        self, images: Tensor, gt_proposals: Tensor | None = None
    ) -> tuple[Tensor, list[Predictions]]:
        """The pyramid's finest level, and the guesses of each of the detector's stages."""
        levels = self.heads.pyramid(self.backbone(images))
        return levels[0], self.heads.detector(levels, gt_proposals)

    def forward(self, images: Tensor) -> Tensors:
        finest, (*_, guesses) = self.guess(images)
        classes = guesses.logits.shape[2]
        count = DETECTIONS if self.config.detector == "deformable-detr" else PAIRS
        logits, pairs = guesses.logits.flatten(1).topk(count, dim=1)
        rows = pairs // classes
        boxes, regressed = take(guesses.boxes, rows), take(guesses.regressed, rows)
        proposals = Proposals(boxes, regressed, logits.sigmoid(), pairs - rows * classes)
        merged = self.heads.merge(finest, proposals, DETECTIONS)
        labels, logits = take(proposals.labels, merged.leaders), take(logits, merged.leaders)
        found = Detections(merged.boxes, labels, logits, torch.zeros_like(logits), merged.leaders)
        found = weakened(merged, found)
        if self.config.uoi.grouping != "soft":  # proposals far apart can still lead to one object
            found = fast_nms(found)
        outputs = ranked(self.config.uoi, merged, found)
        return outputs | {"features": finest} if self.heads.masks else outputs


def _detector(config: HostArchitecture, classes: int) -> nn.Module:
    if config.detector == "deformable-detr":  # transformers takes seconds to import
        from houghnet.models.families.uoi_hosts.deformable_detr import DeformableDetr

        return DeformableDetr(config.width, classes, config.layers)
    return (FasterRcnn if config.detector == "faster-rcnn" else Yolo)(config.width, classes)
