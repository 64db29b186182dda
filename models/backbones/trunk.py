"""Trunks turn images into named features. Nothing after a trunk knows which network it is."""

import torch
from torch import Tensor, nn

from houghnet.models.backbones.adapters import add_adapters
from houghnet.models.backbones.detr import HEADS, MOMENT_LAYERS, WIDTH, Detr
from houghnet.models.ops.layers import Normalise
from houghnet.models.weights import ADAPTER

Features = dict[str, Tensor]
"""Maps [B, C, H / s, W / s] under "stride8", "stride16" and "stride32". A trunk with a decoder
adds "query_logits" [B, Q, ids + 1], "query_boxes" [B, Q, 4], x1y1x2y2 in input pixels, and
"memory", the map at stride 32 that the decoder read."""

LEVELS = ("stride8", "stride16", "stride32")
QUERIES = ("query_logits", "query_boxes")


class DetrTrunk(nn.Module):
    """DETR-R50, with its wide maps reduced. It is frozen until `unfreeze`."""

    channels = (96, 256, 2 * WIDTH + 4 * HEADS * MOMENT_LAYERS)

    def __init__(self, *, queries: bool, adapter_rank: int = 0) -> None:
        super().__init__()
        self.queries = queries
        self.borrowed = Detr.pretrained()
        self.reduce8 = nn.Conv2d(512, self.channels[0], 1)
        self.reduce16 = nn.Conv2d(1024, self.channels[1], 1)
        self.normalise = Normalise((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
        for part in self._tunable() if adapter_rank else ():
            add_adapters(part, adapter_rank)
        self.requires_grad_(False)

    def unfreeze(self, *, borrowed: bool) -> None:
        """Let the reductions and any adapters learn, and with `borrowed` DETR's own weights."""
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(ADAPTER in name or name.startswith("reduce"))
        for part in self._tunable() if borrowed else ():
            part.requires_grad_(True)

    def _tunable(self) -> list[nn.Module]:
        """All that feeds the maps but the first stage, as in DETR's recipe."""
        detr, resnet = self.borrowed, self.borrowed.backbone
        return [resnet.layer2, resnet.layer3, resnet.layer4, detr.input_projection, detr.encoder]

    def forward(self, images: Tensor) -> Features:
        stride8, stride16, projected = self.borrowed.stages(self.normalise(images))
        memory, moments = self.borrowed.encode(projected)
        features = {
            "stride8": self.reduce8(stride8),
            "stride16": self.reduce16(stride16),
            "stride32": torch.cat([projected, memory, moments], dim=1),
        }
        if self.queries:
            with torch.autocast(images.device.type, enabled=False):
                logits, boxes = self.borrowed.decode(memory.float())
            height, width = images.shape[1:3]
            x1, y1, x2, y2 = boxes.unbind(-1)
            features["memory"], features["query_logits"] = memory.float(), logits
            features["query_boxes"] = torch.stack(
                [x1 * width, y1 * height, x2 * width, y2 * height], dim=-1
            )
        return features
