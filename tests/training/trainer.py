"""`houghnet train` without its export and report, for tests that compare weights."""

import sys
from pathlib import Path

from rich.progress import Progress

from houghnet.training.pipeline import train
from houghnet.training.trainer import Trainer

if __name__ == "__main__":
    data, out, recipe = sys.argv[1:]
    train(Trainer(Path(data), Path(out), recipe, None, Progress(disable=True)))
