"""Half precision, as explicit casts in a float32 graph.

Backbones, the pyramid's convolutions and the transformer's feed-forward layers are most of the
work. Attention, norms, voting, boxes and decoding stay float32: they hold coordinates, areas and
phases, which float16 would round or overflow.
"""

import re

import numpy as np
import onnx
import onnx_ir as ir

from houghnet.export.editing import constant, layer_name, tidied

HALF_LAYERS = re.compile(
    r"backbone\.body\.|trunk\.(reduce|borrowed\.(backbone|input_projection|.*\.fc[12]$))"
    r"|dense\.(parts|box_branch\.(neck|towers))"
)
FOLLOWERS = {"Add", "Clip", "Concat", "MaxPool", "Mul", "Relu", "Resize", "Sigmoid"}
"""These run in float16 if all that they read does."""


def to_fp16(proto: onnx.ModelProto) -> onnx.ModelProto:
    model = ir.from_proto(proto)
    graph = model.graph
    halves: dict[ir.Value, ir.Value] = {}
    computed: set[ir.Value] = set()

    def half_of(value: ir.Value) -> ir.Value:
        if value not in halves and value.const_value is not None:
            array = value.const_value.numpy().astype(np.float16)
            halves[value] = constant(graph, f"{value.name}.fp16", array)
        elif value not in halves:
            halves[value] = _cast(graph, value, ir.DataType.FLOAT16, f"{value.name}.fp16")
        return halves[value]

    for node in list(graph):
        inputs = node.inputs[: 1 if node.op_type == "Resize" else None]  # scales stay float32
        data = {value for value in inputs if value and value.const_value is None}
        follows = bool(data) and data <= computed
        if node.op_type == "Shape" and follows:
            node.replace_input_with(0, half_of(data.pop()))
        elif (follows and node.op_type in FOLLOWERS) or HALF_LAYERS.match(layer_name(node) or ""):
            for index, value in enumerate(inputs):
                node.replace_input_with(index, value and half_of(value))
            half = node.outputs[0]
            name, readers = half.name, list(half.uses())
            half.name, half.dtype = f"{name}.fp16", ir.DataType.FLOAT16
            widened = _cast(graph, half, ir.DataType.FLOAT, name)
            for reader, index in readers:
                reader.replace_input_with(index, widened)
            for index in [i for i, output in enumerate(graph.outputs) if output is half]:
                graph.outputs[index] = widened
            halves[widened] = half
            computed.add(widened)
    return tidied(model)


def _cast(graph: ir.Graph, value: ir.Value, dtype: ir.DataType, name: str | None) -> ir.Value:
    result = ir.val(name, dtype, value.shape)
    ir.node("Cast", [value], {"to": dtype}, outputs=[result], graph=graph)
    return result
