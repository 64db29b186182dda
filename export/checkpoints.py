"""A checkpoint's graphs and tables. This is the part of export that needs torch."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import torch
from safetensors.numpy import load_file, save_file

from houghnet.export.editing import describe
from houghnet.export.fp16 import to_fp16
from houghnet.export.graphs import AnyGraph, graphs_of
from houghnet.export.int8 import quantise
from houghnet.export.tracing import to_onnx
from houghnet.inference.preprocess.geometry import Resize
from houghnet.inference.preprocess.images import decode
from houghnet.inference.runtime.bundle import CALIBRATION, REFERENCE, VOTERS, Arrays
from houghnet.inference.runtime.reference import MAPS, sample
from houghnet.models.backbones.adapters import merge_adapters
from houghnet.models.checkpoint import load_checkpoint
from houghnet.models.families.detr import DetrNet
from houghnet.models.network import Network, Tensors
from houghnet.models.ops.decoding import Detections
from houghnet.models.ops.layers import fold_batch_norms
from houghnet.models.spec.names import Precision
from houghnet.models.weights import Weights

REFERENCE_PHOTO = Path(__file__).with_name("astronaut.jpg")
"""Eileen Collins, by NASA: public domain."""


class Traced(NamedTuple):
    """All of a bundle that is the same at every precision."""

    graphs: dict[str, onnx.ModelProto]
    """In float32."""
    tables: dict[str, Arrays]
    """By file name."""

    def write(self, card: Path, folder: Path, precision: Precision) -> None:
        for name, proto in self.graphs.items():
            # The trace reads each weight forwards and backwards, and runs only for a vote map.
            if precision == "int8" and name != "trace":
                proto = quantise(proto, load_file(card.with_name(CALIBRATION)))
            elif precision == "fp16" and name != "trace":
                proto = to_fp16(proto)
            onnx.save(proto, folder / f"{name}.onnx")
        for name, table in self.tables.items():
            save_file(table, folder / name)


def trace_checkpoint(
    model: str | Path, report: Callable[[str], None], weights: Weights | None = None
) -> Traced:
    """The graphs hold `weights`, if given, bit for bit. The reference is the checkpoint's."""
    report("Loading the checkpoint. A DETR trunk is 167 MB, fetched once")
    network = load_checkpoint(model)
    graphs = graphs_of(network)
    examples, reference = _run_checkpoint(graphs)
    if isinstance(network, DetrNet):
        merge_adapters(network.trunk)
        fold_batch_norms(network.dense)
    if weights:
        network.load_state_dict({name: torch.from_numpy(x) for name, x in weights.items()})
    protos = {}
    for name, graph in graphs.items():
        report(f"Exporting {name}.onnx")
        protos[name] = to_onnx(graph, *examples[name])
    if "detect" in protos:
        describe(protos["detect"], network.card)
    return Traced(protos, {REFERENCE: reference, VOTERS: _voters(network)})


@torch.no_grad()
def _run_checkpoint(
    graphs: dict[str, AnyGraph],
) -> tuple[dict[str, tuple[Tensors, list[str]]], Arrays]:
    """Each graph's example inputs and output names, and the reference to store."""
    photo = decode(REFERENCE_PHOTO.read_bytes())
    main = next(iter(graphs.values()))
    size = min(main.network.card.sizes)
    image = torch.from_numpy(Resize.plan(photo.width, photo.height, size).apply(photo.pixels))
    frames = torch.stack([image, image.flip(0), image.flip(0, 1)])
    detected, given = main(frames), {"images": frames[:1]}
    if "boxes" in detected:
        given["kept"] = detected["boxes"][0, :2].contiguous()
        given["kept_cells"] = detected["cells"][0, :2].contiguous()
    if "memory" in detected:  # the trace is of the logits of what each query sees
        given["logit_weights"] = detected["query_logits"][:1].softmax(dim=-1)
        given["memory"] = detected["memory"][:1].contiguous()
    for name, output in main.network.card.architecture.temporal_inputs.items():
        given[name] = detected[output][None, 1:].contiguous()
    pool = {name: value[:1].contiguous() for name, value in detected.items()} | given
    examples = {}
    reference: Tensors = {}
    for name, graph in graphs.items():
        inputs = {key: pool[key] for key in graph.axes if key in pool}
        outputs = graph(**inputs)
        reference |= {f"{name}/in/{key}": given[key] for key in inputs if key in given}
        reference |= {
            f"{name}/out/{key}": sample(value).half() if key in MAPS else value
            for key, value in outputs.items()
            if key in (*MAPS, *Detections._fields)
        }
        examples[name] = ({"images": frames} if graph is main else inputs), list(outputs)
    return examples, {key: np.ascontiguousarray(value) for key, value in reference.items()}


@torch.no_grad()
def _voters(network: Network) -> Arrays:
    tables: Arrays = {}
    for source, (voting, gain, mix, prior) in network.voters().items():
        weights = gain * voting.evidence_weights().numpy() / voting.field.denominators()[:, None]
        tables[f"{source}.weights"] = np.ascontiguousarray(weights, np.float32)
        tables[f"{source}.regions"] = voting.field.grid()
        if mix is not None:
            tables[f"{source}.mix"] = np.ascontiguousarray(mix.weight)
        if prior is not None:
            tables[f"{source}.prior"] = prior.numpy()
            tables[f"{source}.gain"] = np.array([gain], np.float32)
    return tables
