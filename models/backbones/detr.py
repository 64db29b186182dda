"""The trunk of the shipped models: DETR-R50 (Carion et al., 2020; weights Apache-2.0).

The transformer's attribute names follow the published weight file, so that it loads strictly.
Inputs are never padded, so there is no attention mask.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models import resnet50
from torchvision.ops import MLP, box_convert

from houghnet.models.ops.layers import fold_batch_norms
from houghnet.models.weights import published_detr

WIDTH, HEADS, LAYERS, QUERIES, CATEGORIES = 256, 8, 6, 100, 91
MOMENT_LAYERS = 4


class Attention(nn.Module):
    """Multi-head attention that can also report where each head looked."""

    def __init__(self) -> None:
        super().__init__()
        self.q_proj = nn.Linear(WIDTH, WIDTH)
        self.k_proj = nn.Linear(WIDTH, WIDTH)
        self.v_proj = nn.Linear(WIDTH, WIDTH)
        self.out_proj = nn.Linear(WIDTH, WIDTH)

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, probe: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The output [B, Q, WIDTH], and each head's mean of `probe` [K, P]: [B, HEADS, Q, P]."""
        weights, v = self.weights(query, key), split_heads(self.v_proj(value))
        if probe is not None:
            v = torch.cat([v.float(), probe.expand(v.shape[0], HEADS, -1, -1)], dim=-1)
        with torch.autocast(v.device.type, enabled=False):
            mixed = weights @ v.float()
        depth = WIDTH // HEADS
        return self.out_proj(merge_heads(mixed[..., :depth])), mixed[..., depth:]

    def weights(self, query: Tensor, key: Tensor) -> Tensor:
        """[B, HEADS, Q, K], in float32."""
        q, k = split_heads(self.q_proj(query)), split_heads(self.k_proj(key))
        with torch.autocast(q.device.type, enabled=False):
            scores = (q.float() * q.shape[-1] ** -0.5) @ k.float().transpose(-1, -2)
            return scores.softmax(dim=-1)


def split_heads(x: Tensor) -> Tensor:
    """[B, N, WIDTH] to [B, HEADS, N, WIDTH / HEADS]."""
    return x.unflatten(-1, (HEADS, -1)).transpose(1, 2)


def merge_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


class _Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.self_attn = Attention()
        self.self_attn_layer_norm = nn.LayerNorm(WIDTH)
        self.fc1 = nn.Linear(WIDTH, 2048)
        self.fc2 = nn.Linear(2048, WIDTH)
        self.final_layer_norm = nn.LayerNorm(WIDTH)

    def attend(self, x: Tensor, position: Tensor, probe: Tensor | None) -> tuple[Tensor, Tensor]:
        placed = x + position
        update, probed = self.self_attn(placed, placed, x, probe)
        return self.self_attn_layer_norm(x + update), probed

    def feed_forward(self, x: Tensor) -> Tensor:
        return self.final_layer_norm(x + self.fc2(F.relu(self.fc1(x))))


class EncoderLayer(_Layer):
    def forward(self, x: Tensor, position: Tensor, probe: Tensor | None) -> tuple[Tensor, Tensor]:
        x, probed = self.attend(x, position, probe)
        return self.feed_forward(x), probed


class DecoderLayer(_Layer):
    def __init__(self) -> None:
        super().__init__()
        self.encoder_attn = Attention()
        self.encoder_attn_layer_norm = nn.LayerNorm(WIDTH)

    def forward(self, x: Tensor, position: Tensor, keys: Tensor, memory: Tensor) -> Tensor:
        x, _ = self.attend(x, position, None)
        update, _ = self.encoder_attn(x + position, keys, memory)
        return self.feed_forward(self.encoder_attn_layer_norm(x + update))


