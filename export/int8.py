"""INT8 layers, written as QuantizeLinear and DequantizeLinear pairs from stored ranges."""

from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes.common import RemoveUnusedNodesPass, TopologicalSortPass

Calibration = dict[str, NDArray[np.float32]]


def quantise(proto: onnx.ModelProto, calibration: Calibration) -> onnx.ModelProto:
    """Quantise each convolution and linear layer that `calibration` names. The rest is float32."""
    model = ir.from_proto(proto)
    rounded: dict[ir.Value, ir.Value] = {}
    for node in list(model.graph):
        name = _layer_name(node)
        if f"{name}.range" not in calibration:
            continue
        (low, high), mean = calibration[f"{name}.range"], calibration[f"{name}.mean"]
        if len(mean) == 3:
            continue  # rounding the stem costs twice the error of all the rest, and saves little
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
        # Without VNNI, a CPU adds two products in 16 bits, and signed inputs make large bytes.
        _round_weights(model.graph, node, mean, 127 if low == 0 else 63)
    TopologicalSortPass()(model)
    RemoveUnusedNodesPass()(model)
    return ir.to_proto(model)


def _bias_slot(node: ir.Node) -> tuple[ir.Node, int]:
    """A linear layer is a MatMul, then an Add."""
    return (node, 2) if node.op_type == "Conv" else (node.successors()[0], 1)


def _layer_name(node: ir.Node) -> str | None:
    """A linear layer's weight loses its name when it is transposed, but its bias does not."""
    if node.op_type == "Conv":
        named = node.inputs[1]
    elif node.op_type == "MatMul" and node.successors():
        named = node.successors()[0].inputs[-1]
    else:
        return None
    return str(named and named.name).removeprefix("network.").rpartition(".")[0]


def _round_activation(graph: ir.Graph, value: ir.Value, low: float, high: float) -> ir.Value:
    step = np.float32(max(high - low, 1e-4) / 255)  # a dead layer has an empty range
    grid = [
        _constant(graph, f"{value.name}.step", step),
        _constant(graph, f"{value.name}.zero", np.uint8(round(-low / step))),
    ]
    down = ir.node("QuantizeLinear", [value, *grid], graph=graph)
    return ir.node("DequantizeLinear", [down.outputs[0], *grid], graph=graph).outputs[0]


def _round_weights(
    graph: ir.Graph, layer: ir.Node, input_mean: NDArray[np.float32], limit: int
) -> None:
    """Symmetric, for each output channel. The bias takes out the mean effect of rounding."""
    (adder, slot), axis = _bias_slot(layer), int(layer.op_type == "MatMul")
    weight, *bias = (value for value in (layer.inputs[1], *adder.inputs[slot:]) if value)
    stored, *shift = (value.const_value.numpy() for value in (weight, *bias) if value.const_value)
    exact = stored.swapaxes(0, axis).reshape(stored.shape[axis], len(input_mean), -1)
    step = np.abs(exact).max(axis=(1, 2), keepdims=True).clip(min=1e-8) / limit
    whole = np.round(exact / step)
    drift = (whole * step - exact).sum(axis=2) @ input_mean
    parts = {
        "int8": whole.astype(np.int8).swapaxes(0, axis).reshape(stored.shape),
        "step": step.ravel().astype(np.float32),
        "zero": np.zeros(len(exact), np.int8),
    }
    inputs = [_constant(graph, f"{weight.name}.{part}", array) for part, array in parts.items()]
    layer.replace_input_with(
        1, ir.node("DequantizeLinear", inputs, {"axis": axis}, graph=graph).outputs[0]
    )
    corrected = (sum(shift) - drift).astype(np.float32)  # the optimiser drops a bias of zeros
    adder.resize_inputs(slot + 1)
    adder.replace_input_with(slot, _constant(graph, f"{weight.name}.bias", corrected))


def _constant(graph: ir.Graph, name: str, array: Any) -> ir.Value:
    value = ir.val(name, const_value=ir.tensor(np.asarray(array), name=name))
    graph.register_initializer(value)
    return value
