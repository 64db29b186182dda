"""Fine-tuning as users run it: the whole command, and one step of each stage."""

import struct
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from tensorboardX.proto.event_pb2 import Event

from benchmarks.common import milliseconds, reported
from tests.support import houghnet


def training(data: Path, recipe: str | None = None) -> None:
    """`houghnet train`, with export and the report. Step times come from its TensorBoard logs."""
    with TemporaryDirectory() as scratch:
        run = Path(scratch) / "run"
        options = ["--data", data, "--out", run, *(["--recipe", recipe] if recipe else [])]
        minutes = milliseconds(lambda: houghnet("train", *options).check_returncode()) / 60_000
        print(f"{minutes:.1f} min in all")
        for log in sorted((run / "tensorboard").iterdir()):
            times = {}
            for event in _events(log):
                for value in event.summary.value:
                    stage = value.tag.partition("/")[0]
                    times.setdefault(event.step, event.wall_time)
            step = 1000 * np.median(np.diff(sorted(times.values())))
            print(f"{stage}: {max(times)} steps of {step:.0f} ms")
        for task, figures in reported(run).items():
            print(f"{task}: {figures}")


def _events(log: Path) -> Iterator[Event]:
    """A record is its length, a checksum, its bytes and another checksum."""
    with log.open("rb") as file:
        while header := file.read(12):
            yield Event.FromString(file.read(struct.unpack("<QI", header)[0] + 4)[:-4])
