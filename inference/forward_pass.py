"""One pass of the network over a photo or a tile, and the rows of its outputs."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from houghnet.inference.preprocess.geometry import Floats, Resize
from houghnet.inference.runtime.bundle import Arrays

MIN_LOGIT = -100
"""Rows that the graph suppressed lie far below this."""


def sigmoid(logits: Floats) -> Floats:
    return np.asarray(np.exp(-np.logaddexp(0, -logits)))


@dataclass(eq=False)
class ForwardPass:
    resize: Resize
    outputs: Arrays
    """The `detect` graph's, with a batch axis of length 1."""

    @property
    def frame(self) -> Floats:
        """The part of the original that the input's maps cover."""
        return self.resize.frames_to_original(np.array([[0, 0, *self.resize.canvas]], np.float32))[
            0
        ]

    def detections(self, threshold: float) -> list[RawDetection]:
        logits = self.outputs["priors"][0] + self.outputs["votes"][0]
        boxes = self.resize.boxes_to_original(self.outputs["boxes"][0])
        scores, labels = sigmoid(logits), self.outputs["labels"][0].tolist()
        visible = (boxes[:, 2:] - boxes[:, :2] >= 0.02).all(axis=1)
        rows = np.flatnonzero((scores >= threshold) & (logits > MIN_LOGIT) & visible).tolist()
        return [
            RawDetection(self, row, labels[row], float(scores[row]), boxes[row]) for row in rows
        ]


@dataclass(eq=False)
class RawDetection:
    forward_pass: ForwardPass
    row: int
    label: int
    """An index into the card's categories."""
    score: float
    box: Floats
    """In the original's pixels."""
    task_outputs: dict[str, Arrays] = field(default_factory=dict)
    """This object's row of the outputs of the graph of each task."""
    penalty: float = 0
    """What being a duplicate has added to its logit. It counts as part of the prior."""

    def weakened(self, factor: float) -> RawDetection:
        """With its score multiplied by `factor`, and the penalty that makes its logit agree."""
        score, outputs = self.score * factor, self.forward_pass.outputs
        logit = float(outputs["priors"][0, self.row] + outputs["votes"][0, self.row])
        return replace(self, score=score, penalty=math.log(score / (1 - score + 1e-12)) - logit)
