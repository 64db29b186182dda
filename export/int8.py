"""INT8 convolutions, written as QuantizeLinear and DequantizeLinear pairs from stored ranges."""

from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes.common import RemoveUnusedNodesPass, TopologicalSortPass

Calibration = dict[str, NDArray[np.float32]]


def quantise(proto: onnx.ModelProto, calibration: Calibration) -> onnx.ModelProto:
    """Quantise each convolution that `calibration` names. All else stays float32."""
    model = ir.from_proto(proto)
    rounded: set[ir.Value] = set()
    for node in list(model.graph):
        weight = node.inputs[1] if node.op_type == "Conv" else None
        name = str(weight and weight.name).removeprefix("network.").removesuffix(".weight")
        if f"{name}.range" not in calibration:
            continue
        if len(calibration[f"{name}.mean"]) == 3:
            continue  # rounding the stem costs twice the error of all the rest, and saves little
        source = node.inputs[0]
        assert source is not None
        # Max pooling commutes with rounding, and is several times faster on bytes.
        producer = source.producer()
        pooled = producer.inputs[:1] if producer and producer.op_type == "MaxPool" else ()
        for value in (*pooled, source):
            if value is not None and value not in rounded:
                rounded.add(_round_activation(model.graph, value, *calibration[f"{name}.range"]))
        _round_weights(model.graph, node, calibration[f"{name}.mean"])
    TopologicalSortPass()(model)
    RemoveUnusedNodesPass()(model)
    return ir.to_proto(model)


def _round_activation(graph: ir.Graph, value: ir.Value, low: float, high: float) -> ir.Value:
    """Every reader gets the rounded value, shortcuts too, so that the float one is never stored."""
    step = np.float32((high - low) / 255)
    grid = [
        _constant(graph, f"{value.name}.step", step),
        _constant(graph, f"{value.name}.zero", np.uint8(round(-low / step))),
    ]
    readers = list(value.uses())
    down = ir.node("QuantizeLinear", [value, *grid], graph=graph)
    up = ir.node("DequantizeLinear", [down.outputs[0], *grid], graph=graph)
    for reader, index in readers:
        reader.replace_input_with(index, up.outputs[0])
    return up.outputs[0]


def _round_weights(graph: ir.Graph, conv: ir.Node, input_mean: NDArray[np.float32]) -> None:
    """Symmetric, for each output channel. The bias takes out the mean effect of rounding."""
    weight, *bias = (value for value in conv.inputs[1:] if value)
    exact, *shift = (value.const_value.numpy() for value in (weight, *bias) if value.const_value)
    step = np.abs(exact).max(axis=(1, 2, 3), keepdims=True).clip(min=1e-8) / 127
    whole = np.round(exact / step)
    drift = (whole * step - exact).sum(axis=(2, 3)) @ input_mean
    parts = {
        "int8": whole.astype(np.int8),
        "step": step.ravel().astype(np.float32),
        "zero": np.zeros(len(exact), np.int8),
    }
    inputs = [_constant(graph, f"{weight.name}.{part}", array) for part, array in parts.items()]
    conv.replace_input_with(
        1, ir.node("DequantizeLinear", inputs, {"axis": 0}, graph=graph).outputs[0]
    )
    corrected = (sum(shift) - drift).astype(np.float32)  # the optimiser drops a bias of zeros
    conv.resize_inputs(3)
    conv.replace_input_with(2, _constant(graph, f"{weight.name}.bias", corrected))


def _constant(graph: ir.Graph, name: str, array: Any) -> ir.Value:
    value = ir.val(name, const_value=ir.tensor(np.asarray(array), name=name))
    graph.register_initializer(value)
    return value
