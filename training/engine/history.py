"""Curves of a stage: a JSON file that survives a resume, and TensorBoard logs."""

import json
from pathlib import Path

from tensorboardX import SummaryWriter

from houghnet.models.files import write_atomically


class History:
    def __init__(self, folder: Path, stage: str) -> None:
        self._folder, self._stage, self._file = folder, stage, folder / "curves" / f"{stage}.json"
        self.curves: dict[str, dict[str, float]] = {}
        """Each figure, by the epochs that were done."""
        if self._file.exists():
            self.curves = json.loads(self._file.read_bytes())

    def add(self, step: int, epoch: float, figures: dict[str, float]) -> None:
        with SummaryWriter(str(self._folder / "tensorboard" / self._stage)) as board:
            for name, value in figures.items():
                board.add_scalar(name, value, step)
                self.curves.setdefault(name, {})[f"{epoch:.4g}"] = value
        self._file.parent.mkdir(exist_ok=True)
        write_atomically(self._file, json.dumps(self.curves, indent=1).encode())
