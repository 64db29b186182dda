"""A graph module to ONNX."""

import gc
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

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
    with warnings.catch_warnings(action="ignore"), torch.no_grad(), _collector_paused():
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
    proto = model.graph
    for part in (
        proto,
        *proto.node,
        *proto.value_info,
        *proto.initializer,
        *proto.input,
        *proto.output,
    ):
        del part.metadata_props[:]  # stack traces, with this machine's paths in them
    return model


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Tracing makes millions of objects, and collecting them takes an eighth of its time."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
