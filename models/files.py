"""Hashing a file, and writes that either happen whole or leave the old file as it was."""

import hashlib
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_atomically(path: Path, data: bytes) -> None:
    with atomic_file(path) as file:
        file.write(data)


@contextmanager
def atomic_file(path: Path) -> Iterator[IO[bytes]]:
    """A hidden file, which replaces `path` if the block ends without an exception."""
    partial = path.with_name(f".{path.name[:40]}.{os.getpid()}.{threading.get_ident()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def exit_on_sigterm() -> None:
    """Make SIGTERM unwind the main thread, so that partial files and scratch folders go."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
