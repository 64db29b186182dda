"""Files in the authors' layout, with the synthetic weights that their outputs were recorded for."""

import json
import math
import zlib

import numpy as np
import torch

from tests.support import SHARED

REFERENCE = SHARED / "papers" / "reference"
GAINS = {"deconv_layers": 2.5, "dla_up": 2.5, "ida_up": 2.5, "kps": 1.2}


def noise(name, shape):
    return np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)


def synthetic(key, shape):
    if key.endswith("num_batches_tracked"):
        return torch.tensor(0)
    z = noise(key, shape)
    if len(shape) == 4:
        gain = 0.5 if "conv_offset_mask" in key else GAINS.get(key.split(".")[0], 1.4)
        z *= gain / math.sqrt(math.prod(shape[1:]))
    elif key.endswith("running_var"):
        z = 1 + 0.2 * np.abs(z)
    elif key.endswith("weight"):
        z = (1 + 0.1 * z) * (0.3 if "bn2" in key or "bn3" in key else 1)
    else:
        z *= 0.05
    return torch.from_numpy(z.astype(np.float32))


def state_dict(name):
    """Without the vote kernels."""
    layout = json.loads((REFERENCE / name / "keys.json").read_text())
    keys = {k: shape for k, shape in layout["keys"].items() if k not in layout["vote_kernel_keys"]}
    return {key: synthetic(key, shape) for key, shape in keys.items()}


def save(weights, file):
    torch.save({"epoch": 1, "state_dict": {f"module.{k}": v for k, v in weights.items()}}, file)
    return file
