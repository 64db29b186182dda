"""The commands, and how errors reach the user."""

import os
import sys

import typer

from houghnet.cli import analyze, data, evaluate, export, importing, label, predict, serve, train
from houghnet.models.errors import HoughNetError
from houghnet.models.extras import extras_named

app = typer.Typer(
    help="Detection that can show why it saw what it saw.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(serve.serve)
app.command()(predict.predict)
app.command()(label.label)
app.command()(train.train)
app.command("eval")(evaluate.evaluate)
app.command()(export.export)
app.command("import")(importing.import_checkpoint)
app.command()(analyze.analyze)
app.add_typer(data.app, name="data")


def main() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        with extras_named(HoughNetError):
            app(prog_name="houghnet")
    except (HoughNetError, OSError) as error:  # a full disk, or a folder that is not ours
        sys.exit(f"error: {error}")
