"""`houghnet import`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from houghnet.models.errors import ModelError
from houghnet.models.files import exit_on_sigterm
from houghnet.terminal import console


def import_checkpoint(
    file: Annotated[Path, Argument(help="A .pth file of HoughNet's authors.")],
    out: Annotated[Path, Option(help="A new folder, which is then a model.")],
    preset: Annotated[str | None, Option(help="By default, the file's name.")] = None,
    layout: Annotated[
        Literal["region-major", "class-major"] | None,
        Option(help="By default the preset's. The authors' current code saves class-major."),
    ] = None,
    calibrate: Annotated[
        Path | None, Option(help="A folder of typical photos, so that CPUs can run int8.")
    ] = None,
) -> None:
    """Turn one of the paper's checkpoints into a model that serves, with vote maps."""
    from houghnet.export.bundling import export_beside
    from houghnet.export.importer import convert
    from houghnet.export.presets import presets
    from houghnet.models.checkpoint import save_checkpoint
    from houghnet.training.calibration import calibrate_backbone, photos_in, save_calibration

    exit_on_sigterm()
    known, say = presets(), console(stderr=True).print
    if (name := preset or file.stem) not in known:
        raise ModelError(f"there is no preset {name}. Give --preset one of: {', '.join(known)}")
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise ModelError(f"{out} is not empty: choose a new folder")
    chosen = known[name]._replace(class_major=layout == "class-major") if layout else known[name]
    network = convert(file, chosen)
    if calibrate:
        if not network.backbone.quantisable:
            raise ModelError(f"{name} does not run in int8: leave out --calibrate")
        say("Calibrating")
        ranges = calibrate_backbone(network.backbone, photos_in(calibrate, network.card))
        out.mkdir(parents=True, exist_ok=True)
        save_calibration(ranges, out)
    save_checkpoint(network, out)
    export_beside(out, say)
    say(f"Next: houghnet serve --model {out}")
