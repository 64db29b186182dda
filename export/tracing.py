"""A graph module to ONNX."""

import logging
import warnings

import onnx
import torch
from torch.export import Dim

from houghnet.export.graphs import AnyGraph
from houghnet.models.network import Tensors

OPSET = 18


def to_onnx(graph: AnyGraph, inputs: Tensors, outputs: list[str]) -> onnx.ModelProto:
    """Trace with example `inputs`, none of whose free axes may have a length of 1."""
    lengths = {name: Dim(name, min=2, max=4096) for name in ("h", "w")}

    def length(expression: str) -> Dim:
        factor, _, name = expression.rpartition("*")
        if name not in lengths:
            return Dim.DYNAMIC
        return int(factor) * lengths[name] if factor else lengths[name]

    shapes = {name: {i: length(e) for i, e in graph.axes[name].items()} for name in inputs}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        program = torch.onnx.export(
            graph,
            kwargs=inputs,
            input_names=list(inputs),
            output_names=outputs,
            dynamic_shapes=shapes,
            opset_version=OPSET,
            verbose=False,
        )
    assert program is not None
    model: onnx.ModelProto = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, with this machine's paths in them
    return model
