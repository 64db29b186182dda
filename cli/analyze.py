"""`houghnet analyze`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from houghnet.cli.shared import DeviceOption, Model, Size
from houghnet.models.errors import InputError
from houghnet.models.spec.names import DEFAULT_MODEL
from houghnet.terminal import progress


def analyze(
    images: Annotated[Path, Argument(help="A folder of photos. They need no labels.")],
    out: Annotated[Path, Option(help="The folder for votes.png and votes.csv.")] = Path("analysis"),
    model: Model = DEFAULT_MODEL,
    size: Size = None,
    device: DeviceOption = "auto",
) -> None:
    """Draw which classes vote for which."""
    import numpy as np

    from houghnet.inference import Detector
    from houghnet.inference.explain.analysis import givers, votes_between
    from houghnet.inference.postprocess.tables import csv_bytes
    from houghnet.inference.preprocess.images import find_files
    from houghnet.inference.threads import threaded_map
    from houghnet.training.evaluation.pictures import plot_vote_matrix

    if not (files := find_files(images) if images.is_dir() else []):
        raise InputError(f"{images} is not a folder of images")
    detector = Detector(model, device)
    card = detector.card
    if "spatial.weights" not in detector.bundle.voters:
        raise InputError(f"{card.name} does not detect by voting")

    def count(file: Path) -> np.ndarray:
        try:
            return votes_between(detector(file, size=size), card)
        except InputError as error:
            raise InputError(f"{file}: {error}") from None

    with progress() as bars:
        each = threaded_map(count, files, detector.runtime.capacity + 1)
        matrix = np.asarray(sum(bars.track(each, len(files), description="Counting votes")))
    if not matrix.any():
        raise InputError(f"{card.name} detects nothing in {images}")
    out.mkdir(parents=True, exist_ok=True)
    names = [category.name for category in card.categories]
    rows = ([name, *row] for name, row in zip(names, matrix.round(3).tolist(), strict=True))
    (out / "votes.csv").write_bytes(csv_bytes([["class", *givers(card)], *rows]))
    plot_vote_matrix(matrix, names, givers(card), out / "votes.png")
    bars.console.print(f"Wrote {out / 'votes.png'} and {out / 'votes.csv'}")
