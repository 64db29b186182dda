"""`houghnet data`."""

from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option, Typer

from houghnet.models.errors import DataError, HoughNetError
from houghnet.terminal import console, progress

if TYPE_CHECKING:
    from houghnet.training.data.check import Check
    from houghnet.training.data.dataset import Dataset

app = Typer(help="Look at a data set.", no_args_is_help=True)
SHEET, SHEET_IMAGES = "labels.jpg", 16


@app.command()
def check(
    path: Annotated[Path | None, Argument(help="The data set, as for `train --data`.")] = None,
    data: Annotated[Path | None, Option(help="The same, as an option.")] = None,
    out: Annotated[
        Path | None,
        Option(help="The folder for the contact sheet: data-check, or none with --json."),
    ] = None,
    json: Annotated[bool, Option("--json", help="Print JSON, not tables.")] = False,
) -> None:
    """Counts, class balance, drawn labels, leaks between splits and every bad row."""
    from houghnet.training.data.check import check

    if (source := path or data) is None:
        raise HoughNetError("name a data set: houghnet data check PATH")
    try:
        with progress(disable=json) as bars:
            result = check(
                source, lambda items, total: bars.track(items, total, description="Decoding")
            )
    except DataError as error:
        if json:
            empty: dict[str, object] = {
                "splits": {},
                "classes": [],
                "balance": {},
                "tasks": [],
                "notes": [],
            }
            print(dumps(empty | {"errors": [str(error)]}))
        raise
    if out or not json:
        draw(result.splits["train"], out := out or Path("data-check"))
    if json:
        print(dumps(result.to_json()))
    else:
        show(result)
        console().print(f"{len(result.audit.errors)} errors. The labels are drawn in {out}/{SHEET}")
    raise Exit(bool(result.audit.errors))


def draw(data: Dataset, out: Path) -> None:
    from houghnet.training.evaluation.pictures import contact_sheet, labels_of

    spread = data.samples[:: max(1, len(data.samples) // SHEET_IMAGES)][:SHEET_IMAGES]
    out.mkdir(parents=True, exist_ok=True)
    contact_sheet(data, [(s, labels_of(s, data), s.path.name) for s in spread]).save(out / SHEET)


def show(result: Check) -> None:
    from rich.table import Table

    counts = [result.counts(split) for split in result.splits]
    balances = [result.balance(split) for split in result.splits]
    totals, classes = Table("", *result.splits, box=None), Table("class", *result.splits, box=None)
    for name in counts[0]:
        totals.add_row(name, *(str(count[name]) for count in counts))
    for category in sorted(result.splits["train"].categories, key=lambda c: -balances[0][c.id]):
        classes.add_row(category.name, *(str(balance[category.id]) for balance in balances))
    console().print(totals, "", classes, "")
    if "val" not in result.splits:
        console().print("There is no validation split: training will hold one out.")
    for kind, lines in (("note", result.audit.notes), ("error", result.audit.errors)):
        for line in lines:
            print(f"{kind}: {line}")


@app.command()
def sample(
    out: Annotated[Path, Option(help="The new COCO file. Images are not copied.")],
    images: Annotated[int, Option(min=1, help="How many to keep.")],
    path: Annotated[Path | None, Argument(help="A COCO file.")] = None,
    data: Annotated[Path | None, Option(help="The same, as an option.")] = None,
    seed: Annotated[int, Option(min=0)] = 0,
) -> None:
    """A subset that keeps the proportions of classes and of object sizes, like COCO minitrain."""
    from houghnet.training.data.sampling import write_subset

    if (source := path or data) is None:
        raise HoughNetError("name a data set: houghnet data sample PATH")
    error = write_subset(source, out, images, seed)
    console().print(f"Wrote {out}. Its counts by class and size are {error:.1%} out of proportion")
