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
    """spatial or temporal."""


class Votes(_Json):
    """prior + the sum of the votes = logit, and sigmoid(logit) = score."""

    logit: float
    prior: float
    """Whatever did not come from voting."""
    voters: list[Voter]
