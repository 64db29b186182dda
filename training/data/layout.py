"""What all exporters leave to convention: the names of splits, and where the images are."""

import codecs
import json
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal
from urllib.parse import unquote

from houghnet.models.errors import DataError
from houghnet.training.data.audit import Audit

Split = Literal["train", "val", "test"]

SPLIT_WORDS: dict[Split, str] = {
    "train": "train(?:ing|val)?",
    "val": "val(?:id(?:ation)?)?|eval(?:uation)?",
    "test": "test(?:ing)?",
}
IMAGE_FOLDERS = ("images", "jpegimages", "imgs", "img", "data")
LABEL_FOLDERS = ("labels", "annotations", "xmls", "xml")
UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def split_of(name: str | Path) -> Split | None:
    """The split that a name or a relative path speaks of first, such as `obj_Validation_data`."""
    for part in Path(name).parts:
        for split, word in SPLIT_WORDS.items():
            if re.search(f"(?<![a-z])(?:{word})(?:set|data|images)?(?![a-z])", part.casefold()):
                return split
    return None


def partition[T](
    items: Iterable[tuple[T, Split | None]], what: str, root: Path, audit: Audit
) -> tuple[list[T], list[T]]:
    """Training and validation items. Test items are left out, unless there is nothing else."""
    splits: dict[Split, list[T]] = {"train": [], "val": [], "test": []}
    for item, split in items:
        splits[split or "train"].append(item)
    train, val, test = splits.values()
    if test and (train or val):
        audit.notes.append(f"{root}: the test split is left out ({what}: {len(test)})")
    return (train, val) if train else (val or test, [])


def subfolders(folder: Path) -> list[Path]:
    _, names, _ = next(os.walk(folder), ("", [], []))
    return [folder / name for name in sorted(names) if not is_clutter(name)]


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "Thumbs.db", "desktop.ini")


def tails(name: str) -> Iterator[str]:
    """A path as written, then without its first folders, which may be another machine's."""
    parts = name.replace("\\", "/").split("/")
    yield from ("/".join(parts[start:]) for start in range(len(parts)) if parts[-1])


def locate(name: str, folder: Path) -> Path | None:
    """The image in `folder` that a label file calls `name`."""
    # Label Studio quotes names and puts a hash before uploads, and macOS decomposes accents.
    unquoted = unquote(name.rpartition("?d=")[2])
    unhashed = re.sub(r"(?<![^/\\])[0-9a-f]{8}(-|__)", "", unquoted)
    forms = (unicodedata.normalize(form, name) for form in ("NFC", "NFD"))
    for spelling in dict.fromkeys([name, unquoted, unhashed, *forms]):
        for tail in tails(spelling):
            if os.path.isfile(folder / tail):
                return folder / tail
    return None


def locate_all(names: Sequence[str], file: Path, subset: str = "") -> list[Path]:
    """The images that `file` names. One that is missing gets the path where it was expected."""
    probes = names[:: max(1, len(names) // 20)]

    def hits(folder: Path) -> tuple[int, int]:
        found = [path for name in probes if (path := locate(name, folder))]
        return len(found), sum(len(path.parts) - len(folder.parts) for path in found)

    folder = max(_image_folders(file, subset or file.stem), key=hits)
    if names and not hits(folder)[0]:
        raise DataError(
            f"{file}: cannot find its images, such as {names[0]}. Export them too, or put them"
            f" beside it or in {file.parent / 'images'}"
        )
    paths = [locate(name, folder) or folder / name.replace("\\", "/") for name in names]
    claimed: dict[Path, str] = {}
    for name, path in zip(names, paths, strict=True):
        if claimed.setdefault(path, name) != name:
            raise DataError(f"{file}: {path} could be either {claimed[path]} or {name}")
    return paths


def _image_folders(file: Path, subset: str) -> Iterator[Path]:
    """Where exporters put them, likeliest first."""
    words = subset.casefold().split("_")
    names = {words[0], *("_".join(words[start:]) for start in range(len(words)))}
    split = split_of(subset)
    for base in (file.parent, file.parent / ".."):
        stores = [folder for folder in subfolders(base) if folder.name.casefold() in IMAGE_FOLDERS]
        for root in (base, *stores):
            inside = subfolders(root)
            named = [folder for folder in inside if folder.name.casefold() in names]
            alike = [folder for folder in inside if split and split_of(folder.name) == split]
            for folder in dict.fromkeys(named + alike):
                yield from (folder, folder / "images")
            yield root


def read_text(file: Path, errors: str = "strict") -> str:
    data = file.read_bytes()
    try:
        return data.decode("utf-16" if data.startswith(UTF16_MARKS) else "utf-8-sig", errors)
    except UnicodeDecodeError as error:
        raise DataError(f"{file} is not UTF-8 text: {error}") from None


def read_lines(file: Path) -> list[str]:
    """Those that are not blank, stripped."""
    return [line.strip() for line in read_text(file).splitlines() if line.strip()]


def read_json(file: Path) -> Any:
    try:
        return json.loads(read_text(file))
    except ValueError as error:
        raise DataError(f"{file} is not JSON: {error}") from None
