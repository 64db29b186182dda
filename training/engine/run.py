"""A run's folder: what it holds, and how an interrupted run is picked up again."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

from houghnet.models.errors import DataError
from houghnet.models.files import write_atomically
from houghnet.training.data.dataset import Dataset
from houghnet.training.recipe import Recipe

LAST = "last"


class Run:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.state = folder / "state"
        """Each stage's weights and optimiser, for resuming."""
        self._identity = self.state / "identity.json"
        held = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".partial")
        if folder.is_file() or (not self._identity.exists() and any(held)):
            raise DataError(f"{folder} holds something other than a run: choose a new folder")

    def check(self, identity: dict[str, str]) -> bool:
        """Whether this resumes a run. One that began with other inputs is never overwritten."""
        if not self._identity.exists():
            return False
        earlier = json.loads(self._identity.read_bytes())
        if changed := [part for part in identity if earlier.get(part) != identity[part]]:
            raise DataError(
                f"{self.folder} holds a run of another {' and '.join(changed)}: use a new folder"
            )
        return True

    def begin(self, identity: dict[str, str], recipe: Recipe) -> None:
        self.state.mkdir(parents=True, exist_ok=True)
        write_atomically(self._identity, json.dumps(identity).encode())
        write_atomically(self.folder / "recipe.toml", recipe.to_bytes())


def identify(recipe: Recipe, splits: Iterable[Dataset], initial_version: str) -> dict[str, str]:
    """What the result depends on. Paths are left out, so data and runs can be moved."""
    data = hashlib.sha256()
    for split in splits:
        data.update(repr((split.categories, split.skeleton)).encode())
        for sample in split.samples:
            data.update(repr((sample.path.name, sample.path.stat().st_size)).encode())
            for i in sample.instances:
                joints = None if i.keypoints is None else i.keypoints.tolist()
                data.update(repr((i.category_id, i.box, i.crowd, i.segmentation, joints)).encode())
                data.update(repr((i.cuboid, sample.camera)).encode())
    return {
        "recipe": hashlib.sha256(recipe.to_bytes()).hexdigest(),
        "data set": data.hexdigest(),
        "initial model": initial_version,
    }
