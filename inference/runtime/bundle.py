"""A bundle is a folder that can be served without torch: graphs, card and reference output."""

import hashlib
import os
import subprocess
import sys
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock
from numpy.typing import NDArray
from platformdirs import user_cache_path
from pydantic import ValidationError
from safetensors.numpy import load_file

from houghnet.models.errors import ModelError
from houghnet.models.files import file_digest
from houghnet.models.spec.card import CARD, Card, find_card
from houghnet.models.spec.names import Precision
from houghnet.models.spec.record import Record, describe

Arrays = dict[str, NDArray[Any]]

MANIFEST = "bundle.json"
REFERENCE = "reference.safetensors"
VOTERS = "voters.safetensors"
CALIBRATION = "calibration.safetensors"
ENGINES = "engines"
BESIDE_CHECKPOINT = "bundle"
EXPORT_REVISION = 3
"""Raise this when export writes better graphs, so that cached bundles are built again."""


class Manifest(Record):
    format: Literal[1] = 1
    version: str
    """Names the checkpoint's content."""
    precision: Precision
    files: dict[str, str]
    """The SHA-256 of each graph and table."""

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        try:
            return cls.model_validate_json((folder / MANIFEST).read_bytes())
        except ValidationError as error:
            raise ModelError(
                f"{folder} is not a bundle of this release: {describe(error)}"
            ) from None


@dataclass(frozen=True)
class Bundle:
    folder: Path
    card: Card
    manifest: Manifest

    @classmethod
    def read(cls, folder: Path) -> "Bundle":
        manifest = Manifest.read(folder)
        for name, digest in manifest.files.items():
            if not (folder / name).is_file() or file_digest(folder / name) != digest:
                raise ModelError(f"{folder / name} is missing or damaged: export the model again")
        return cls(folder, Card.read(folder / CARD), manifest)

    @property
    def graphs(self) -> dict[str, Path]:
        files = (self.folder / name for name in self.manifest.files)
        return {file.stem: file for file in files if file.suffix == ".onnx"}

    @property
    def main(self) -> str:
        """The graph that takes images."""
        return "detect" if self.card.tasks else "generate"

    @cached_property
    def voters(self) -> Arrays:
        """`<source>.weights` [classes, regions, hidden], already divided by each region's size,
        and `<source>.regions` [side, side], for the sources spatial, temporal and joints.

        Scalable voting has weights for its N maps, and `spatial.mix` [classes, N, 3, 3].
        """
        return load_file(self.folder / VOTERS)


def checkpoint_version(card: Path) -> str:
    parts = [card.with_name(f"{part}.safetensors") for part in Card.read(card).architecture.parts]
    for part in parts:
        if not part.is_file():
            raise ModelError(f"{part} is missing from the checkpoint")
    files = (file for file in (card, *parts, card.with_name(CALIBRATION)) if file.exists())
    return hashlib.sha256("".join(map(file_digest, files)).encode()).hexdigest()[:12]


def cache_folder() -> Path:
    folder = Path(os.environ.get("HOUGHNET_CACHE") or user_cache_path("houghnet"))
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def open_bundle(model: str | Path, precision: Precision) -> Bundle:
    """Open a bundle as it is. For a name or a checkpoint, find or build one at `precision`."""
    card = find_card(model)
    if card.with_name(MANIFEST).exists():
        return Bundle.read(card.parent)
    version = checkpoint_version(card)
    if (card.parent / BESIDE_CHECKPOINT / MANIFEST).exists():
        beside = Manifest.read(card.parent / BESIDE_CHECKPOINT)
        if (beside.version, beside.precision) == (version, precision):
            return Bundle.read(card.parent / BESIDE_CHECKPOINT)
    folder = cache_folder() / f"{version}-{precision}-{EXPORT_REVISION}"
    with FileLock(folder.with_suffix(".lock")):
        if not (folder / MANIFEST).exists():
            _export(model, folder, precision)
    return Bundle.read(folder)


def _export(model: str | Path, folder: Path, precision: Precision) -> None:
    """In another process, so that this one never holds torch."""
    if find_spec("torch") is None:
        raise ModelError(
            f"{model} is a checkpoint, and building its bundle needs torch. Where torch is"
            f" installed, run `houghnet export {model} --out DIR`, then serve DIR"
        )
    options = ["--out", str(folder), "--precision", precision, "--", str(model)]
    command = [sys.executable, "-m", "houghnet.cli", "export", *options]
    if subprocess.run(command, stdout=2, check=False).returncode:  # our stdout may carry results
        raise ModelError(f"the bundle of {model} could not be built: the cause is printed above")
