"""Makes the explanation of a reply. It runs for every request, so it only copies."""

from collections.abc import Collection, Sequence

import cv2
import numpy as np

from houghnet.inference.explain.explanation import (
    LEVELS,
    Explanation,
    Index,
    Pose,
    Query,
    Rectangle,
    Target,
    View,
    pack,
)
from houghnet.inference.forward_pass import ForwardPass, RawDetection
from houghnet.inference.preprocess.geometry import Floats, iou, shrink
from houghnet.inference.preprocess.images import Photo
from houghnet.inference.runtime.bundle import Arrays, Bundle
from houghnet.inference.runtime.devices import Session
from houghnet.models.spec.card import Category

PICTURE_SIDE = 1280
ROWS = ("boxes", "labels", "priors", "votes", "cells", "parts", "queries", "query_weights")
COPIED = (*ROWS, "query_logits", "query_boxes", "shared")
HIDDEN = tuple(name + level for name in ("hidden", "motion") for level in LEVELS)
EXPLAINING = (*COPIED, *HIDDEN, "memory")
"""The outputs of a forward pass that its detections are explained from."""
DENSE = ("presence", "objectness", "dense_boxes")
"""Those that only the whole photo needs, for its misses."""
QUERY_IOU = 0.25
"""A query that overlaps a candidate less than this is of another object, and is not traced."""


def explain(
    bundle: Bundle,
    photo: Photo,
    whole: ForwardPass,
    detections: list[RawDetection],
    tracer: Session | None,
    defer: bool = False,
) -> Explanation | None:
    """None for a model that neither votes nor unites. With `defer`, the whole photo's maps are
    not fetched from where the runtime left them."""
    if not bundle.voters and "parts" not in whole.outputs:
        return None
    card, recorder = bundle.card, _Recorder()
    passes = list(dict.fromkeys([whole, *(raw.forward_pass for raw in detections)]))
    targets = [
        target_of(raw, passes.index(raw.forward_pass), card.categories) for raw in detections
    ]
    deferred = {
        name: values
        for name, values in whole.outputs.items()
        if defer and name in (*HIDDEN, "memory", *DENSE) and not isinstance(values, np.ndarray)
    }
    recorder.add(whole.frame, whole.outputs, {*EXPLAINING, *DENSE} - deferred.keys())
    for view, other in enumerate(passes[1:], 1):
        levels = {target.level for target in targets if target.view == view}
        hidden = (name + level for name in ("hidden", "motion") for level in levels)
        recorder.add(other.frame, other.outputs, (*COPIED, *hidden, "memory"))
    poses = {
        number: recorder.add_pose(raw)
        for number, raw in enumerate(detections)
        if "keypoints" in raw.task_outputs
    }

    unused = [] if poses else ["joints"]
    unused += [] if any(name.startswith("motion") for name in whole.outputs) else ["temporal"]
    tables = {k: table for k, table in bundle.voters.items() if k.partition(".")[0] not in unused}
    picture = cv2.cvtColor(shrink(photo.pixels, PICTURE_SIDE), cv2.COLOR_RGB2BGR)
    tables["picture"] = cv2.imencode(".jpg", picture, [cv2.IMWRITE_JPEG_QUALITY, 85])[1]
    index = Index(
        width=photo.width,
        height=photo.height,
        categories=card.categories,
        threshold=card.threshold,
        resize=whole.resize,
        views=recorder.views,
        targets=targets,
        joints=card.skeleton.joints if card.skeleton else (),
        poses=poses,
    )
    return Explanation(index, recorder.arrays | tables, tracer, deferred)


class _Recorder:
    def __init__(self) -> None:
        self.views: list[View] = []
        self.arrays: Arrays = {}
        self._poses: dict[tuple[ForwardPass, bytes], int] = {}

    def add(self, frame: Floats, outputs: Arrays, names: Collection[str]) -> int:
        """Keep those of `names` that `outputs` has, as a new view."""
        view, steps = len(self.views), {}
        for name in outputs.keys() & names:
            if name in COPIED:
                self.arrays[f"{view}/{name}"] = np.array(outputs[name], order="C")
            else:
                self.arrays[f"{view}/{name}"], steps[name] = pack(np.asarray(outputs[name]))
        self.views.append(View(frame=frame.tolist(), steps=steps))
        return view

    def add_pose(self, raw: RawDetection) -> Pose:
        """A bottom-up head has one view for all people."""
        pose, resize = raw.task_outputs["keypoints"], raw.forward_pass.resize
        frame, maps = raw.box, {}
        if "hidden" in pose:
            frame, maps = (
                resize.frames_to_original(pose["frames"])[0],
                {"joints": pose["hidden"][None]},
            )
        if (key := (raw.forward_pass, frame.tobytes())) not in self._poses:
            self._poses[key] = self.add(frame, maps, maps)
        return Pose(
            view=self._poses[key],
            points=resize.points_to_original(pose["points"]).tolist(),
            **{name: pose[name].tolist() for name in ("priors", "votes", "cells")},
        )


def target_of(raw: RawDetection, view: int, categories: Sequence[Category]) -> Target:
    outputs = raw.forward_pass.outputs
    prior, votes, cell = (outputs[key][0, raw.row] for key in ("priors", "votes", "cells"))
    level, cell = locate(outputs, cell)
    return Target(
        label=categories[raw.label].name,
        channel=raw.label,
        box=raw.box.tolist(),
        logit=prior + raw.penalty + votes,
        prior=prior + raw.penalty,
        view=view,
        row=raw.row,
        level=level,
        cell=cell,
        query=_query(outputs, raw.row) if "queries" in outputs else None,
        parts=_parts(raw) if "parts" in outputs else None,
    )


def locate(outputs: Arrays, cell: int) -> tuple[str, int]:
    """The level of a cell that is counted over all levels, and its number within that level."""
    for level in LEVELS:
        if (hidden := outputs.get(f"hidden{level}")) is not None:
            if cell < (count := hidden.shape[2] * hidden.shape[3]):
                return level, cell
            cell -= count
    return "", cell


def _query(outputs: Arrays, row: int) -> Query | None:
    number = outputs["queries"][0, row]
    if iou(outputs["boxes"][0, [row]], outputs["query_boxes"][0, [number]]).item() < QUERY_IOU:
        return None
    return Query(number=number, weight=outputs["query_weights"][0, row])


def _parts(raw: RawDetection) -> list[Rectangle]:
    """A small group repeats its leader."""
    parts = raw.forward_pass.resize.boxes_to_original(raw.forward_pass.outputs["parts"][0, raw.row])
    return list(dict.fromkeys(map(tuple, parts.astype(float).round(2).tolist())))
