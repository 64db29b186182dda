"""`houghnet predict`: files, folders and clips to results on disk, in a run that can be resumed."""

import json
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from houghnet.inference.detector import Detector
from houghnet.inference.options import Options
from houghnet.inference.postprocess.coco import coco_results
from houghnet.inference.preprocess import images
from houghnet.inference.replies import Detection
from houghnet.inference.threads import threaded_map
from houghnet.inference.trace import Trace
from houghnet.inference.translator import Translator
from houghnet.inference.video import clips
from houghnet.models.errors import InputError
from houghnet.models.files import write_atomically

RESULTS, FAILURES, SETTINGS, COCO = "results.jsonl", "failures.jsonl", "predict.json", "coco.json"
VOTE_MAPS = 5


@dataclass(frozen=True)
class Source:
    path: Path
    name: str
    """Unique in a run, and a relative path: outputs are named after it."""

    @property
    def is_clip(self) -> bool:
        return self.path.suffix.lower() in clips.SUFFIXES

    @property
    def stamp(self) -> str:
        """Changes when the file does."""
        if not self.path.exists():
            return "missing"
        status = self.path.stat()
        return f"{status.st_size}-{status.st_mtime_ns}"


def find_sources(paths: Sequence[Path], out: Path) -> list[Source]:
    found: dict[Path, str] = {}
    for path in paths:
        if not path.exists():
            raise InputError(f"{path} does not exist")
        if path.is_dir():
            for file in images.find_files(path, images.SUFFIXES | clips.SUFFIXES):
                found[Path(os.path.abspath(file))] = file.relative_to(path).as_posix()
        else:
            found[Path(os.path.abspath(path))] = path.name
    drawn = out.resolve() / "drawn"
    found = {path: name for path, name in found.items() if not path.resolve().is_relative_to(drawn)}
    if not found:
        raise InputError(f"there are no images or videos in {', '.join(map(str, paths))}")
    if max(Counter(found.values()).values()) > 1:  # a/1.jpg and b/1.jpg
        root = os.path.commonpath(list(found))
        found = {path: path.relative_to(root).as_posix() for path in found}
    return [Source(path, name) for path, name in found.items()]


def translate(
    translator: Translator,
    out: Path,
    sources: list[Source],
    advance: Callable[[Source, float], None],
) -> dict[str, str]:
    """A generator's photo of each label map. Returns each failure's cause by name."""
    failures = {}
    for source in sources:
        (file := out / "drawn" / f"{source.name}.png").parent.mkdir(parents=True, exist_ok=True)
        try:
            translator(source.path).save(file)
        except InputError as error:
            failures[source.name] = str(error)
        advance(source, 1)
    return _listed(failures, out)


def _listed(failures: dict[str, str], out: Path) -> dict[str, str]:
    lines = (json.dumps({"file": name, "error": cause}) + "\n" for name, cause in failures.items())
    write_atomically(out / FAILURES, "".join(lines).encode())
    return failures


