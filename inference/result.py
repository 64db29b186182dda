"""What `Detector` returns: the JSON reply, as arrays too, and the pictures made from it."""

from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Self, SupportsIndex, TypedDict, Unpack, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image
from pydantic import ConfigDict, Field, SkipValidation

from houghnet.inference.explain.explanation import Explanation, Target
from houghnet.inference.explain.questions import ask, united
from houghnet.inference.explain.vote_maps import draw_parts, draw_presence, draw_votes
from houghnet.inference.explain.voters import list_votes
from houghnet.inference.forward_pass import RawDetection, sigmoid
from houghnet.inference.options import split_names
from houghnet.inference.postprocess.cuboids import camera_of, lift
from houghnet.inference.postprocess.drawing import draw_detections
from houghnet.inference.postprocess.masks import bitmap, paste, polygons
from houghnet.inference.preprocess.geometry import Floats
from houghnet.inference.preprocess.images import Photo
from houghnet.inference.replies import Detection, Keypoint, Reply, Votes
from houghnet.models.errors import InputError
from houghnet.models.spec.card import Card, Skeleton
from houghnet.models.spec.names import Task

if TYPE_CHECKING:
    import supervision

Selection = slice | Sequence[int] | NDArray[np.integer] | NDArray[np.bool_]


class Question(TypedDict, total=False):
    against: str | None
    """Why this label and not that one."""
    label: str | None
    box: ArrayLike | None
    """With `label`, and with no detection: why this object was missed."""


