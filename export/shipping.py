"""`make graphs`: trace the shipped checkpoints, and archive their bundles less the weights."""

import hashlib
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import get_args
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

import onnx
from safetensors.numpy import load

from houghnet.export.bundling import verify
from houghnet.export.checkpoints import trace_checkpoint
from houghnet.inference.runtime.bundle import Arrays, seal
from houghnet.inference.runtime.prebuilt import (
    INDEX,
    CutFile,
    Index,
    archive_of,
    source_digest,
    tensor_forms,
)
from houghnet.models.errors import ModelError
from houghnet.models.files import atomic_file
from houghnet.models.spec.card import find_card, shipped_names
from houghnet.models.spec.names import Precision
from houghnet.models.weights import inference_weights

LARGEST_LEFT = 2**15
"""Compressed. A larger tensor would be a weight, in a form that `tensor_forms` lacks."""


def ship(model: str) -> Path:
    card = find_card(model)
    weights = inference_weights(card)
    traced = trace_checkpoint(model, print, weights)
    members: dict[str, bytes] = {}
    bundles: dict[Precision, dict[str, CutFile]] = {}
    for precision in get_args(Precision):
        print(f"Checking {model} in {precision}")
        names, bundles[precision] = _by_digest(tensor_forms(card, weights, precision)), {}
        with TemporaryDirectory() as scratch:
            traced.write(card, folder := Path(scratch), precision)
            for file in sorted(folder.iterdir()):
                rest, cuts = _cut(file, names)
                member = f"{hashlib.sha256(rest).hexdigest()[:8]}-{file.name}"
                members[member] = rest
                bundles[precision][file.name] = CutFile(member=member, cuts=cuts)
            seal(folder, card, precision)
            verify(folder)
    members[INDEX] = Index(source=source_digest(card), bundles=bundles).model_dump_json().encode()
    with atomic_file(archive_of(card)) as out, ZipFile(out, "w") as archive:
        for member, data in members.items():
            archive.writestr(ZipInfo(member), data, ZIP_DEFLATED)  # with no date, so it repeats
    return archive_of(card)


def _by_digest(tensors: Arrays) -> dict[bytes, str]:
    return {hashlib.sha256(x.tobytes()).digest(): name for name, x in reversed(tensors.items())}


def _cut(file: Path, names: dict[bytes, str]) -> tuple[bytes, list[tuple[int, str]]]:
    """What is left of a file without the tensors in `names`, and where each was."""
    data, rest, cuts, start = file.read_bytes(), bytearray(), [], 0
    for label, tensor in _tensors(file, data):
        if name := names.get(hashlib.sha256(tensor).digest()):
            found = data.index(tensor, start)
            rest += data[start:found]
            cuts.append((len(rest), name))
            start = found + len(tensor)
        elif file.suffix == ".onnx" and len(zlib.compress(tensor)) > LARGEST_LEFT:
            raise ModelError(f"{label} of {file.name} cannot be made from the stored weights")
    return bytes(rest + data[start:]), cuts


def _tensors(file: Path, data: bytes) -> Iterator[tuple[str, bytes]]:
    """In the order in which the file holds them."""
    if file.suffix == ".onnx":
        return ((x.name, x.raw_data) for x in onnx.load_from_string(data).graph.initializer)
    tables = ((name, table.tobytes()) for name, table in load(data).items())
    return iter(sorted(tables, key=lambda table: data.index(table[1])))


if __name__ == "__main__":
    for name in sys.argv[1:] or shipped_names():
        print(f"Wrote {ship(name)}")