@dataclass
class Prediction:
    """One output folder. A line in its results is written only when that file is wholly done."""

    detector: Detector
    options: Options
    out: Path
    draw: bool = True
    every: int = 1

    def run(
        self, sources: list[Source], advance: Callable[[Source, float], None]
    ) -> dict[str, str]:
        """Do what is not done yet, and return each failure's cause by name."""
        self.options.check(self.detector.card)
        done = self._resume(sources)
        for source in sources:
            if source.name in done:
                advance(source, 1)
        stills = [s for s in sources if s.name not in done and not s.is_clip]
        videos = [s for s in sources if s.name not in done and s.is_clip]
        failures = {}
        with (self.out / RESULTS).open("a", encoding="utf-8", buffering=1) as results:
            for source, row in self._rows(stills, videos, advance):
                if isinstance(row, InputError):
                    failures[source.name] = str(row)
                else:
                    results.write(json.dumps({"file": source.name} | row) + "\n")
                advance(source, 1)
        return _listed(failures, self.out)

    def write_coco(self) -> None:
        """An image's id is its file's number if it has one, as in COCO, and else its name."""
        rows = []
        for row in self._done():
            stem = Path(row["file"]).stem
            image_id = int(stem) if stem.isdecimal() and "/" not in row["file"] else row["file"]
            rows += coco_results(image_id, map(Detection.model_validate, row.get("detections", [])))
        write_atomically(self.out / COCO, json.dumps(rows).encode())

    def _rows(
        self, stills: list[Source], videos: list[Source], advance: Callable[[Source, float], None]
    ) -> Iterator[tuple[Source, dict[str, Any] | InputError]]:
        def attempt(source: Source) -> tuple[Source, dict[str, Any] | InputError]:
            stamp = source.stamp
            try:
                row = self._clip(source, advance) if source.is_clip else self._still(source)
            except InputError as error:
                return source, error
            return source, {"stamp": stamp} | row

        yield from threaded_map(attempt, stills, 2 * self.detector.runtime.capacity)
        yield from map(attempt, videos)

    def _still(self, source: Source) -> dict[str, Any]:
        result = self.detector.detect(source.path, (), self.options, Trace())
        if self.draw:
            result.draw().save(self._output("drawn", source, ".jpg"), quality=90)
        if result.explanation and result.explanation.voted:
            for number in range(min(len(result.detections), VOTE_MAPS)):
                result.vote_map(number).save(self._output("drawn", source, f".votes{number}.jpg"))
        return result.model_dump(mode="json", exclude_none=True, exclude={"timing_ms"})

    def _clip(self, source: Source, advance: Callable[[Source, float], None]) -> dict[str, Any]:
        lines, frames = self._output("clips", source, ".jsonl"), 0
        options = self.options.model_copy(update={"explain": False})
        with ExitStack() as stack:
            clip = clips.Clip(stack.enter_context(images.open_file(source.path)))
            results = stack.enter_context(lines.open("w", encoding="utf-8"))
            writer = None
            if self.draw:
                writer = clips.ClipWriter(
                    self._output("drawn", source, ".mp4"), clip.rate / self.every
                )
                stack.callback(writer.close)
            for frame, result in clips.detect_clip(
                self.detector, clip, options, self.every, Trace()
            ):
                results.write(clips.frame_line(frame, result))
                if writer:
                    writer.add(result.draw())
                frames += 1
                advance(source, min(frame.number / (clip.length or 1e9), 0.99))
        return {"frames": frames, "results": lines.relative_to(self.out).as_posix()}

    def _output(self, kind: str, source: Source, suffix: str) -> Path:
        path = self.out / kind / (source.name + suffix)
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def _resume(self, sources: list[Source]) -> set[str]:
        """Keep the rows whose files have not changed, and return their names."""
        settings = {
            "model": self.detector.name.model_dump(),
            "options": self.options.model_dump(mode="json"),
            "draw": self.draw,
            "every": self.every,
        }
        file = self.out / SETTINGS
        earlier = json.loads(file.read_bytes()) if file.exists() else None
        if (
            earlier != settings
            and (self.out / RESULTS).exists()
            and (self.out / RESULTS).stat().st_size
        ):
            raise InputError(
                f"{self.out} holds results of another model or other options: choose a new folder"
            )
        self.out.mkdir(parents=True, exist_ok=True)
        write_atomically(file, json.dumps(settings, indent=1).encode())
        stamps = {source.name: source.stamp for source in sources}
        names, lines = set(), []
        for row in self._done():
            if stamps.get(row["file"], row["stamp"]) == row["stamp"]:
                names.add(row["file"])
                lines.append(json.dumps(row) + "\n")
        write_atomically(self.out / RESULTS, "".join(lines).encode())
        return names

    def _done(self) -> Iterator[dict[str, Any]]:
        if (self.out / RESULTS).exists():
            with (self.out / RESULTS).open(encoding="utf-8") as results:
                yield from (json.loads(line) for line in results if line.endswith("\n"))
