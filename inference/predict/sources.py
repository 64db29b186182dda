"""The files of a run, and the names that their results go under."""

import os
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, count
from pathlib import Path

from houghnet.inference.preprocess import images
from houghnet.inference.video import clips
from houghnet.models.errors import InputError


@dataclass(frozen=True)
class Source:
    path: Path
    """Absolute."""
    name: str
    """Unique in an output folder, and a relative path: outputs are named after it."""

    @cached_property
    def is_clip(self) -> bool:
        """By its suffix, or else by its content, as the server decides."""
        suffix = self.path.suffix.lower()
        if suffix in clips.SUFFIXES | images.SUFFIXES:
            return suffix in clips.SUFFIXES
        with suppress(InputError, OSError):
            images.upright_size(self.path)  # first, as FFmpeg would open HEIC and AVIF too
            return False
        with suppress(InputError), images.open_file(self.path) as file:
            clips.Clip(file)
            return True
        return False

    @property
    def location(self) -> str:
        """The same for one file, whichever linked folder it is reached through."""
        return str(self.path.parent.resolve() / self.path.name)

    @property
    def stamp(self) -> str:
        """Changes when the file does."""
        if not self.path.exists():
            return "missing"
        status = self.path.stat()
        return f"{status.st_size}-{status.st_mtime_ns}"


def find_sources(paths: Sequence[Path], skipped: Collection[Path] = ()) -> list[Source]:
    """The images and clips in `paths`. A search of a folder leaves out the folders `skipped`."""
    found: dict[str, Source] = {}
    skipped = {folder.resolve() for folder in skipped}
    for path in paths:
        if not path.exists():
            raise InputError(f"{path} does not exist")
        names = {path: path.name}
        if path.is_dir():
            files = images.find_files(path, images.SUFFIXES | clips.SUFFIXES)
            names = {
                file: file.relative_to(path).as_posix()
                for file in files
                if skipped.isdisjoint(file.resolve().parents)
            }
        for file, name in names.items():
            source = Source(Path(os.path.abspath(file)), name)
            found.setdefault(source.location, source)
    sources = list(found.values())
    if not sources:
        raise InputError(f"there are no images or videos in {', '.join(map(str, paths))}")
    if len({source.name for source in sources}) < len(sources):  # a/1.jpg and b/1.jpg
        root = os.path.commonpath([source.path for source in sources])
        return [replace(s, name=s.path.relative_to(root).as_posix()) for s in sources]
    return sources


def rename_apart(sources: list[Source], taken: Collection[str]) -> list[Source]:
    """If a name is taken, put all under their folder's name: `day2/`, or else `day2-2/`."""
    taken = {name.casefold() for name in taken}  # as macOS and Windows compare names
    if taken.isdisjoint(source.name.casefold() for source in sources):
        return sources
    folders = [s.path.parents[s.name.count("/")].name or "root" for s in sources]
    suffixes = chain([""], (f"-{number}" for number in count(2)))
    attempts = (
        [replace(s, name=f"{f}{suffix}/{s.name}") for s, f in zip(sources, folders, strict=True)]
        for suffix in suffixes
    )
    return next(named for named in attempts if taken.isdisjoint(s.name.casefold() for s in named))
