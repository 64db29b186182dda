"""What `Detector` returns: the JSON reply, and the pictures that can be made from it."""

from PIL import Image
from pydantic import ConfigDict, Field, SkipValidation

from houghnet.inference.explain.explanation import Explanation
from houghnet.inference.explain.vote_maps import draw_parts, draw_presence, draw_votes
from houghnet.inference.forward_pass import RawDetection, sigmoid
from houghnet.inference.postprocess.cuboids import camera_of, lift
from houghnet.inference.postprocess.drawing import draw_detections
from houghnet.inference.postprocess.masks import paste
from houghnet.inference.preprocess.images import Photo
from houghnet.inference.replies import Detection, Keypoint, Reply, Votes
from houghnet.models.errors import InputError
from houghnet.models.spec.card import Card, Skeleton


class Result(Reply):
    model_config = ConfigDict(arbitrary_types_allowed=True)

    photo: SkipValidation[Photo] = Field(exclude=True, repr=False)
    skeleton: Skeleton | None = Field(exclude=True, repr=False)
    explanation: SkipValidation[Explanation | None] = Field(exclude=True, repr=False)

    def to_json(self) -> str:
        return self.model_dump_json(exclude_none=True)

    def draw(self) -> Image.Image:
        """The photo with its boxes, masks and poses."""
        return draw_detections(self.photo, self.detections, self.skeleton)

    def votes(self, number: int, keypoint: str | None = None) -> Votes:
        """The voters of `detections[number]`, or of one of its joints."""
        return self._explained().votes(self._explained().target(number, keypoint))

    def vote_map(self, number: int, keypoint: str | None = None) -> Image.Image:
        """The same voters, drawn over the photo."""
        return draw_votes(self._explained(), self._explained().target(number, keypoint))

    def parts_map(self, number: int) -> Image.Image:
        """For a UoI model: the intersections that were united into `detections[number]`."""
        return draw_parts(self._explained(), self._explained().target(number, parts=True))

    def presence_map(self) -> Image.Image:
        return draw_presence(self._explained())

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
    if camera and (row := raw.task_outputs.get("boxes3d")):
        detection.box3d = lift(row, raw.box, camera_of(camera), float(resize.scale[1]))
    return detection
