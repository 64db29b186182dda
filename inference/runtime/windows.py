"""Shows a region head only the part of the maps that is around its boxes.

Cropping a box costs in proportion to the whole map, which on a CPU is half of a small box's time.
But for rounding the results are the same, as a region head sees nothing beyond its crops.
"""

import numpy as np

from houghnet.inference.runtime.bundle import Arrays
from houghnet.inference.runtime.devices import Session

STRIDES = {"stride8": 8, "stride16": 16, "stride32": 32}
COARSEST = 32
MARGIN_SHARE, MARGIN = 0.2, 18
"""Of a box's side, plus pixels: a crop's own margin, and the reach of its outermost bins."""
STEP = 2
"""A window's sides are multiples of this many cells, as each new shape needs new kernels."""


def windowed(session: Session) -> Session:
    def run(inputs: Arrays) -> Arrays:
        boxes, cells = inputs["kept"], np.array(inputs["stride32"].shape[:1:-1])
        margins = MARGIN_SHARE * (boxes[:, 2:] - boxes[:, :2]) + MARGIN
        first = np.floor((boxes[:, :2] - margins).min(axis=0) / COARSEST).astype(int).clip(0)
        last = np.ceil((boxes[:, 2:] + margins).max(axis=0) / COARSEST).astype(int)
        size = (-(-(last - first) // STEP) * STEP).clip(STEP, cells)
        start = COARSEST * np.minimum(first, cells - size)
        window = {}
        for name, stride in STRIDES.items():
            (x1, y1), (x2, y2) = start // stride, (start + COARSEST * size) // stride
            window[name] = np.ascontiguousarray(inputs[name][..., y1:y2, x1:x2])
        shift = np.tile(start, 2).astype(np.float32)
        outputs = session(window | {"kept": boxes - shift})
        placed = outputs.keys() & {"frames", "points"}
        return outputs | {k: outputs[k] + shift[: outputs[k].shape[-1]] for k in placed}

    return run
