"""Photos, clips and small helpers that many tests use."""

import io
import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import av
import numpy as np
import pytest
from PIL import Image

from houghnet.models.files import file_digest

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"
COFFEE, CAT = (ROOT / "service" / "page" / name for name in ("coffee.jpg", "cat.jpg"))
ASTRONAUT = ROOT / "export" / "astronaut.jpg"

needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs the reference data")
slow, thorough = pytest.mark.slow, pytest.mark.thorough
needs_gpu = pytest.mark.skipif(not Path("/dev/nvidiactl").exists(), reason="needs a GPU")
needs_no_gpu = pytest.mark.skipif(Path("/dev/nvidiactl").exists(), reason="this machine has a GPU")


def houghnet(*arguments, **options):
    command = [sys.executable, "-m", "houghnet.cli", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


def rehash(bundle):
    """Make a bundle's manifest agree with its edited files."""
    manifest = json.loads((bundle / "bundle.json").read_text())
    manifest["files"] = {name: file_digest(bundle / name) for name in manifest["files"]}
    (bundle / "bundle.json").write_text(json.dumps(manifest))


def encoded(image, file_format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, file_format, **options)
    return buffer.getvalue()


def stored_with_orientation(image, orientation, file_format="PNG"):
    """A file whose pixels are turned, and whose EXIF turns them back."""
    turn = Image.Transpose
    undo = [None, turn.FLIP_LEFT_RIGHT, turn.ROTATE_180, turn.FLIP_TOP_BOTTOM, turn.TRANSPOSE]
    undo += [turn.ROTATE_90, turn.TRANSVERSE, turn.ROTATE_270]
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = image if orientation == 1 else image.transpose(undo[orientation - 1])
    return encoded(stored, file_format, exif=exif, lossless=True)


def panning(path, count, step=4):
    """Frames of a camera that slides over a photo."""
    image = Image.open(path)
    return [
        image.crop((i * step, 0, image.width - (count - i) * step, image.height))
        for i in range(count)
    ]


def clip(
    frames,
    *,
    container="mp4",
    codec="libx264",
    rotation=0,
    mirrored=False,
    pixel_aspect=None,
    start=0,
    silence=0,
    streamable=False,
):
    """At 10 frames a second, from `start` seconds, with `silence` seconds of sound."""
    options = {"movflags": "faststart"} if streamable and container == "mp4" else {}
    with TemporaryDirectory() as folder:
        with av.open(path := Path(folder) / "clip", "w", container, options) as file:
            video = file.add_stream(codec, 10)
            video.cctx.width, video.cctx.height = frames[0].size
            if rotation or mirrored:
                video.set_display_rotation(rotation, hflip=mirrored)
            if pixel_aspect:
                video.cctx.sample_aspect_ratio = pixel_aspect
            if silence:
                audio, samples = file.add_stream("aac", 8000), np.zeros((1, 8000 * silence), "f")
                sound = av.AudioFrame.from_ndarray(samples, "fltp", "mono")
                sound.sample_rate, sound.pts = 8000, 0
                file.mux(audio.encode(sound) + audio.encode(None))
            for number, picture in enumerate(frames):
                frame = av.VideoFrame.from_ndarray(np.asarray(picture))
                frame.pts = 10 * start + number
                file.mux(video.encode(frame))
            file.mux(video.encode(None))
        return path.read_bytes()


def box_iou(a, b):
    shared = np.prod((np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])).clip(0))
    return shared / (
        np.prod(np.subtract(a[2:], a[:2])) + np.prod(np.subtract(b[2:], b[:2])) - shared
    )


def essence(detections):
    """Detections, as JSON or as objects, without their ids and float32's last digits."""
    rows = []
    for own in detections:
        row = dict(own) if isinstance(own, dict) else own.model_dump(mode="json", exclude_none=True)
        row |= {"score": _Near(row["score"], 1e-4), "box": _Near(row["box"], 0.05)}
        rows.append(
            {
                key: value
                for key, value in row.items()
                if key not in ("id", "votes_url", "pose_score")
            }
        )
    return rows


@dataclass
class _Near:
    """Like pytest.approx, but both sides of a comparison may be one."""

    value: object
    tolerance: float

    def __eq__(self, other):
        return np.allclose(self.value, other.value, rtol=0, atol=self.tolerance)
