"""A photo between the two halves of detection, and what it leaves for the next frame."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from houghnet.inference.forward_pass import ForwardPass
from houghnet.inference.preprocess.geometry import Floats
from houghnet.inference.preprocess.images import Photo
from houghnet.inference.video.scenes import outline, same_scene


@dataclass(eq=False)
class Frame:
    """A photo that has passed the network."""

    photo: Photo
    forward_pass: ForwardPass
    version: str
    temporal_inputs: dict[str, str]
    """The outputs that temporal votes need of it, by the input that each becomes."""

    @cached_property
    def features(self) -> FrameFeatures:
        outputs = self.forward_pass.outputs
        hidden = {name: np.array(outputs[output]) for name, output in self.temporal_inputs.items()}
        size = (self.photo.width, self.photo.height)
        return FrameFeatures(self.version, size, hidden, outline(self.photo.pixels))


@dataclass(frozen=True)
class FrameFeatures:
    """What a frame leaves behind, to be another's auxiliary."""

    version: str
    size: tuple[int, int]
    hidden: dict[str, Floats]
    outline: Floats

    def continues(self, other: FrameFeatures) -> bool:
        ours, theirs = (
            (m.version, m.size, [x.shape for x in m.hidden.values()]) for m in (self, other)
        )
        return ours == theirs and same_scene(self.outline, other.outline)
