"""Fine-tuning as users run it."""

from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.common import milliseconds, reported
from houghnet import Detector
from houghnet.inference.preprocess.images import find_files
from tests.support import houghnet


def training(data: Path, recipe: str | None = None, unrelated: Path | None = None) -> None:
    """`houghnet train`, with export and the report. The model is then shown 100 of the photos in
    `unrelated`, which should have none of its classes."""
    with TemporaryDirectory() as scratch:
        run = Path(scratch) / "run"
        options = ["--data", data, "--out", run, *(["--recipe", recipe] if recipe else [])]
        minutes = milliseconds(lambda: houghnet("train", *options).check_returncode()) / 60_000
        print(f"{minutes:.1f} min in all")
        for task, figures in reported(run).items():
            print(f"{task}: {figures}")
        if unrelated:
            results = Detector(run)(find_files(unrelated)[:100], explain=False)
            fired = sum(len(result) > 0 for result in results)
            print(f"It fires on {fired} of {len(results)} unrelated photos")
