"""Two-stage Deformable DETR (Zhu et al., 2021), from transformers' layers.

The encoder's best boxes are the queries' reference boxes, and so the proposals.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torchvision.ops import MLP
from transformers import DeformableDetrConfig
from transformers.models.deformable_detr import modeling_deformable_detr as library

from houghnet.models.families.uoi_hosts.common import (
    INITIAL_LOGIT,
    STRIDES,
    Predictions,
    anchors,
    moved,
)
from houghnet.models.ops.boxes import cell_centres, centres, sizes, take

SHAPES = [[(6 * stride, 6 * stride)] for stride in STRIDES]
QUERIES = 100


class DeformableDetr(nn.Module):
    def __init__(self, width: int, classes: int, layers: int) -> None:
        super().__init__()
        settings = {"d_model": width, "num_feature_levels": len(STRIDES), "dropout": 0.0}
        for side in ("encoder", "decoder"):
            settings |= {f"{side}_layers": layers, f"{side}_ffn_dim": 4 * width}
            settings[f"{side}_attention_heads"] = width // 32
        config = DeformableDetrConfig.from_dict(settings, attn_implementation="eager")
        self.encoder = library.DeformableDetrEncoder(config).layers
        self.decoder = library.DeformableDetrDecoder(config).layers
        self.position = MLP(4, [width, width])
        self.regress = nn.ModuleList(MLP(width, [width, 4]) for _ in range(2))
        self.objectness, self.classify = nn.Linear(width, 1), nn.Linear(width, classes)
        for layer in (self.objectness, self.classify):
            nn.init.constant_(layer.bias, INITIAL_LOGIT)

    def forward(self, levels: Sequence[Tensor], gt_proposals: Tensor | None) -> list[Predictions]:
        extent = (cell_centres(levels[0], STRIDES[0])[-1] + STRIDES[0] / 2).repeat(2)
        shapes = [tuple(level.shape[-2:]) for level in levels]

        def placed(boxes: Tensor) -> tuple[Tensor, dict[str, object]]:
            reference = torch.cat([centres(boxes), sizes(boxes)], dim=-1) / extent
            points = reference[:, :, None].expand(-1, -1, len(levels), -1)
            sampling = {"reference_points": points, "spatial_shapes_list": shapes}
            return self.position(8 * reference - 4), sampling

        memory = torch.cat([level.flatten(2) for level in levels], dim=2).mT
        boxes = anchors(levels, SHAPES)
        position, sampling = placed(boxes)
        for layer in self.encoder:
            memory = layer(memory, None, position, **sampling)
        objectness = self.objectness(memory).float()
        first = Predictions(boxes, moved(boxes, self.regress[0](memory)), objectness)

        best = objectness[..., 0].topk(QUERIES, dim=1).indices
        boxes, queries = take(first.regressed.detach(), best), take(memory, best)
        position, sampling = placed(boxes)
        for layer in self.decoder:
            queries = layer(queries, position, encoder_hidden_states=memory, **sampling)
        regressed = moved(boxes, self.regress[1](queries))
        return [first, Predictions(boxes, regressed, self.classify(queries).float())]
