"""INT8 layers, written as QuantizeLinear and DequantizeLinear pairs from stored ranges."""

import numpy as np
import onnx
import onnx_ir as ir

from houghnet.export.editing import constant, layer_name, tidied
from houghnet.inference.runtime.rounding import is_rounded, round_layer
from houghnet.models.weights import Weights


def quantise(proto: onnx.ModelProto, calibration: Weights) -> onnx.ModelProto:
    """Quantise each convolution and linear layer that `calibration` names. The rest is float32."""
    model = ir.from_proto(proto)
    rounded: dict[ir.Value, ir.Value] = {}
    for node in list(model.graph):
        name = layer_name(node)
        if name is None or not is_rounded(name, calibration):
            continue
        low, high = calibration[f"{name}.range"]
        source = node.inputs[0]
        assert source is not None
        # Max pooling commutes with rounding, and is several times faster on bytes.
        producer = source.producer()
        pooled = producer.inputs[:1] if producer and producer.op_type == "MaxPool" else ()
        for value in (*pooled, source):
            if value is not None and value not in rounded:
                # After a ReLU the shortcuts get the bytes too, so the floats are never stored.
                readers = list(value.uses())
                rounded[value] = new = _round_activation(model.graph, value, low, high)
                rounded[new] = new
                for reader, index in readers if low == 0 else ():
                    reader.replace_input_with(index, new)
        node.replace_input_with(0, rounded[source])
        _round_weights(model.graph, node, name, calibration)
    return tidied(model)


def _bias_slot(node: ir.Node) -> tuple[ir.Node, int]:
    """A linear layer is a MatMul, then an Add."""
    return (node, 2) if node.op_type == "Conv" else (node.successors()[0], 1)


def _round_activation(graph: ir.Graph, value: ir.Value, low: float, high: float) -> ir.Value:
    step = np.float32(max(high - low, 1e-4) / 255)  # a dead layer has an empty range
    grid = [
        constant(graph, f"{value.name}.step", step),
        constant(graph, f"{value.name}.zero", np.uint8(round(-low / step))),
    ]
    down = ir.node("QuantizeLinear", [value, *grid], graph=graph)
    return ir.node("DequantizeLinear", [down.outputs[0], *grid], graph=graph).outputs[0]


def _round_weights(graph: ir.Graph, layer: ir.Node, name: str, calibration: Weights) -> None:
    (adder, slot), axis = _bias_slot(layer), int(layer.op_type == "MatMul")
    weight, *bias = (value for value in (layer.inputs[1], *adder.inputs[slot:]) if value)
    stored, *shift = (value.const_value.numpy() for value in (weight, *bias) if value.const_value)
    # The optimiser drops a bias of zeros.
    rounded = round_layer(name, stored.swapaxes(0, axis), shift[0] if shift else None, calibration)
    parts = {
        "int8": rounded.int8.swapaxes(0, axis),
        "step": rounded.step,
        "zero": np.zeros(len(rounded.step), np.int8),
    }
    inputs = [constant(graph, f"{weight.name}.{part}", array) for part, array in parts.items()]
    layer.replace_input_with(
        1, ir.node("DequantizeLinear", inputs, {"axis": axis}, graph=graph).outputs[0]
    )
    adder.resize_inputs(slot + 1)
    adder.replace_input_with(slot, constant(graph, f"{weight.name}.bias", rounded.bias))
