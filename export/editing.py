"""Small operations on an ONNX graph."""

import json
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass, TopologicalSortPass

from houghnet.models.spec.card import Card

STRETCHED = "Resize the photo to about its own aspect ratio, with the long side one of `sizes`"
PADDED = "Shrink the photo to a long side of at most one of `sizes`, and centre it on black"


def describe(model: onnx.ModelProto, card: Card) -> None:
    """Store in `detect`'s metadata what is needed to use it alone."""
    properties = {
        "name": card.name,
        "classes": json.dumps([category.name for category in card.categories]),
        "class_ids": json.dumps([category.id for category in card.categories]),
        "sizes": json.dumps(card.sizes),
        "preprocessing": f"{PADDED if card.padding else STRETCHED}. `images` is RGB uint8"
        f" [batch, height, width, 3], not normalised, with sides that are multiples of"
        f" {card.padding or 32}.",
        "outputs": "Best first: `boxes` are x1, y1, x2, y2 in pixels of `images`, `scores` run"
        " from 0 to 1, and `labels` are indices into `classes`.",
    }
    onnx.helper.set_model_props(model, properties)


def layer_name(node: ir.Node) -> str | None:
    """The module that a Conv or a MatMul came from.

    A linear layer's weight loses its name when it is transposed, but its bias does not.
    """
    if node.op_type == "Conv":
        named = node.inputs[1]
    elif node.op_type == "MatMul" and node.successors():
        named = node.successors()[0].inputs[-1]
    else:
        return None
    return str(named and named.name).removeprefix("network.").rpartition(".")[0]


def constant(graph: ir.Graph, name: str, array: Any) -> ir.Value:
    value = ir.val(name, const_value=ir.tensor(np.asarray(array, order="C"), name=name))
    graph.register_initializer(value)
    return value


def tidied(model: ir.Model) -> onnx.ModelProto:
    TopologicalSortPass()(model)
    RemoveUnusedNodesPass()(model)
    return ir.to_proto(model)
