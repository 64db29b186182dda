"""Checkpoint to bundle. Nothing is left at the destination unless it has been verified."""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from houghnet.inference.runtime.bundle import BESIDE_CHECKPOINT, CALIBRATION, MANIFEST, Bundle, seal
from houghnet.inference.runtime.devices import choose_device, default_precision, open_runtime
from houghnet.inference.runtime.prebuilt import assemble, is_prebuilt
from houghnet.inference.runtime.reference import check_reference
from houghnet.models.errors import ModelError
from houghnet.models.extras import extras_named
from houghnet.models.spec.card import find_card
from houghnet.models.spec.names import Precision


def export(
    model: str | Path, out: Path, precision: Precision, report: Callable[[str], None] = print
) -> Bundle:
    """Write a bundle to `out`, replacing an older one. `report` is told of each step."""
    card = find_card(model)
    if card.with_name(MANIFEST).exists():
        raise ModelError(f"{model} is already a bundle: export the checkpoint that it came from")
    if out.exists() and not (out / MANIFEST).exists() and (out.is_file() or any(out.iterdir())):
        raise ModelError(f"{out} holds something other than a bundle: choose a new folder")
    if precision == "int8" and not card.with_name(CALIBRATION).exists():
        raise ModelError(
            f"int8 needs {card.with_name(CALIBRATION)}, which only some training runs write"
        )
    traced = None
    if not is_prebuilt(card):
        with extras_named(ModelError):
            from houghnet.export.checkpoints import trace_checkpoint

        traced = trace_checkpoint(model, report)
    out.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=out.parent, prefix=".export-") as scratch:
        draft = Path(scratch)
        if traced:
            traced.write(card, draft, precision)
            seal(draft, card, precision)
        else:
            assemble(card, draft, precision)
        report("Checking the graphs against the checkpoint")
        verify(draft)
        _publish(draft, out)
    return Bundle.read(out)


def verify(folder: Path) -> None:
    bundle = Bundle.read(folder)
    check_reference(bundle, open_runtime(bundle, "cpu").sessions)


def export_beside(checkpoint: Path, report: Callable[[str], None]) -> Bundle:
    """The bundle that this machine would serve, in the checkpoint's own folder."""
    precision = default_precision(checkpoint, choose_device("auto"))
    return export(checkpoint, checkpoint / BESIDE_CHECKPOINT, precision, report)


def _publish(draft: Path, out: Path) -> None:
    """Replace only a bundle's own files, and the manifest last: until then, readers refuse it."""
    out.mkdir(exist_ok=True)
    for file in sorted(draft.iterdir(), key=lambda file: file.name == MANIFEST):
        file.chmod(0o644)
        file.replace(out / file.name)
