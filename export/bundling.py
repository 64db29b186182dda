"""Checkpoint to bundle. Nothing is left at the destination unless it has been verified."""

import shutil
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import torch
from safetensors.numpy import load_file, save_file

from houghnet.export.fp16 import to_fp16
from houghnet.export.graphs import AnyGraph, graphs_of
from houghnet.export.int8 import quantise
from houghnet.export.tracing import to_onnx
from houghnet.inference.preprocess.geometry import Resize
from houghnet.inference.preprocess.images import decode
from houghnet.inference.runtime.bundle import (
    BESIDE_CHECKPOINT,
    CALIBRATION,
    MANIFEST,
    REFERENCE,
    VOTERS,
    Arrays,
    Bundle,
    Manifest,
    checkpoint_version,
)
from houghnet.inference.runtime.devices import choose_device, default_precision, open_runtime
from houghnet.inference.runtime.reference import MAPS, check_reference
from houghnet.models.backbones.adapters import merge_adapters
from houghnet.models.checkpoint import load_checkpoint
from houghnet.models.errors import ModelError
from houghnet.models.families.detr import DetrNet
from houghnet.models.files import file_digest
from houghnet.models.network import Network, Tensors
from houghnet.models.ops.decoding import Detections
from houghnet.models.ops.layers import fold_batch_norms
from houghnet.models.spec.card import CARD, TRAINING_IMAGES, find_card
from houghnet.models.spec.names import Precision

REFERENCE_PHOTO = Path(__file__).with_name("astronaut.jpg")
"""Eileen Collins, by NASA: public domain."""


def export(
    model: str | Path, out: Path, precision: Precision, report: Callable[[str], None] = print
) -> Bundle:
    """Write a bundle to `out`, replacing an older one. `report` is told of each step."""
    card = find_card(model)
    if card.with_name(MANIFEST).exists():
        raise ModelError(f"{model} is already a bundle: export the checkpoint that it came from")
    if out.exists() and not (out / MANIFEST).exists() and (out.is_file() or any(out.iterdir())):
        raise ModelError(f"{out} holds something other than a bundle: choose a new folder")
    if precision == "int8" and not card.with_name(CALIBRATION).exists():
        raise ModelError(
            f"int8 needs {card.with_name(CALIBRATION)}, which only some training runs write"
        )
    version = checkpoint_version(card)

    report("Loading the checkpoint. A DETR trunk is 167 MB, fetched once")
    network = load_checkpoint(model)
    if isinstance(network, DetrNet):
        merge_adapters(network.trunk)
        fold_batch_norms(network.dense)
    graphs = graphs_of(network)
    out.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=out.parent, prefix=".export-") as scratch:
        draft = Path(scratch)
        examples, reference = _run_checkpoint(graphs)
        if precision == "fp16":
            to_fp16(network)
        for name, graph in graphs.items():
            report(f"Exporting {name}.onnx")
            proto = to_onnx(graph, *examples[name])
            if precision == "int8":
                proto = quantise(proto, load_file(card.with_name(CALIBRATION)))
            onnx.save(proto, draft / f"{name}.onnx")
        save_file(reference, draft / REFERENCE)
        save_file(_voters(network), draft / VOTERS)
        files = {file.name: file_digest(file) for file in sorted(draft.iterdir())}
        manifest = Manifest(version=version, precision=precision, files=files)
        (draft / MANIFEST).write_text(manifest.model_dump_json(indent=1))
        shutil.copyfile(card, draft / CARD)
        if card.with_name(TRAINING_IMAGES).exists():
            shutil.copyfile(card.with_name(TRAINING_IMAGES), draft / TRAINING_IMAGES)

        report("Checking the graphs against the checkpoint")
        bundle = Bundle.read(draft)
        check_reference(bundle, open_runtime(bundle, "cpu").sessions)
        _publish(draft, out)
    return Bundle.read(out)


def export_beside(checkpoint: Path, report: Callable[[str], None]) -> Bundle:
    """The bundle that this machine would serve, in the checkpoint's own folder."""
    precision = default_precision(checkpoint, choose_device("auto"))
    return export(checkpoint, checkpoint / BESIDE_CHECKPOINT, precision, report)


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
            f"{name}/out/{key}": value.half() if key in MAPS else value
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


def _publish(draft: Path, out: Path) -> None:
    """Replace only a bundle's own files, and the manifest last: until then, readers refuse it."""
    out.mkdir(exist_ok=True)
    for file in sorted(draft.iterdir(), key=lambda file: file.name == MANIFEST):
        file.chmod(0o644)
        file.replace(out / file.name)
