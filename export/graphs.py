"""The graphs of a bundle. `detect` runs for every image, and each other one only when asked for.

Graphs are joined by name: an input is the output of `detect` that has the same name. `kept` [N, 4]
and `kept_cells` [N] are the boxes and the cells of one image's detections that were kept.
"""

from typing import ClassVar

from torch import Tensor, nn

from houghnet.models.backbones.detr_trace import trace_logits
from houghnet.models.backbones.trunk import QUERIES
from houghnet.models.families.detr import DetrNet
from houghnet.models.families.houghnet import STRIDE, HoughNet
from houghnet.models.families.uoi_hosts.network import HostNet
from houghnet.models.heads.cuboids import depth_of, direction_of
from houghnet.models.network import Network, Tensors
from houghnet.models.ops.boxes import cell_centres

KEPT = {"kept": {0: "count"}, "kept_cells": {0: "count"}}


class Graph[Net: Network](nn.Module):
    axes: ClassVar[dict[str, dict[int, str]]]
    """Each input, in order, and its axes of free length. h and w count cells at stride 32."""

    def __init__(self, network: Net) -> None:
        super().__init__()
        self.network = network


class MainGraph(Graph[Network]):
    axes: ClassVar = {"images": {0: "batch", 1: "32*h", 2: "32*w"}}

    def forward(self, images: Tensor) -> Tensors:
        outputs: Tensors = self.network(images)
        if "priors" in outputs:
            outputs["scores"] = (outputs["priors"] + outputs["votes"]).sigmoid()
        return outputs


def _levels(name: str, first: int, frames: dict[int, str]) -> dict[str, dict[int, str]]:
    """The free axes of each level's map, whose height is the axis `first`."""
    cells = {"": "2*", "8": "4*", "16": "2*", "32": ""}
    return {name + k: frames | {first: f"{n}h", first + 1: f"{n}w"} for k, n in cells.items()}


class TemporalGraph(Graph[DetrNet]):
    """Decodes one image again, with votes from the hidden features of one or two other frames."""

    axes: ClassVar = {
        **_levels("hidden", 2, {}),
        **_levels("auxiliary", 3, {1: "frames"}),
        **{name: {1: "cells"} for name in ("dense_votes", "dense_boxes", "objectness")},
        **{name: {} for name in QUERIES},
    }

    def forward(self, **inputs: Tensor) -> Tensors:
        return self.network.revote(inputs)


class TraceGraph(Graph[DetrNet]):
    """Each cell's term of a weighted sum of the decoder's logits, for a vote map."""

    axes: ClassVar = {"memory": {2: "h", 3: "w"}, "logit_weights": {}}

    def forward(self, memory: Tensor, logit_weights: Tensor) -> Tensors:
        return {"terms": trace_logits(self.network.trunk.borrowed, memory, logit_weights)}


class InstanceGraph(Graph[DetrNet]):
    axes: ClassVar = {
        "stride8": {2: "4*h", 3: "4*w"},
        "stride16": {2: "2*h", 3: "2*w"},
        "stride32": {2: "h", 3: "w"},
        "kept": KEPT["kept"],
    }


class MaskGraph(InstanceGraph):
    def forward(self, stride8: Tensor, stride16: Tensor, stride32: Tensor, kept: Tensor) -> Tensors:
        assert self.network.masks is not None
        return self.network.masks(stride8, stride16, stride32, kept[None])._asdict()


class KeypointGraph(InstanceGraph):
    def forward(self, stride8: Tensor, stride16: Tensor, stride32: Tensor, kept: Tensor) -> Tensors:
        head = self.network.keypoints
        assert head is not None
        maps = head(stride8, stride16, stride32, kept[None])
        outputs: Tensors = head.locate(maps, kept)._asdict()
        return outputs | {"hidden": maps.hidden, "frames": maps.frames}


class PaperTemporalGraph(Graph[HoughNet]):
    axes: ClassVar = {
        "features": {2: "8*h", 3: "8*w"},
        "auxiliary": {1: "frames", 3: "8*h", 4: "8*w"},
        "dense_votes": {2: "8*h", 3: "8*w"},
        "dense_boxes": {1: "cells"},
    }

    def forward(
        self, features: Tensor, auxiliary: Tensor, dense_votes: Tensor, dense_boxes: Tensor
    ) -> Tensors:
        return self.network.revote(features, auxiliary, dense_votes, dense_boxes)


class PaperInstanceGraph(Graph[HoughNet]):
    axes: ClassVar = {"features": {2: "8*h", 3: "8*w"}} | KEPT


class PaperMaskGraph(PaperInstanceGraph):
    def forward(self, features: Tensor, kept: Tensor, kept_cells: Tensor) -> Tensors:
        return self.network.last.masks(features, [kept], [kept_cells])._asdict()


class PaperKeypointGraph(PaperInstanceGraph):
    def forward(self, features: Tensor, kept: Tensor, kept_cells: Tensor) -> Tensors:
        joints, presence = self.network.last.poses(features, kept, kept_cells)
        if presence.hidden is None:
            return joints._asdict()
        corners = cell_centres(features, STRIDE)
        frames = (corners[[0, -1]].flatten() + corners.new_tensor([-2, -2, 2, 2]))[None]
        return joints._asdict() | {"hidden": presence.hidden, "frames": frames}


class CuboidGraph(Graph[HoughNet]):
    """`depth` is in metres for each input pixel of the camera's focal length."""

    axes: ClassVar = {"features": {2: "8*h", 3: "8*w"}, "kept_cells": KEPT["kept_cells"]}

    def forward(self, features: Tensor, kept_cells: Tensor) -> Tensors:
        heads = self.network.last
        dep, dim, rot = (heads.at(name, features, [kept_cells]) for name in ("dep", "dim", "rot"))
        depth = depth_of(dep) / self.network.config.focal
        return {"depth": depth, "dimensions": dim, "direction": direction_of(rot)}


class HostMaskGraph(Graph[HostNet]):
    axes: ClassVar = {"features": {2: "4*h", 3: "4*w"}, "kept": KEPT["kept"]}

    def forward(self, features: Tensor, kept: Tensor) -> Tensors:
        assert self.network.heads.masks is not None
        return self.network.heads.masks.masks(features, [kept])._asdict()


AnyGraph = Graph[Network]
KINDS: dict[str, dict[str, type]] = {
    "detr": {"temporal": TemporalGraph, "masks": MaskGraph, "keypoints": KeypointGraph},
    "paper": {
        "temporal": PaperTemporalGraph,
        "masks": PaperMaskGraph,
        "keypoints": PaperKeypointGraph,
        "boxes3d": CuboidGraph,
    },
    "host": {"masks": HostMaskGraph},
    "generator": {},
}


def graphs_of(network: Network) -> dict[str, AnyGraph]:
    """The main one first."""
    config = network.card.architecture
    kinds: dict[str, type] = {"detect" if config.tasks else "generate": MainGraph}
    kinds |= {name: kind for name, kind in KINDS[config.family].items() if getattr(config, name)}
    kinds |= {"trace": TraceGraph} if "fusion" in config.parts else {}
    return {name: kind(network).eval() for name, kind in kinds.items()}
