"""`houghnet predict`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from houghnet.cli.shared import (
    Augment,
    Classes,
    DeviceOption,
    Model,
    PrecisionOption,
    Size,
    Threshold,
    Tile,
)
from houghnet.models.files import exit_on_sigterm
from houghnet.models.spec.names import DEFAULT_MODEL
from houghnet.terminal import console, progress


def predict(
    sources: Annotated[
        list[str],
        Argument(
            help="Images, videos and folders. Or one RTSP or MJPEG address, or camera number."
        ),
    ],
    out: Annotated[Path, Option(help="Run the same command again to resume.")],
    model: Model = DEFAULT_MODEL,
    tasks: Annotated[str, Option(help="Any of boxes,masks,keypoints,boxes3d.")] = "boxes",
    threshold: Threshold = None,
    max_detections: int = 100,
    classes: Classes = "",
    size: Size = None,
    tile: Tile = False,
    augment: Augment = "none",
    camera: Annotated[str | None, Option(help="For boxes3d: 12 or 9 numbers, by rows.")] = None,
    every: Annotated[int, Option(min=1, help="Keep each Nth frame of a video.")] = 1,
    draw: Annotated[bool, Option(help="Save drawn pictures and videos.")] = True,
    votes: Annotated[bool, Option(help="Save each image's 5 best detections' vote maps.")] = False,
    against: Annotated[str | None, Option(help="Vote maps of why it is not this label.")] = None,
    label: Annotated[str | None, Option(help="With --box: a vote map of this miss.")] = None,
    box: Annotated[str | None, Option(help="With --label: x1,y1,x2,y2.")] = None,
    crops: Annotated[bool, Option(help="Save each detection's part of its photo.")] = False,
    format: Annotated[
        list[str] | None, Option(help="Any of coco,csv,mot,yolo, beside results.jsonl.")
    ] = None,
    device: DeviceOption = "auto",
    precision: PrecisionOption = None,
) -> None:
    """Detect in files, folders and videos. Unreadable files are listed, and the exit code is 1.

    A generator turns label maps into photos.
    """
    from houghnet.inference import Detector, Translator
    from houghnet.inference.options import Options
    from houghnet.inference.predict.formats import choose_formats
    from houghnet.inference.predict.live import find_live, record
    from houghnet.inference.predict.output import FAILURES, output_folders
    from houghnet.inference.predict.run import Run
    from houghnet.inference.predict.sources import Source, find_sources
    from houghnet.inference.result import Question
    from houghnet.models.spec.card import Card, find_card

    question = Question(against=against, label=label, box=box)
    asked = question if any(value is not None for value in question.values()) else None
    chosen = {"tasks": tasks, "threshold": threshold, "max_detections": max_detections}
    chosen |= {"classes": classes, "size": size, "tile": tile, "explain": votes or bool(asked)}
    options = Options.parse(chosen | {"augment": augment, "camera": camera})
    formats = choose_formats(format or (), options)
    # An exception lets unfinished files be removed, as after Ctrl-C.
    exit_on_sigterm()
    say = console(stderr=True).print
    if live := find_live(sources, say):
        record(live, out, Detector(model, device, precision), options, formats, draw, every, say)
        return
    files = find_sources(list(map(Path, sources)), skipped=output_folders(out))
    detects = Card.read(find_card(model)).tasks
    loaded = Detector(model, device, precision) if detects else Translator(model, device)
    with progress() as bars:
        bar, shares = bars.add_task("Predicting", total=len(files)), dict[Source, float]()

        def advance(source: Source, share: float) -> None:
            bars.advance(bar, share - shares.get(source, 0))
            shares[source] = share

        run = Run(files, out, bars.console.print, advance)
        if isinstance(loaded, Detector):
            failures = run.detect(
                loaded, options, formats, draw=draw, crops=crops, every=every, question=asked
            )
        else:
            failures = run.translate(loaded)
    for source, cause in failures.items():
        bars.console.print(f"{source.name}: {cause}")
    bars.console.print(f"{len(files) - len(failures)} of {len(files)} files are done, in {out}")
    if failures:
        bars.console.print(f"The others are listed in {out / FAILURES}")
        raise Exit(1)
