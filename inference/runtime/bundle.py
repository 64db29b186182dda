"""A bundle is a folder that can be served without torch: graphs, card and reference output."""

import hashlib
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from numpy.typing import NDArray
from pydantic import ValidationError
from safetensors.numpy import load_file

from houghnet.models.errors import ModelError
from houghnet.models.files import file_digest
from houghnet.models.spec.card import CARD, TRAINING_IMAGES, Card
from houghnet.models.spec.names import Precision
from houghnet.models.spec.record import Record, describe

Arrays = dict[str, NDArray[Any]]

MANIFEST = "bundle.json"
REFERENCE = "reference.safetensors"
VOTERS = "voters.safetensors"
CALIBRATION = "calibration.safetensors"
ENGINES = "engines"
BESIDE_CHECKPOINT = "bundle"
EXPORT_REVISION = 5
"""Raise this when export writes better graphs, so that cached bundles are built again. Then run
`make graphs`."""


class Manifest(Record):
    format: Literal[1] = 1
    version: str
    """Names the checkpoint's content."""
    precision: Precision
    files: dict[str, str]
    """The SHA-256 of each graph and table, and since 0.4.0 of the card."""

    @classmethod
    def read(cls, folder: Path) -> Manifest:
        try:
            return cls.model_validate_json((folder / MANIFEST).read_bytes())
        except ValidationError as error:
            raise ModelError(
                f"{folder} is not a bundle of this release: {describe(error)}"
            ) from None


@dataclass(frozen=True, eq=False)
class Bundle:
    folder: Path
    card: Card
    manifest: Manifest
    voters: Arrays
    """`<source>.weights` [classes, regions, hidden], already divided by each region's size, and
    `<source>.regions` [side, side], for the sources spatial, temporal and joints.

    Scalable voting has weights for its N maps, and `spatial.mix` [classes, N, 3, 3].
    """

    @classmethod
    def read(cls, folder: Path) -> Bundle:
        manifest = Manifest.read(folder)
        for name, digest in manifest.files.items():
            if not (folder / name).is_file() or file_digest(folder / name) != digest:
                if name == CARD:
                    raise ModelError(
                        f"{folder / name} is not the card that the bundle was exported with:"
                        " edit the checkpoint's card, and export again"
                    )
                raise ModelError(f"{folder / name} is missing or damaged: export the model again")
        bundle = cls(folder, Card.read(folder / CARD), manifest, load_file(folder / VOTERS))
        bundle._check_card()
        return bundle

    def _check_card(self) -> None:
        """Older manifests do not cover the card."""
        card, tables = self.card, self.voters
        joints = card.skeleton.joints if card.skeleton else ()
        for what, listed, table in (
            ("classes", card.categories, tables.get("spatial.mix", tables.get("spatial.weights"))),
            ("joints", joints, tables.get("joints.weights")),
        ):
            if card.tasks and table is not None and len(table) != len(listed):
                raise ModelError(
                    f"{self.folder / CARD} lists {len(listed)} {what},"
                    f" but the graphs have {len(table)}"
                )
        if missing := {self.main, *card.tasks} - {"boxes", *self.graphs}:
            raise ModelError(f"{self.folder / CARD} needs {min(missing)}.onnx, which is not there")

    @property
    def graphs(self) -> dict[str, Path]:
        files = (self.folder / name for name in self.manifest.files)
        return {file.stem: file for file in files if file.suffix == ".onnx"}

    @property
    def main(self) -> str:
        """The graph that takes images."""
        return "detect" if self.card.tasks else "generate"


def checkpoint_files(card: Path) -> list[Path]:
    """The weights, and the calibration if there is one."""
    parts = [card.with_name(f"{part}.safetensors") for part in Card.read(card).architecture.parts]
    for part in parts:
        if not part.is_file():
            raise ModelError(f"{part} is missing from the checkpoint")
    return [file for file in (*parts, card.with_name(CALIBRATION)) if file.exists()]


def checkpoint_version(card: Path) -> str:
    digests = "".join(map(file_digest, (card, *checkpoint_files(card))))
    return hashlib.sha256(digests.encode()).hexdigest()[:12]


def seal(folder: Path, card: Path, precision: Precision) -> None:
    """Make a bundle of the graphs and tables in `folder`. Until the manifest is in, it is none."""
    shutil.copyfile(card, folder / CARD)
    files = {file.name: file_digest(file) for file in sorted(folder.iterdir())}
    if card.with_name(TRAINING_IMAGES).exists():
        shutil.copyfile(card.with_name(TRAINING_IMAGES), folder / TRAINING_IMAGES)
    manifest = Manifest(version=checkpoint_version(card), precision=precision, files=files)
    (folder / MANIFEST).write_text(manifest.model_dump_json(indent=1))
