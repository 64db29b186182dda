"""Results as JSON. Coordinates are pixels of the upright original."""

from pydantic import BaseModel, ConfigDict


class _Json(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)


class Rle(_Json):
    """COCO's compressed run lengths."""

    size: tuple[int, int]
    """Height, width."""
    counts: str


class Keypoint(_Json):
    name: str
    x: float
    y: float
    score: float


class Box3d(_Json):
    """In the camera's frame, as KITTI has it: metres, with x right, y down and z ahead."""

    location: tuple[float, float, float]
    """The centre of the bottom face."""
    dimensions: tuple[float, float, float]
    """Height, width, length."""
    yaw: float
    """About the y axis, in radians. 0 faces right."""
    alpha: float
    """The same, as seen from the camera."""
    corners: list[tuple[float, float]]
    """In pixels. The last four are the front."""


class Detection(_Json):
    id: str
    label: str
    class_id: int
    """The data set's own id."""
    score: float
    box: tuple[float, float, float, float]
    """x1, y1, x2, y2."""
    mask: Rle | None = None
    keypoints: list[Keypoint] | None = None
    pose_score: float | None = None
    """To rank poses by: `score`, times the mean of the joints' scores weighted by themselves."""
    box3d: Box3d | None = None
    track_id: int | None = None
    votes_url: str | None = None


class ModelName(_Json):
    name: str
    version: str


class ImageSize(_Json):
    width: int
    height: int


class Reply(_Json):
    id: str
    model: ModelName
    image: ImageSize
    detections: list[Detection]
    """Best first."""
    timing_ms: dict[str, float]
    """decode, queue, infer and total."""


class FrameReply(_Json):
    """One line of a clip's results."""

    frame: int
    time: float
    """Seconds from the first frame."""
    detections: list[Detection]


class Voter(_Json):
    x: float
    y: float
    vote: float
    source: str
    """spatial or temporal for the head's votes, and decoder for the traced terms."""


class Votes(_Json):
    """prior + the sum of the votes = logit, and sigmoid(logit) = score."""

    label: str
    against: str | None = None
    """For a contrast: the label whose logit, prior and votes are subtracted."""
    box: tuple[float, float, float, float]
    """Of the detection, or of the candidate that stands for a miss."""
    summary: str
    """In plain words."""
    logit: float
    prior: float
    """Whatever did not come from voting."""
    voters: list[Voter]
    parts: list[tuple[float, float, float, float]] | None = None
    """With view=parts: the intersections that were united."""
