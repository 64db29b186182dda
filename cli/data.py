"""`houghnet data`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, Typer

from houghnet.models.errors import HoughNetError
from houghnet.terminal import console, progress

app = Typer(help="Look at a data set.", no_args_is_help=True)
SHEET_IMAGES = 16


@app.command()
def check(
    path: Annotated[Path | None, Argument(help="The data set, as for `train --data`.")] = None,
    data: Annotated[Path | None, Option(help="The same, as an option.")] = None,
    out: Annotated[Path, Option(help="The folder for the contact sheet.")] = Path("data-check"),
) -> None:
    """Counts, class balance, drawn labels, leaks between splits and every bad row."""
    from rich.table import Table

    from houghnet.training.data.check import check
    from houghnet.training.evaluation.pictures import contact_sheet, labels_of

    if (source := path or data) is None:
        raise HoughNetError("name a data set: houghnet data check PATH")
    with progress() as bars:
        result = check(
            source, lambda items, total: bars.track(items, total, description="Decoding")
        )
    say, train = console().print, result.splits["train"]

    counts = [result.counts(split) for split in result.splits]
    balances = [result.balance(split) for split in result.splits]
    totals, classes = Table("", *result.splits, box=None), Table("class", *result.splits, box=None)
    for name in counts[0]:
        totals.add_row(name, *(str(own[name]) for own in counts))
    for category in sorted(train.categories, key=lambda category: -balances[0][category.id]):
        classes.add_row(category.name, *(str(own[category.id]) for own in balances))
    say(totals, "", classes, "")
    if "val" not in result.splits:
        say("There is no validation split: training will hold one out.")

    spread = train.samples[:: max(1, len(train.samples) // SHEET_IMAGES)][:SHEET_IMAGES]
    out.mkdir(parents=True, exist_ok=True)
    contact_sheet(train, [(s, labels_of(s, train), s.path.name) for s in spread]).save(
        out / "labels.jpg"
    )
    for kind, lines in (("note", result.audit.notes), ("error", result.audit.errors)):
        for line in lines:
            print(f"{kind}: {line}")
    say(f"{len(result.audit.errors)} errors. The labels are drawn in {out / 'labels.jpg'}")
    raise Exit(bool(result.audit.errors))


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