class Result(Reply):
    """A sequence of detections, best first. Each array has a row for each of them."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    photo: SkipValidation[Photo] = Field(exclude=True, repr=False)
    tasks: tuple[Task, ...] = Field(exclude=True, repr=False)
    skeleton: Skeleton | None = Field(exclude=True, repr=False)
    explanation: SkipValidation[Explanation | None] = Field(exclude=True, repr=False)

    def __len__(self) -> int:
        return len(self.detections)

    def __iter__(self) -> Iterator[Detection]:  # type: ignore[override]
        return iter(self.detections)

    @overload
    def __getitem__(self, index: Selection) -> Self: ...
    @overload
    def __getitem__(self, index: int) -> Detection: ...
    def __getitem__(self, index: Selection | SupportsIndex) -> Self | Detection:
        """One detection, or a result with those that a slice, a mask or a list of rows selects."""
        rows = np.arange(len(self))[index]
        if not rows.ndim:
            return self.detections[rows]
        return self.model_copy(update={"detections": [self.detections[row] for row in rows]})

    def filter(self, classes: str | Collection[str] = (), threshold: float = 0) -> Self:
        """Those with one of the labels `classes`, if it names any, and at least this score."""
        names = split_names(classes)
        kept = [d for d in self if d.score >= threshold and (not names or d.label in names)]
        return self.model_copy(update={"detections": kept})

    @property
    def boxes(self) -> Floats:
        """[N, 4]: x1, y1, x2, y2."""
        return np.array([detection.box for detection in self], np.float32).reshape(-1, 4)

    @property
    def scores(self) -> Floats:
        return np.array([detection.score for detection in self], np.float32)

    @property
    def class_ids(self) -> NDArray[np.int64]:
        return np.array([detection.class_id for detection in self], np.int64)

    @property
    def labels(self) -> NDArray[np.str_]:
        return np.array([detection.label for detection in self], np.str_)

    @property
    def track_ids(self) -> NDArray[np.int64]:
        """-1 for a detection that has no track."""
        return np.array([-1 if d.track_id is None else d.track_id for d in self], np.int64)

    @property
    def masks(self) -> NDArray[np.bool_] | None:
        """[N, height, width], decoded at each use. None unless masks were asked for."""
        if "masks" not in self.tasks:
            return None
        masks = np.zeros((len(self), self.image.height, self.image.width), np.bool_)
        for row, detection in zip(masks, self, strict=True):
            if detection.mask:
                row[:] = bitmap(detection.mask)
        return masks

    @property
    def polygons(self) -> list[list[Floats]] | None:
        """For each mask, the outline [points, 2] of each of its pieces, largest first."""
        if "masks" not in self.tasks:
            return None
        return [polygons(detection.mask) if detection.mask else [] for detection in self]

    @property
    def keypoints(self) -> Floats | None:
        """[N, joints, 3]: x, y and score, or zeros for a class that has no joints."""
        if "keypoints" not in self.tasks or not self.skeleton:
            return None
        poses = np.zeros((len(self), len(self.skeleton.joints), 3), np.float32)
        for row, detection in zip(poses, self, strict=True):
            if detection.keypoints:
                row[:] = [(joint.x, joint.y, joint.score) for joint in detection.keypoints]
        return poses

    def to_supervision(self) -> supervision.Detections:
        """Needs `pip install supervision`."""
        import supervision

        tracked = not self.detections or (self.track_ids >= 0).any()
        return supervision.Detections(
            xyxy=self.boxes,
            mask=self.masks,
            confidence=self.scores,
            class_id=self.class_ids,
            tracker_id=self.track_ids if tracked else None,
            data={"class_name": self.labels},
        )

    def to_json(self) -> str:
        return self.model_dump_json(exclude_none=True)

    def draw(self) -> Image.Image:
        """The photo with its boxes, masks and poses."""
        return draw_detections(self.photo, self.detections, self.skeleton)

    def votes(
        self, number: int | None = None, keypoint: str | None = None, **question: Unpack[Question]
    ) -> Votes:
        """The voters of `detections[number]`, of one of its joints, or of a miss."""
        return list_votes(self._explained(), self._target(number, keypoint, question))

    def vote_map(
        self, number: int | None = None, keypoint: str | None = None, **question: Unpack[Question]
    ) -> Image.Image:
        """The same voters, drawn over the photo."""
        return draw_votes(self._explained(), self._target(number, keypoint, question))

    def parts_map(self, number: int) -> Image.Image:
        """For a UoI model: the intersections that were united into `detections[number]`."""
        return draw_parts(self._explained(), united(self._explained(), self._rank(number)))

    def presence_map(self) -> Image.Image:
        return draw_presence(self._explained())

    def _target(self, number: int | None, keypoint: str | None, question: Question) -> Target:
        rank = None if number is None else self._rank(number)
        return ask(self._explained(), rank, keypoint, **question)

    def _rank(self, number: int) -> int:
        """The place that `detections[number]` had before any filtering, which its votes go by."""
        return int(self.detections[number].id.rpartition("-")[2])

    def _explained(self) -> Explanation:
        if self.explanation is None:
            raise InputError("no votes were kept: they need explain=True, and a model that votes")
        return self.explanation


def to_detection(
    detection_id: str,
    raw: RawDetection,
    card: Card,
    limits: tuple[int, int],
    camera: tuple[float, ...] | None = None,
) -> Detection:
    """`limits` are the original's width and height."""
    category, resize = card.categories[raw.label], raw.forward_pass.resize
    detection = Detection(
        id=detection_id,
        label=category.name,
        class_id=category.id,
        score=raw.score,
        box=raw.box.astype(float).round(2).clip(0, 2 * limits).tolist(),
    )
    if mask := raw.task_outputs.get("masks"):
        detection.mask = paste(
            mask["logits"], resize.frames_to_original(mask["frames"])[0], *limits
        )
    if card.skeleton and (pose := raw.task_outputs.get("keypoints")):
        points = resize.points_to_original(pose["points"]).astype(float).round(2).clip(0, limits)
        scores = sigmoid(pose["priors"] + pose["votes"]).astype(float).round(4)
        detection.keypoints = [
            Keypoint(name=name, x=x, y=y, score=score)
            for name, (x, y), score in zip(card.skeleton.joints, points, scores, strict=True)
        ]
        detection.pose_score = float(raw.score * (scores @ scores) / max(scores.sum(), 1e-6))
    if camera and (row := raw.task_outputs.get("boxes3d")):
        detection.box3d = lift(row, raw.box, camera_of(camera), float(resize.scale[1]))
    return detection
