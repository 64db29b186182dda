"""Faster R-CNN (Ren et al., 2015) and Mask R-CNN (He et al., 2017), from torchvision's heads.

torchvision's own proposal filter and pooler have shapes that depend on the data. Here proposals
are thinned by Cluster-NMS, and regions are cropped from the finest level, with anti-aliasing.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torchvision.models.detection.faster_rcnn import TwoMLPHead
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.models.detection.rpn import RPNHead

from houghnet.models.families.uoi_hosts.common import (
    INITIAL_LOGIT,
    STRIDES,
    Predictions,
    anchors,
    by_anchor,
    moved,
)
from houghnet.models.heads.masks import Masks
from houghnet.models.ops.boxes import take
from houghnet.models.ops.roi_align import enlarge, roi_align, roi_align_each
from houghnet.models.spec.architectures import UoiConfig
from houghnet.models.uoi import Proposals, group

SHAPES = [
    [(side * ratio**0.5, side / ratio**0.5) for side in sides for ratio in (0.5, 1, 2)]
    for sides in ((24, 48), (80, 128), (208, 384))
]
THINNING = UoiConfig(method="classic", overlap=0.7)
BEFORE_THINNING, PROPOSALS, TRAINING_PROPOSALS = 500, 200, 48


class FasterRcnn(nn.Module):
    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.rpn = RPNHead(width, len(SHAPES[0]))
        self.head = TwoMLPHead(width * 7 * 7, 4 * width)
        self.classify, self.regress = nn.Linear(4 * width, classes), nn.Linear(4 * width, 4)
        nn.init.constant_(self.rpn.cls_logits.bias, INITIAL_LOGIT)
        nn.init.constant_(self.classify.bias, INITIAL_LOGIT / 2)

    def forward(self, levels: Sequence[Tensor], gt_proposals: Tensor | None) -> list[Predictions]:
        """In training, `gt_proposals` [B, M, 4] near the true boxes join the proposals."""
        logits, deltas = self.rpn(list(levels))
        boxes = anchors(levels, SHAPES)
        first = Predictions(boxes, moved(boxes, by_anchor(deltas, 4)), by_anchor(logits, 1))
        scores, best = first.logits[..., 0].detach().sigmoid().topk(BEFORE_THINNING, dim=1)
        boxes = take(first.regressed.detach(), best)
        count = PROPOSALS if gt_proposals is None else TRAINING_PROPOSALS
        kept = group(THINNING, Proposals(boxes, boxes, scores, 0 * best), count).members[..., 0]
        boxes = (
            take(boxes, kept)
            if gt_proposals is None
            else torch.cat([take(boxes, kept), gt_proposals], 1)
        )
        features = self.head(roi_align(levels[0], boxes, STRIDES[0], (7, 7)).flatten(0, 1))
        features = features.unflatten(0, boxes.shape[:2])
        regressed = moved(boxes, self.regress(features))
        return [first, Predictions(boxes, regressed, self.classify(features).float())]


class MaskHead(nn.Sequential):
    def __init__(self, width: int) -> None:
        super().__init__(MaskRCNNHeads(width, [width] * 4, 1), MaskRCNNPredictor(width, width, 1))

    def masks(self, finest: Tensor, boxes: Sequence[Tensor]) -> Masks:
        frames = [enlarge(own, 1.1) for own in boxes]
        logits = self(roi_align_each(finest, frames, STRIDES[0], (14, 14)))
        return Masks(logits[:, 0].float(), torch.cat(frames))
