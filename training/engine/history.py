"""Curves of a stage: a JSON file that survives a resume, and TensorBoard logs."""

import json
from collections import defaultdict
from pathlib import Path
from statistics import fmean

from tensorboardX import SummaryWriter

from houghnet.models.files import write_atomically

Curves = dict[str, dict[str, float]]
"""Each figure, by epoch."""


class History:
    def __init__(self, folder: Path, stage: str) -> None:
        self._file = folder / "curves" / f"{stage}.json"
        self._file.parent.mkdir(exist_ok=True)
        self._stage, self._board = (
            stage,
            SummaryWriter(str(folder / "tensorboard"), filename_suffix=stage),
        )
        self._losses: dict[str, list[float]] = defaultdict(list)
        self.curves: Curves = json.loads(self._file.read_bytes()) if self._file.exists() else {}

    def step(self, step: int, losses: dict[str, float]) -> None:
        for name, loss in losses.items():
            self._losses[name].append(loss)
            self._board.add_scalar(f"{self._stage}/{name}", loss, step)

    def epoch(self, epoch: int, figures: dict[str, float]) -> None:
        for name, value in figures.items():
            self._board.add_scalar(f"{self._stage}/{name}", value, epoch)
        means = {f"{name} loss": fmean(losses) for name, losses in self._losses.items()}
        self._losses.clear()
        for name, value in (means | figures).items():
            self.curves.setdefault(name, {})[str(epoch)] = value
        write_atomically(self._file, json.dumps(self.curves, indent=1).encode())

    def close(self) -> None:
        self._board.close()
