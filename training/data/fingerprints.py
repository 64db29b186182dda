"""Recognise an image again after it has been resized or saved in another format."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from houghnet.inference.preprocess.geometry import resize
from houghnet.inference.preprocess.images import Pixels

SAME = 12
"""Two fingerprints of one image differ in at most this many of their 128 bits."""


def fingerprint(pixels: Pixels) -> str:
    """The signs of the lowest spatial frequencies, in hexadecimal."""
    grey = resize(pixels, 32, 32).mean(axis=2)
    low = cv2.dct(grey)[:12, :12].ravel()[1:129]
    return np.packbits(low > np.median(low)).tobytes().hex()


def twins(ours: Sequence[str], theirs: Sequence[str]) -> dict[int, int]:
    """For each of `ours` that shows the same as one of `theirs`: both indices."""
    found = {}
    high, low = _words(theirs).T.copy()
    for index, words in enumerate(_words(ours) if theirs else ()):
        distances = np.bitwise_count(high ^ words[0]) + np.bitwise_count(low ^ words[1])
        if distances.min() <= SAME:
            found[index] = int(distances.argmin())
    return found


def to_table(rows: Iterable[tuple[str, ...]]) -> bytes:
    """A model's images: lines of a fingerprint, `train` or `val`, and the image's id."""
    return "".join("\t".join(row) + "\n" for row in rows).encode()


def read_table(path: Path) -> list[tuple[str, ...]]:
    lines = path.read_text("utf-8").splitlines() if path.exists() else []
    return [tuple(line.split("\t")) for line in lines]


def _words(fingerprints: Sequence[str]) -> NDArray[np.uint64]:
    return np.frombuffer(bytes.fromhex("".join(fingerprints)), np.uint64).reshape(-1, 2)