class Detr(nn.Module):
    """The borrowed weights, and nothing of ours."""

    def __init__(self) -> None:
        super().__init__()
        self.backbone = resnet50()
        del self.backbone.fc
        self.input_projection = nn.Conv2d(2048, WIDTH, 1)
        self.encoder = nn.ModuleList(EncoderLayer() for _ in range(LAYERS))
        self.decoder = nn.ModuleList(DecoderLayer() for _ in range(LAYERS))
        self.decoder_norm = nn.LayerNorm(WIDTH)
        self.query_position_embeddings = nn.Embedding(QUERIES, WIDTH)
        self.class_labels_classifier = nn.Linear(WIDTH, CATEGORIES + 1)
        self.bbox_predictor = MLP(WIDTH, [WIDTH, WIDTH, 4])

    @classmethod
    def pretrained(cls) -> Detr:
        """With the published weights, and the batch norms folded."""
        with torch.device("meta"):
            detr = cls()
        weights = {key: torch.from_numpy(value) for key, value in published_detr().items()}
        detr.load_state_dict(weights, assign=True)
        fold_batch_norms(detr.eval().backbone)
        return detr.requires_grad_(False)

    def stages(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Normalised images [B, 3, H, W] to features at strides 8, 16 and 32."""
        net = self.backbone
        stride8 = net.layer2(net.layer1(net.maxpool(net.relu(net.conv1(images)))))
        stride16 = net.layer3(stride8)
        return stride8, stride16, self.input_projection(net.layer4(stride16))

    def encode(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the encoder's memory and its attention's moments, both as maps like `features`.

        The last layers attend within one object, so the offset and the spread of each head's
        attention tell a convolutional head where that object is and how far it reaches.
        """
        height, width = features.shape[-2:]
        cells = _cells(features)
        centred = cells - cells.mean(dim=0)
        probe = torch.cat([centred, centred * centred], dim=-1)
        position = _sine_position(cells)
        x = features.flatten(2).transpose(1, 2)
        probed = []
        for index, layer in enumerate(self.encoder):
            wanted = index >= LAYERS - MOMENT_LAYERS
            x, seen = layer(x, position, probe if wanted else None)
            probed += [seen] if wanted else []
        mean, square = torch.cat(probed, dim=1).split(2, dim=-1)  # [B, layers * heads, cells, 2]
        spread = ((square - mean * mean).clamp(min=0) + 0.25).log() / 2
        moments = torch.cat([(mean - centred) / 4, spread - 1], dim=-1)
        return (
            x.transpose(1, 2).unflatten(2, (height, width)),
            moments.transpose(2, 3).flatten(1, 2).unflatten(2, (height, width)),
        )

    def decode(self, memory: Tensor) -> tuple[Tensor, Tensor]:
        """Return logits [B, 100, 92] by COCO id, "no object" last, and x1y1x2y2 boxes in 0..1."""
        tokens = memory.flatten(2).transpose(1, 2)
        keys = tokens + _sine_position(_cells(memory))
        position = self.query_position_embeddings.weight[None]
        x = torch.zeros_like(position).expand(memory.shape[0], -1, -1)
        for layer in self.decoder:
            x = layer(x, position, keys, tokens)
        x = self.decoder_norm(x)
        boxes = box_convert(self.bbox_predictor(x).sigmoid(), "cxcywh", "xyxy")
        return self.class_labels_classifier(x), boxes


def _cells(features: Tensor) -> Tensor:
    """The (y, x) of each cell of a map, counted from 1, in row order: [H * W, 2]."""
    axes = (torch.arange(n, device=features.device).float() + 1 for n in features.shape[-2:])
    return torch.stack(torch.meshgrid(*axes, indexing="ij"), dim=-1).flatten(0, 1)


def _sine_position(cells: Tensor) -> Tensor:
    periods = 10_000 ** (torch.arange(WIDTH // 4, device=cells.device) / (WIDTH // 4))
    phase = (cells / cells[-1] * (2 * math.pi))[..., None] / periods
    return torch.stack([phase.sin(), phase.cos()], dim=-1).flatten(1)
