import os
import platform
from pathlib import Path

import typer

from benchmarks import pictures
from benchmarks.quality import accuracy, fields, hosts, tracking, tradeoff, uoi, video, voters
from benchmarks.speed import (
    clips,
    features,
    lists,
    live,
    operators,
    overhead,
    stress,
    throughput,
    training,
)

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (
    throughput.throughput,
    lists.lists,
    features.features,
    features.folders,
    clips.clips,
    live.live,
    training.training,
    overhead.overhead,
    operators.paper,
    operators.voting,
    operators.grouping,
    stress.stress,
    tradeoff.tradeoff,
    accuracy.accuracy,
    video.video,
    tracking.tracking,
    voters.voters,
    pictures.pictures,
    fields.fields,
    fields.compare,
    uoi.union,
    uoi.crowd,
    hosts.hosts,
):
    app.command()(command)


@app.callback()
def hardware() -> None:
    """Speed and accuracy, side by side."""
    info = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    names = [line.split(": ")[1] for line in info.splitlines() if line.startswith("model name")]
    flags = [flag for flag in ("avx2", "avx512f", "avx512_vnni", "avx512_bf16") if flag in info]
    print(f"{names[0] if names else platform.processor()}, {os.cpu_count()} cores,", *flags)


app()
