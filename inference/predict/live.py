"""What a run writes for a live source. Every file grows as the frames come."""

import re
import signal
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from datetime import datetime
from fractions import Fraction
from itertools import chain
from pathlib import Path

from houghnet.inference.detector import Detector
from houghnet.inference.options import Options
from houghnet.inference.postprocess.tables import csv_bytes
from houghnet.inference.predict.formats import CSV_COLUMNS, FORMATS, LIVE, MOT, Format, csv_rows
from houghnet.inference.predict.output import OutputFolder, run_settings
from houghnet.inference.predict.sources import Source
from houghnet.inference.replies import FrameReply
from houghnet.inference.video.live import LiveSource, is_live
from houghnet.inference.video.pipeline import detect_live
from houghnet.inference.video.rows import frame_reply, json_line, mot_lines
from houghnet.inference.video.streams import DEFAULT_RATE
from houghnet.inference.video.writer import ClipWriter
from houghnet.models.errors import InputError


def find_live(sources: Sequence[str], say: Callable[[str], None]) -> LiveSource | None:
    """The live source among a command's arguments. A folder named by a number is a folder."""
    live = [s for s in sources if is_live(s) and not (s.isdecimal() and Path(s).exists())]
    if live and len(sources) > 1:
        raise InputError("a live source never ends, so give it alone: one command for each")
    return LiveSource(live[0], say) if live else None


def record(
    source: LiveSource,
    out: Path,
    detector: Detector,
    options: Options,
    formats: Sequence[Format],
    draw: bool,
    every: int,
    say: Callable[[str], None],
) -> None:
    """Until SIGINT or SIGTERM, which end it between two frames, so that every file is whole."""
    if not all(chosen in (FORMATS[name] for name in ("jsonl", "csv", "mot")) for chosen in formats):
        raise InputError("the formats for a live source are csv and mot")
    settings = run_settings(detector, options, draw, every)
    results = detect_live(detector, source, options.model_copy(update={"explain": False}), every)
    with ExitStack() as stack:
        folder = stack.enter_context(OutputFolder.open(out, settings, say))
        first = next(stack.enter_context(closing(results)))
        for number in (signal.SIGINT, signal.SIGTERM):
            stack.callback(signal.signal, number, signal.signal(number, lambda *_: source.stop()))
        started = datetime.now().astimezone()
        name = re.sub(r"[^\w.]+", "-", f"{source.name}-{started:%Y%m%d-%H%M%S}")
        recording = Source(out.absolute() / name, name)

        def start(kind: str, suffix: str, header: bytes = b"") -> Callable[[bytes], object]:
            file = stack.enter_context(folder.path(kind, recording, suffix).open("xb", buffering=0))
            file.write(header)
            return file.write

        tables: list[tuple[Callable[[bytes], object], Callable[[FrameReply], bytes]]]
        tables = [(start("clips", ".jsonl"), lambda reply: json_line(reply).encode())]
        if FORMATS["mot"] in formats:
            tables.append((start(MOT, ".txt"), lambda reply: mot_lines(reply).encode()))
        if FORMATS["csv"] in formats:
            write = start("csv", ".csv", csv_bytes([CSV_COLUMNS.split(",")]))
            tables.append((write, lambda reply: csv_bytes(csv_rows(name, reply))))
        writer = None
        if draw:
            drawn = folder.path("drawn", recording, ".mp4")
            writer = stack.enter_context(ClipWriter(drawn, Fraction(DEFAULT_RATE), live=True))

        say(f"Recording {source.name} as {name}. Ctrl-C ends it")
        frames = 0
        for frame, result in chain([first], results):
            for write, encode in tables:
                write(encode(frame_reply(frame, result)))
            if writer:
                writer.add(result.draw(), frame.time)
            frames += 1
        row = {"source": source.name, "started": started.isoformat(), "frames": frames}
        folder.add_row(recording, LIVE, row | {"results": f"clips/{name}.jsonl"})
    say(f"{frames} of {frame.number + 1} frames are done, in {out}")
