"""Names that the command line needs before anything slow is imported."""

from typing import Literal

DEFAULT_MODEL = "coco-hybrid"

Task = Literal["boxes", "masks", "keypoints", "boxes3d"]
Augment = Literal["none", "flip", "multiscale"]
Precision = Literal["fp32", "fp16", "int8"]
Device = Literal["auto", "cpu", "cuda", "tensorrt"]
