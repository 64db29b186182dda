"""The log-polar vote field of HoughNet (Samet, Hicsonmez and Akbas, 2020). No torch."""

import math
from itertools import pairwise
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from houghnet.models.spec.record import Record


class VoteField(Record):
    """Regions around a voter: a centre disc, then rings cut into equal angles.

    An offset is target minus voter, in cells, with y down. Region 0 is the disc, and the others
    count outwards ring by ring, from +x towards +y.
    """

    radii: tuple[NonNegativeFloat, ...] = Field(min_length=1)
    """The outer radius of the disc and of each ring, inclusive."""
    angle_bins: PositiveInt = 4
    centre: bool = True
    """False cuts the disc into angles like a ring, as the temporal field does."""
    silent: int = Field(default=0, ge=0)
    """So many of the innermost radii cast no votes, as in the paper's ablations."""
    size: PositiveInt | None = None
    """Crop the field to this odd side. By default the outer ring fits whole."""
    canvas: PositiveInt | None = None
    """Weigh regions as the paper's code does: by their size on a canvas of this side, uncropped."""
    shift: int = 0
    """Land each vote this many cells right and down, as two published checkpoints do."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if any(inner >= outer for inner, outer in pairwise(self.radii)):
            raise ValueError(f"radii must increase, but are {self.radii}")
        if self.silent >= len(self.radii):
            raise ValueError("silent leaves no ring to vote")
        if self.size is not None and self.size % 2 == 0:
            raise ValueError(f"size must be odd, but is {self.size}")
        if not self.denominators().all():
            raise ValueError("a region holds no cell: use wider rings or fewer angle bins")
        return self

    @property
    def regions(self) -> int:
        return self._within(len(self.radii)) - self._within(self.silent)

    @property
    def reach(self) -> int:
        """The farthest that a vote goes along an axis, in cells."""
        return math.floor(self.radii[-1]) if self.size is None else self.size // 2

    def grid(self) -> NDArray[np.int64]:
        """The region of each offset, or -1, at [dy + reach, dx + reach]."""
        return self._regions(np.arange(-self.reach, self.reach + 1) - self.shift)

    def denominators(self) -> NDArray[np.int64]:
        """Algorithm 1's K_r: a region's evidence is divided by this."""
        if self.canvas is None:
            grid = self.grid()
        else:
            grid = self._regions(np.arange(self.canvas) - self.canvas // 2)
        return np.bincount(grid[grid >= 0], minlength=self.regions)

    def kernels(self) -> NDArray[np.float32]:
        """One transposed-convolution kernel a region: [regions, side, side]."""
        member = self.grid() == np.arange(self.regions)[:, None, None]
        return np.asarray(member / self.denominators()[:, None, None], np.float32)

    def _regions(self, offsets: NDArray[np.int64]) -> NDArray[np.int64]:
        dy, dx = np.meshgrid(offsets, offsets, indexing="ij")
        ring = np.searchsorted(np.square(self.radii), dx * dx + dy * dy)
        degrees = np.degrees(np.arctan2(dy, dx)).round(9)
        if self.canvas is not None:
            degrees = np.trunc(degrees)  # moves 13 far cells, and so the outer denominators
        region = ring * self.angle_bins + (degrees % 360 * self.angle_bins // 360).astype(np.int64)
        if self.centre:
            region = np.maximum(region - (self.angle_bins - 1), 0)
        voting = (ring >= self.silent) & (ring < len(self.radii))
        return np.where(voting, region - self._within(self.silent), -1)

    def _within(self, rings: int) -> int:
        return rings and rings * self.angle_bins - self.centre * (self.angle_bins - 1)


LIGHT = VoteField(radii=(2, 8, 16), size=17, canvas=128)
"""The paper's 9 regions."""
BASE = VoteField(radii=(2, 8, 16, 32, 128), size=65, canvas=128)
"""The paper's 17 regions. The last ring is all that lies beyond 32."""
TEMPORAL = VoteField(radii=(8,), centre=False)
"""The paper's 4 directions of motion."""
COARSE = VoteField(radii=(0, 2, 5, 11))
"""13 regions for the heads on DETR, whose cells are so large that
a centre wider than one cell merges small neighbours."""
