"""The output folder: what is done, whose files are whose, and one run at a time."""

import hashlib
import json
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout
from pydantic import BaseModel, ConfigDict

from houghnet.inference.detector import Detector
from houghnet.inference.options import Options
from houghnet.inference.predict.sources import Source, rename_apart
from houghnet.inference.replies import Detection, ImageSize
from houghnet.models.errors import InputError, OutputError
from houghnet.models.files import file_digest, write_atomically

RESULTS, FAILURES, DAMAGED = "results.jsonl", "failures.jsonl", "damaged.jsonl"
RECORD, LOCK = "predict.json", ".predict.lock"
MAX_NAME = 255
"""Bytes, in most file systems."""
Json = dict[str, Any]


class Row(BaseModel):
    """What a run reads back from a line of the results or the failures."""

    file: str
    source: str | None = None
    stamp: str | None = None
    outputs: list[str] = []
    """The pictures and other files that were written for it."""
    detections: list[Detection] = []
    image: ImageSize | None = None
    """None for a clip."""
    results: str | None = None
    """For a clip: the file of its frames' lines."""


class _Record(BaseModel):
    """`predict.json`. Its other fields are the settings that the results were made with."""

    model_config = ConfigDict(extra="allow")

    model: Json
    folders: list[str] = ["drawn", "clips"]
    """The subfolders that runs have made."""
    files: dict[str, list[str]] = {}
    """The hashes that a file such as `coco.json` has, if a run wrote it."""


def run_settings(detector: Detector, options: Options, draw: bool, every: int) -> Json:
    """What all the results in one folder must have been made with."""
    model, chosen = detector.name.model_dump(), options.model_dump(mode="json")
    return {"model": model, "options": chosen, "draw": draw, "every": every}


def output_folders(out: Path) -> list[Path]:
    """The subfolders that earlier runs made, whose pictures are not input."""
    record = _read_record(out)
    return [out / name for name in record.folders] if record else []


