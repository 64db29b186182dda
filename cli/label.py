"""`houghnet label`."""

from functools import partial
from pathlib import Path
from typing import Annotated, Literal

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
from houghnet.models.errors import InputError
from houghnet.models.spec.names import DEFAULT_MODEL
from houghnet.terminal import progress


def label(
    photos: Annotated[list[Path], Argument(help="Images, and folders of them.")],
    out: Annotated[Path, Option(help="A new folder, which is then a valid --data.")],
    format: Literal["coco", "yolo"] = "coco",
    model: Model = DEFAULT_MODEL,
    tasks: Annotated[str, Option(help="Any of boxes,masks,keypoints.")] = "boxes",
    threshold: Threshold = None,
    max_detections: int = 1000,
    classes: Classes = "",
    size: Size = None,
    tile: Tile = False,
    augment: Augment = "none",
    device: DeviceOption = "auto",
    precision: PrecisionOption = None,
) -> None:
    """Write a model-labelled data set, to correct in a labelling tool and then train on."""
    from houghnet.inference import Detector
    from houghnet.inference.options import Options
    from houghnet.inference.predict.labelling import check_labelling, label_photos
    from houghnet.inference.predict.sources import find_sources

    chosen = {"tasks": tasks, "threshold": threshold, "max_detections": max_detections}
    chosen |= {"classes": classes, "size": size, "tile": tile, "augment": augment}
    options = Options.parse(chosen | {"explain": False})
    check_labelling(out, format, options)
    found = find_sources(photos)
    if not (sources := [source for source in found if not source.is_clip]):
        raise InputError("there are only videos here, and a data set is made of images")
    detector = Detector(model, device, precision)
    with progress() as bars:
        advance = partial(bars.advance, bars.add_task("Labelling", total=len(sources)))
        labelled, failures = label_photos(detector, options, sources, out, format, advance)
    if videos := len(found) - len(sources):
        bars.console.print(f"{videos} videos are left out")
    for source, cause in failures.items():
        bars.console.print(f"{source.name} is left out: {cause}")
    objects = sum(len(image.detections) for image in labelled.images)
    bars.console.print(f"Labelled {objects} objects in {len(labelled.images)} images, in {out}")
    if failures:
        raise Exit(1)
