"""YOLOv3's head (Redmon and Farhadi, 2018). Its anchors are the proposals."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import Conv2dNormActivation

from houghnet.models.families.uoi_hosts.common import (
    INITIAL_LOGIT,
    Predictions,
    anchors,
    by_anchor,
    moved,
)

SHAPES = (
    ((10, 13), (16, 30), (33, 23)),
    ((30, 61), (62, 45), (59, 119)),
    ((116, 90), (156, 198), (373, 326)),
)


class Yolo(nn.Module):
    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.values = 4 + 1 + classes
        self.levels = nn.ModuleList()
        for shapes in SHAPES:
            last = nn.Conv2d(2 * width, len(shapes) * self.values, 1)
            nn.init.constant_(last.get_parameter("bias")[4 :: self.values], INITIAL_LOGIT)
            widths = (width, 2 * width, 3), (2 * width, width, 1), (width, 2 * width, 3)
            blocks = (Conv2dNormActivation(*own, activation_layer=nn.LeakyReLU) for own in widths)
            self.levels.append(nn.Sequential(*blocks, last))

    def forward(self, levels: Sequence[Tensor], gt_proposals: Tensor | None) -> list[Predictions]:
        maps = [head(level) for head, level in zip(self.levels, levels, strict=True)]
        deltas, objectness, classes = by_anchor(maps, self.values).split([4, 1, self.values - 5], 2)
        # The log-odds of objectness times the class's probability.
        logits = -F.softplus(-objectness) - F.softplus(-classes)
        logits = logits - torch.log(1 + 1e-6 - logits.exp())
        boxes = anchors(levels, SHAPES)
        return [Predictions(boxes, moved(boxes, deltas), logits)]