class OutputFolder:
    """Nothing in it is replaced unless a run wrote it, for the same source.

    A row is written only when its file is wholly done, so a run can be killed at any time.
    """

    def __init__(self, root: Path, settings: Json, say: Callable[[str], None]) -> None:
        self.root, self._say, self._lock = root, say, threading.Lock()
        self._outputs: dict[str, list[str]] = {}
        earlier = _read_record(root)
        self._record = _Record(**settings, folders=[])
        if earlier is None:
            for name in (RESULTS, FAILURES, DAMAGED):
                self.check_file(name)
        else:
            self._record.folders, self._record.files = earlier.folders, earlier.files
            if earlier.model_dump() != self._record.model_dump() and any(self.rows()):
                raise InputError(
                    f"{root} holds results of another model or other options: choose a new folder"
                )
        self._save_record()

    @classmethod
    @contextmanager
    def open(cls, root: Path, settings: Json, say: Callable[[str], None]) -> Iterator[Self]:
        """Wait until no other run is in `root`."""
        root.mkdir(parents=True, exist_ok=True)
        lock = FileLock(root / LOCK)
        try:
            held = lock.acquire(timeout=0)
        except Timeout:
            say(f"Waiting for another run that is writing to {root}")
            held = lock.acquire()
        with held:
            yield cls(root, settings, say)

    def resume(self, sources: list[Source]) -> list[Source]:
        """The sources that are new or changed, under names that no other file's results have."""
        rows = {r.file: Row(file=r.file, source=r.source, stamp=r.stamp) for r in self.rows()}
        by_location = {row.source: row for row in rows.values()}
        changed, new, moved = [], [], {}
        for source in sources:
            if row := by_location.get(source.location):
                if row.stamp != source.stamp:
                    changed.append(replace(source, name=row.file))
            elif (row := rows.get(source.name)) and _has_moved(row, source):
                moved[row.file] = source.location
            else:
                new.append(source)
        self._rewrite({source.name for source in changed}, moved)
        if changed:
            self._say(f"{len(changed)} files have changed, and their results are replaced")
        renamed = rename_apart(new, rows)
        if renamed != new:
            self._say(f"Other files have these names here: {new[0].name} is now {renamed[0].name}")
        return changed + renamed

    def rows(self) -> Iterator[Row]:
        return (row for _, row in self._lines(RESULTS) if row)

    def failures(self) -> Iterator[Row]:
        return (row for _, row in self._lines(FAILURES) if row)

    def add_row(self, source: Source, stamp: str, content: Json) -> None:
        row = {"file": source.name, "source": source.location, "stamp": stamp} | content
        row["outputs"] = self._outputs.pop(source.name, [])
        with (self.root / RESULTS).open("ab") as results:
            results.write(_line(row))

    def list_failures(self, sources: list[Source], failures: dict[Source, str]) -> None:
        """Those of earlier runs stay, unless their files were among `sources`."""
        tried = {None, *(source.location for source in sources)}
        lines = [line for line, row in self._lines(FAILURES) if row and row.source not in tried]
        for source, error in failures.items():
            lines.append(_line({"file": source.name, "source": source.location, "error": error}))
        write_atomically(self.root / FAILURES, b"".join(lines))

    def path(self, kind: str, source: Source, suffix: str) -> Path:
        """Where to write one of a source's outputs: `<kind>/<its name><suffix>`."""
        self.claim_folder(kind.partition("/")[0])
        output = f"{kind}/{shortened(source.name, suffix)}"
        self._outputs.setdefault(source.name, []).append(output)
        (self.root / output).parent.mkdir(parents=True, exist_ok=True)
        return self.root / output

    def claim_folder(self, name: str) -> None:
        with self._lock:
            if name not in self._record.folders:
                if (path := self.root / name).is_file() or any(path.glob("*")):
                    raise _not_ours(path)
                self._record.folders.append(name)
                self._save_record()

    def check_file(self, name: str) -> None:
        if self._is_the_users(name):
            raise _not_ours(self.root / name)

    def write_files(self, files: dict[str, bytes]) -> None:
        """Files that are made from the rows. One that the user has edited is left as it is."""
        if edited := set(filter(self._is_the_users, files)):
            self._say(f"{len(edited)} edited files are left as they are, such as {min(edited)}")
        pending = {}
        for name in files.keys() - edited:
            path, digest = self.root / name, hashlib.sha256(files[name]).hexdigest()
            present = [file_digest(path)] if path.exists() else []  # ours too, if this is killed
            if present != [digest]:
                self._record.files[name], pending[path] = [*present, digest], files[name]
        self._save_record()
        for path, data in pending.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, data)

    def _is_the_users(self, name: str) -> bool:
        path = self.root / name
        return path.exists() and file_digest(path) not in self._record.files.get(name, ())

    def _save_record(self) -> None:
        write_atomically(
            self.root / RECORD, json.dumps(self._record.model_dump(), indent=1).encode()
        )

    def _lines(self, name: str) -> Iterator[tuple[bytes, Row | None]]:
        """Each line, with its line end, and its row unless it is damaged."""
        if (self.root / name).exists():
            with (self.root / name).open("rb") as file:
                yield from ((line.rstrip() + b"\n", _parse(line)) for line in file if line.strip())

    def _rewrite(self, changed: set[str], moved: dict[str, str]) -> None:
        """Drop the rows and outputs of changed files, and set damaged lines aside."""
        kept, damaged = [], []
        for line, row in self._lines(RESULTS):
            if row is None:
                damaged.append(line)
            elif row.file in changed:
                for output in row.outputs:
                    if (path := self.root / output).resolve().is_relative_to(self.root.resolve()):
                        path.unlink(missing_ok=True)
            elif row.file in moved:
                kept.append(_line(json.loads(line) | {"source": moved[row.file]}))
            else:
                kept.append(line)
        if damaged:
            with (self.root / DAMAGED).open("ab") as file:
                file.writelines(damaged)
            self._say(f"{len(damaged)} damaged lines of {RESULTS} were moved to {DAMAGED}")
        write_atomically(self.root / RESULTS, b"".join(kept))


def shortened(name: str, suffix: str) -> str:
    """`name + suffix`. If that is too long for a file, a hash stands for the end of the name."""
    folder, slash, last = name.rpartition("/")
    if len(os.fsencode(last + suffix)) > MAX_NAME:
        digest = hashlib.sha256(os.fsencode(last)).hexdigest()[:12]
        last = f"{os.fsencode(last)[:200].decode(errors='ignore')}-{digest}"
    return folder + slash + last + suffix


def _has_moved(row: Row, source: Source) -> bool:
    return row.stamp == source.stamp and not (row.source and Path(row.source).exists())


def _parse(line: bytes) -> Row | None:
    with suppress(ValueError):  # pydantic's own parser refuses names that are not Unicode
        return Row.model_validate(json.loads(line))
    return None


def _line(row: Json) -> bytes:
    return json.dumps(row).encode() + b"\n"


def _read_record(out: Path) -> _Record | None:
    try:
        return _Record.model_validate(json.loads((out / RECORD).read_bytes()))
    except FileNotFoundError:
        return None
    except ValueError:
        raise _not_ours(out / RECORD) from None


def _not_ours(path: Path) -> OutputError:
    return OutputError(
        f"{path} is not as `houghnet predict` wrote it, and would be overwritten:"
        " move it, or choose another folder"
    )
