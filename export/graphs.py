"""The graphs of a bundle. `detect` runs for every image, and each other one only when asked for.

Graphs are joined by name: an input is the output of `detect` that has the same name.
"""

from typing import ClassVar

from torch import Tensor, nn

from houghnet.models.network import HoughNet
from houghnet.models.trunk import LEVELS, QUERIES

Tensors = dict[str, Tensor]


class Graph(nn.Module):
    axes: ClassVar[dict[str, dict[int, str]]]
    """Each input, in order, and its axes of free length. h and w count cells at stride 32."""

    def __init__(self, network: HoughNet) -> None:
        super().__init__()
        self.network = network

    def presence(self, votes: Tensor) -> Tensor:
        return self.network.dense.logits(votes).amax(dim=1)


class DetectGraph(Graph):
    """RGB uint8 images [B, H, W, 3] to the best detections and what the other graphs need."""

    axes: ClassVar = {"images": {0: "batch", 1: "32*h", 2: "32*w"}}

    def forward(self, images: Tensor) -> Tensors:
        network, plan = self.network, self.network.card.architecture
        features = network.trunk(images)
        hidden, votes, boxes, _ = network.dense(*(features[level] for level in LEVELS))
        queries = {name: features[name] for name in QUERIES if plan.fusion}
        outputs: Tensors = network.detect(votes, boxes, *queries.values())._asdict()
        outputs |= {"hidden": hidden, "presence": self.presence(votes)}
        if plan.masks or plan.keypoints:
            outputs |= {level: features[level] for level in LEVELS}
        if plan.temporal:
            outputs |= {"dense_votes": votes, "dense_boxes": boxes} | queries
        return outputs


class TemporalGraph(Graph):
    """Decodes one image again, with votes from the `hidden` of one or two other frames."""

    axes: ClassVar = {
        "hidden": {2: "2*h", 3: "2*w"},
        "auxiliary": {1: "frames", 3: "2*h", 4: "2*w"},
        "dense_votes": {2: "2*h", 3: "2*w"},
        "dense_boxes": {1: "cells"},
        "query_logits": {},
        "query_boxes": {},
    }

    def forward(
        self,
        hidden: Tensor,
        auxiliary: Tensor,
        dense_votes: Tensor,
        dense_boxes: Tensor,
        query_logits: Tensor | None = None,
        query_boxes: Tensor | None = None,
    ) -> Tensors:
        assert self.network.temporal is not None
        motion, temporal_votes = self.network.temporal(hidden, auxiliary)
        votes = dense_votes + temporal_votes
        queries = [query for query in (query_logits, query_boxes) if query is not None]
        outputs: Tensors = self.network.detect(votes, dense_boxes, *queries)._asdict()
        return outputs | {"motion": motion, "presence": self.presence(votes)}


class InstanceGraph(Graph):
    axes: ClassVar = {
        "stride8": {2: "4*h", 3: "4*w"},
        "stride16": {2: "2*h", 3: "2*w"},
        "stride32": {2: "h", 3: "w"},
        "kept": {0: "count"},
    }


class MaskGraph(InstanceGraph):
    """One image's levels and the boxes that were kept [N, 4], to their masks."""

    def forward(self, stride8: Tensor, stride16: Tensor, stride32: Tensor, kept: Tensor) -> Tensors:
        assert self.network.masks is not None
        logits, frames = self.network.masks(stride8, stride16, stride32, [kept])
        return {"logits": logits, "frames": frames}


class KeypointGraph(InstanceGraph):
    """One image's levels and the boxes that were kept [N, 4], to their joints."""

    def forward(self, stride8: Tensor, stride16: Tensor, stride32: Tensor, kept: Tensor) -> Tensors:
        head = self.network.keypoints
        assert head is not None
        maps = head(stride8, stride16, stride32, [kept])
        outputs: Tensors = head.locate(maps, kept)._asdict()
        return outputs | {"hidden": maps.hidden, "frames": maps.frames}


def graphs_of(network: HoughNet) -> dict[str, Graph]:
    optional = {"temporal": TemporalGraph, "masks": MaskGraph, "keypoints": KeypointGraph}
    parts = network.card.architecture.parts
    kinds = {"detect": DetectGraph} | {
        name: kind for name, kind in optional.items() if name in parts
    }
    return {name: kind(network).eval() for name, kind in kinds.items()}
