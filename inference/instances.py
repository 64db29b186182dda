"""Runs the graphs for masks, poses and 3D boxes, on the detections that were kept."""

from collections.abc import Iterator

import numpy as np

from houghnet.inference.forward_pass import ForwardPass, RawDetection
from houghnet.inference.options import Options
from houghnet.inference.runtime.devices import INSTANCES_A_RUN, Runtime, Session
from houghnet.inference.threads import threaded_map
from houghnet.inference.trace import Trace
from houghnet.models.spec.card import Card


def run_tasks(
    runtime: Runtime,
    card: Card,
    found: list[RawDetection],
    options: Options,
    trace: Trace,
) -> None:
    """Fills in each detection's `task_outputs`."""
    runs = []
    for task in sorted(set(options.tasks) - {"boxes"}):
        session, wanted = runtime.sessions[task], found
        if task == "keypoints" and card.skeleton:
            wanted = [f for f in found if card.categories[f.label].id == card.skeleton.category_id]
        for forward_pass in {raw.forward_pass for raw in wanted}:
            own = [raw for raw in wanted if raw.forward_pass is forward_pass]
            runs += [(session, task, forward_pass, group) for group in _neighbours(own)]
    if runs:  # these graphs are too small to keep the cores busy one at a time
        with trace.stage("infer"):
            list(threaded_map(lambda run: _run_task(*run), runs, max(2, runtime.capacity)))


def _neighbours(found: list[RawDetection]) -> Iterator[list[RawDetection]]:
    """Groups for one run each, that lie close together. All but one are full."""
    if len(found) <= INSTANCES_A_RUN:
        yield found
        return
    centres = np.array([raw.box[:2] + raw.box[2:] for raw in found])
    found = [found[i] for i in centres[:, np.ptp(centres, axis=0).argmax()].argsort()]
    half = INSTANCES_A_RUN * -(-len(found) // (2 * INSTANCES_A_RUN))
    yield from _neighbours(found[:half])
    yield from _neighbours(found[half:])


def _run_task(
    session: Session, task: str, forward_pass: ForwardPass, group: list[RawDetection]
) -> None:
    rows = [raw.row for raw in group]
    boxes, cells = (forward_pass.outputs[name][0, rows] for name in ("boxes", "cells"))
    kept = {"kept": forward_pass.resize.clip(boxes), "kept_cells": cells}
    outputs = session(forward_pass.outputs | kept)
    for row, raw in enumerate(group):
        # A bottom-up head has one heat map for all, not one each.
        raw.task_outputs[task] = {k: v[row % len(v)] for k, v in outputs.items()}
