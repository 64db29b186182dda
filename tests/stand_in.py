"""`houghnet serve`, with an engine that behaves as a GPU's and costs almost nothing.

`detect` answers each shape as the real graph first did, after 1 ms. Its large maps are handles,
which only the other sessions and `np.asarray` can read. `/metrics` shows its state.
"""

import os
import time
from dataclasses import replace
from weakref import WeakSet

import numpy as np
from starlette.exceptions import HTTPException

from houghnet.cli.main import main
from houghnet.inference import detector
from houghnet.service.registry import Registry

LARGEST_ON_HOST = 2**16
MAX_BATCH = 8
SECONDS = float(os.environ.get("HOUGHNET_STAND_IN_MS", 1)) / 1000
PAUSE = os.environ.get("HOUGHNET_STAND_IN_PAUSE")
"""No batch ends while this file exists."""
handles, batchers, fetched = WeakSet(), WeakSet(), set()


class Handle:
    def __init__(self, name, array, stored=False):
        self.name, self.array, self.stored = name, array, stored
        self.shape, self.nbytes = array.shape, array.nbytes
        if not stored:
            handles.add(self)

    def copy(self):
        return Handle(self.name, self.array, stored=True)

    def __getitem__(self, rows):
        return Handle(self.name, self.array[rows], self.stored)

    def __array__(self, dtype=None, copy=None):
        fetched.add(self.name)
        return self.array


def stand_in(runtime):
    answers = {}

    def detect(inputs):
        images = inputs["images"]
        key = images.shape[1:], images[0, ::64, ::64].any()  # the warm-up's black has no objects
        if key not in answers:
            answers[key] = {
                name: np.broadcast_to(value, (MAX_BATCH, *value.shape[1:]))
                for name, value in runtime.sessions["detect"]({"images": images[:1]}).items()
            }
        time.sleep(SECONDS)
        while PAUSE and os.path.exists(PAUSE):
            time.sleep(0.01)
        outputs = {name: value[: len(images)] for name, value in answers[key].items()}
        return {
            name: Handle(name, v) if v[0].nbytes > LARGEST_ON_HOST else v
            for name, v in outputs.items()
        }

    def taking_handles(session):
        return lambda inputs: session({k: getattr(v, "array", v) for k, v in inputs.items()})

    sessions = {name: taking_handles(session) for name, session in runtime.sessions.items()}
    return replace(runtime, sessions=sessions | {"detect": detect}, workers=1, max_batch=MAX_BATCH)


def attach(self, bundle, runtime, _, attach=detector.Detector._attach):
    runtime = stand_in(runtime)
    batcher = detector.Batcher(runtime.sessions["detect"], runtime.workers, runtime.max_batch)
    batchers.add(batcher)
    attach(self, bundle, runtime, batcher)


def abandoned(job):
    try:
        job.trace.check()
    except HTTPException:
        return True
    return False


def metrics(self, metrics=Registry.metrics):
    queue = list(self.get().batcher._queue)
    values = {"handles": len(handles), "runtimes": len(batchers)}
    values |= {f"fetched_{name}": 1 for name in list(fetched)}
    values |= {"waiting": len(queue), "abandoned": sum(map(abandoned, queue))}
    return metrics(self) + "".join(f"{name} {value}\n" for name, value in values.items()).encode()


if __name__ == "__main__":
    detector.Detector._attach, Registry.metrics = attach, metrics
    main()
