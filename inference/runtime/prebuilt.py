"""The shipped graphs, which become a bundle without torch.

Beside a shipped card lies an archive of its bundle's files at each precision, from which the bytes
of every weight have been cut. Assembling computes those from the checkpoint and DETR's published
file, and puts them back. `export/shipping.py` writes the archive.
"""

import hashlib
from pathlib import Path
from zipfile import ZipFile

import numpy as np
from safetensors.numpy import load_file

from houghnet.inference.runtime.bundle import (
    CALIBRATION,
    EXPORT_REVISION,
    Arrays,
    checkpoint_files,
    seal,
)
from houghnet.inference.runtime.rounding import is_rounded, round_layer
from houghnet.models.files import file_digest
from houghnet.models.spec.card import Card
from houghnet.models.spec.names import Precision
from houghnet.models.spec.record import Record
from houghnet.models.weights import Weights, inference_weights

INDEX = "index.json"


class CutFile(Record):
    member: str
    """The archive's member that holds what is left of the file."""
    cuts: list[tuple[int, str]]
    """In order: an offset into that member, and the tensor that belongs there."""


class Index(Record):
    source: str
    """The `source_digest` of the checkpoint that the graphs were traced from."""
    bundles: dict[Precision, dict[str, CutFile]]


def archive_of(card: Path) -> Path:
    return card.with_suffix(".graphs.zip")


def source_digest(card: Path) -> str:
    """Covers all of a checkpoint that its graphs depend on."""
    fields = Card.read(card).model_dump_json(
        exclude={"description", "size", "threshold"}, exclude_defaults=True
    )
    digests = "".join(map(file_digest, checkpoint_files(card)))
    return hashlib.sha256(f"{EXPORT_REVISION}{fields}{digests}".encode()).hexdigest()


def is_prebuilt(card: Path) -> bool:
    if not archive_of(card).is_file():
        return False
    with ZipFile(archive_of(card)) as archive:
        return Index.model_validate_json(archive.read(INDEX)).source == source_digest(card)


def tensor_forms(card: Path, weights: Weights, precision: Precision) -> Arrays:
    """Each form in which a graph of this precision may hold each weight."""
    forms: Arrays = dict(weights)
    if precision == "fp16":
        forms |= {f"{name}:fp16": value.astype(np.float16) for name, value in weights.items()}
    if precision == "int8":
        calibration = load_file(card.with_name(CALIBRATION))
        for layer in (name.removesuffix(".weight") for name in weights):
            if is_rounded(layer, calibration):
                weight, bias = weights[f"{layer}.weight"], weights.get(f"{layer}.bias")
                rounded = round_layer(layer, weight, bias, calibration)._asdict()
                forms |= {f"{layer}:{part}": value for part, value in rounded.items()}
    return forms | {f"{name}:T": value.T for name, value in forms.items() if value.ndim == 2}


def assemble(card: Path, folder: Path, precision: Precision) -> None:
    """Write the bundle into an empty folder."""
    tensors = tensor_forms(card, inference_weights(card), precision)
    with ZipFile(archive_of(card)) as archive:
        index = Index.model_validate_json(archive.read(INDEX))
        for name, cut in index.bundles[precision].items():
            rest, start = archive.read(cut.member), 0
            with (folder / name).open("wb") as file:
                for offset, tensor in cut.cuts:
                    file.writelines([rest[start:offset], tensors[tensor].tobytes()])
                    start = offset
                file.write(rest[start:])
    seal(folder, card, precision)
