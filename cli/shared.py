"""Options that several commands have."""

from pathlib import Path
from typing import Annotated

from typer import Option

from houghnet.models.spec import names
from houghnet.models.spec.names import Device, Precision

Model = Annotated[str, Option(help="A shipped name, a bundle or a checkpoint.")]
DeviceOption = Annotated[Device, Option(help="auto takes a GPU if there is one.")]
PrecisionOption = Annotated[
    Precision | None,
    Option(help="For a model that is not yet a bundle. By default int8 on a CPU, fp16 on a GPU."),
]
Augment = Annotated[names.Augment, Option(help="Also run mirrored, or at other scales.")]
Data = Annotated[
    Path, Option(help="A labelling tool's export, as a file or a folder: COCO, YOLO, VOC and more.")
]
Size = Annotated[int | None, Option(help="The long side of the network's input.")]
Threshold = Annotated[float | None, Option(help="By default, the model's best-F1 value.")]
Classes = Annotated[str, Option(help="A comma list of the labels to keep.")]
Tile = Annotated[bool, Option(help="Also run on tiles, for small objects in large photos.")]
