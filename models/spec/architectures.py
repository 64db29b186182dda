"""The families of network, as the records that cards and recipes hold. No torch."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    Discriminator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Tag,
    model_validator,
)

from houghnet.models.spec.names import Task
from houghnet.models.spec.record import Record
from houghnet.models.vote_field import COARSE, LIGHT, VoteField

Colour = tuple[float, float, float]


class UoiConfig(Record):
    """How many proposals for one object become one box."""

    method: Literal["uoi", "classic"] = "uoi"
    """Unite the proposals' intersections with the object, or regress each to all of it and keep
    the best. Both then refine the result with the same network."""
    grouping: Literal["greedy", "cluster", "soft"] = "cluster"
    overlap: float = Field(default=0.5, gt=0, lt=1)
    """The IoU at which a proposal joins a better one's group."""
    top: int = Field(default=5, ge=1, le=20)
    """How many of a group's intersections are united."""
    agreement: float = Field(default=0.5, ge=0, lt=1)
    """Two proposals stay apart unless, where they overlap, their intersections have this IoU.
    0 is the poster's rule, which merges neighbours in a crowd."""
    loss: Literal["l1", "giou", "alpha-iou"] = "giou"


class _Family(Record):
    @property
    def parts(self) -> list[str]:
        """The networks that this model has. Each is stored as `<part>.safetensors`."""
        return ["backbone", "heads"]

    @property
    def tasks(self) -> tuple[Task, ...]:
        optional: tuple[Task, ...] = ("masks", "keypoints", "boxes3d")
        return ("boxes", *(task for task in optional if getattr(self, task, None)))

    @property
    def temporal_inputs(self) -> dict[str, str]:
        """The temporal graph's inputs that come from other frames, and the output that each is."""
        return {}


class DetrArchitecture(_Family):
    """Our heads on DETR-R50, as in the shipped models."""

    family: Literal["detr"] = "detr"
    trunk: Literal["detr-r50"] = "detr-r50"
    tuned_trunk: bool = False
    """The trunk's own weights were trained too, and so are stored with the rest."""
    adapter_rank: NonNegativeInt = 0
    """The trunk was tuned by low-rank adapters, which are stored in place of its weights."""
    head: Literal["single-level", "pyramid"] = "single-level"
    edge_attention: bool = False
    """The pyramid's coarsest level finds a box's sides by attention too."""
    width: PositiveInt = 128
    """Channels of the hidden features that vote."""
    field: VoteField = COARSE
    fusion: bool = False
    """Join the votes with the trunk's decoder."""
    uoi: UoiConfig | None = None
    """A second stage, whose proposals are the dense branch's candidates."""
    masks: Literal["region", "prototype"] | None = None
    keypoints: Literal["region", "bottom-up"] | None = None
    temporal: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.fusion and not self.frozen_trunk:
            raise ValueError("fusion needs the frozen trunk, whose decoder was trained with it")
        if self.uoi and (self.fusion or self.temporal):
            raise ValueError("uoi cannot be combined with fusion or temporal")
        return self

    @property
    def frozen_trunk(self) -> bool:
        """DETR's weights are as published, so its decoder can read them."""
        return not (self.tuned_trunk or self.adapter_rank)

    @property
    def parts(self) -> list[str]:
        optional = ("fusion", "uoi", "masks", "keypoints", "temporal")
        return ["trunk", "dense", *(part for part in optional if getattr(self, part))]

    @property
    def levels(self) -> tuple[str, ...]:
        """What ends the name of each level's `hidden`, `motion` and `auxiliary` map."""
        return ("8", "16", "32") if self.head == "pyramid" else ("",)

    @property
    def temporal_inputs(self) -> dict[str, str]:
        return {f"auxiliary{level}": f"hidden{level}" for level in self.levels if self.temporal}


class _OnBackbone(_Family):
    backbone: str = Field(default="resnet18", pattern=r"^\w[\w.]*$")
    """The name of a timm model, or hourglass104."""
    bgr: bool = False
    mean: Colour = (0.485, 0.456, 0.406)
    """Of pixels from 0 to 1, in the order that the backbone takes them."""
    std: Colour = (0.229, 0.224, 0.225)


Presence = Literal["voting", "scalable", "dilated", "plain"]


class PaperArchitecture(_OnBackbone):
    """HoughNet as its authors built it: a backbone to stride 4, and one small head an output."""

    family: Literal["paper"] = "paper"
    deformable: bool = False
    """The neck's 3x3 convolutions are deformable. DLA-34's always are."""
    presence: Presence = "voting"
    """`plain` is CenterNet's 1x1 convolution, and `dilated` the paper's other baseline."""
    field: VoteField = LIGHT
    shared: PositiveInt = 8
    """The maps that `scalable` voting makes, however many classes there are."""
    masks: bool = False
    keypoints: Literal["voting", "plain"] | None = None
    boxes3d: bool = False
    focal: PositiveFloat = 720
    """The focal length, in input pixels, for which the depth head answers."""
    temporal: bool = False

    @property
    def temporal_inputs(self) -> dict[str, str]:
        return {"auxiliary": "features"} if self.temporal else {}


class HostArchitecture(_OnBackbone):
    """One of the detectors that the Union-over-Intersections poster is tried on."""

    family: Literal["host"] = "host"
    detector: Literal["faster-rcnn", "yolov3", "deformable-detr"]
    masks: bool = False
    """With faster-rcnn, this is Mask R-CNN."""
    uoi: UoiConfig = UoiConfig()
    neck: Literal["pyramid", "voting"] = "pyramid"
    """`voting` refines the merged pyramid with votes, as HoughNet's section 4.3.2 does."""
    width: int = Field(default=256, ge=32, multiple_of=32)
    layers: PositiveInt = 6
    """Of Deformable DETR's encoder, and of its decoder."""


class GeneratorArchitecture(_Family):
    """Label map to photo."""

    family: Literal["generator"] = "generator"
    method: Literal["pix2pix", "cyclegan"]
    width: PositiveInt = 64
    field: VoteField | None = LIGHT
    """Of the output layer. With none, it is a convolution."""

    @property
    def parts(self) -> list[str]:
        return ["generator"]

    @property
    def tasks(self) -> tuple[Task, ...]:
        return ()


def _family(value: Any) -> Any:
    return value.get("family", "detr") if isinstance(value, dict) else getattr(value, "family", "")


AnyArchitecture = Annotated[
    Annotated[DetrArchitecture, Tag("detr")]
    | Annotated[PaperArchitecture, Tag("paper")]
    | Annotated[HostArchitecture, Tag("host")]
    | Annotated[GeneratorArchitecture, Tag("generator")],
    Discriminator(
        _family,
        custom_error_type="family",
        custom_error_message="family must be detr, paper, host or generator",
    ),
]
