"""A frozen trunk's features of views: computed each time, or once and kept on disk."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from accelerate import Accelerator
from safetensors.torch import load_file, save
from torch import nn

from houghnet.models.backbones.trunk import LEVELS, Features
from houghnet.models.files import write_atomically
from houghnet.training.augment.views import View


class LiveFeatures:
    """Runs the trunk for every batch, which is what a GPU should do."""

    def __init__(self, trunk: nn.Module, accelerator: Accelerator) -> None:
        self.trunk, self.device = trunk, accelerator.device
        self.dtype = torch.bfloat16 if accelerator.mixed_precision == "bf16" else torch.float32

    def __call__(self, views: Sequence[View]) -> Features:
        images = torch.from_numpy(np.stack([view.render() for view in views])).to(self.device)
        halved = self.dtype == torch.bfloat16
        with torch.no_grad(), torch.autocast(self.device.type, torch.bfloat16, halved):
            features: Features = self.trunk(images)
        return features


class CachedFeatures:
    """One file a view, named after the trunk's weights, the image's bytes and the view.

    So a change to any of the three is a miss, and an interrupted run loses nothing. Labels are not
    cached. Maps are stored as int8 with a scale for each channel.
    """

    def __init__(self, live: LiveFeatures, folder: Path) -> None:
        weights = {key: value.cpu().contiguous() for key, value in live.trunk.state_dict().items()}
        self._live = live
        self._names: dict[tuple[Path, int, str], str] = {}
        self._folder = folder / hashlib.sha256(save(weights)).hexdigest()[:16]
        self._folder.mkdir(parents=True, exist_ok=True)

    def __call__(self, views: Sequence[View]) -> Features:
        features = load_features([self.store(view) for view in views], self._live.dtype)
        return {name: value.to(self._live.device) for name, value in features.items()}

    def has(self, view: View) -> bool:
        return self._path(view).exists()

    def store(self, view: View) -> Path:
        path = self._path(view)
        if not path.exists():
            write_atomically(path, save(_pack(self._live([view]))))
        return path

    def _path(self, view: View) -> Path:
        file = view.sample.path
        if (key := (file, file.stat().st_mtime_ns, view.settings)) not in self._names:
            digest = hashlib.sha256(file.read_bytes() + view.settings.encode())
            self._names[key] = f"{digest.hexdigest()[:32]}.safetensors"
        return self._folder / self._names[key]


def load_features(paths: Sequence[Path], dtype: torch.dtype = torch.float32) -> Features:
    """Stack the features of views that share a shape."""
    files = [load_file(path) for path in paths]
    features = {name: torch.cat([file[name] for file in files]) for name in files[0]}
    for level in LEVELS:
        scale = features.pop(f"{level}.scale").to(dtype)
        features[level] = features[level].to(dtype).mul_(scale).permute(0, 3, 1, 2)
    return features


def _pack(features: Features) -> Features:
    others = features.keys() - set(LEVELS)
    packed = {name: features[name].float().cpu().contiguous() for name in others}
    for level in LEVELS:
        cells = features[level].permute(0, 2, 3, 1).float().cpu()
        scale = cells.abs().amax(dim=(1, 2), keepdim=True).clamp(min=1e-6) / 127
        packed[level] = (cells / scale).round().to(torch.int8).contiguous()
        packed[f"{level}.scale"] = scale.contiguous()
    return packed
