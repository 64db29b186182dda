"""The one interface between the training loop and a family of networks."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from houghnet.training.losses.dense import Losses


class Task(nn.Module):
    """Holds the networks that a stage needs. The parameters that require a gradient learn."""

    steps_per_epoch: int
    leaves_out = False
    """Whether a step may leave some of those parameters unused."""
    rates: Mapping[str, float] = {}
    """The learning rates of parts that have their own, by the start of their parameters' names."""
    progress = 0.0
    """The share of the stage that is done, which the loop keeps up to date."""

    def batches(self, first_step: int) -> Iterator[tuple[Any, ...]]:
        """This process's share of each step, without end. Use only the seed and the step's number
        for randomness, so that a resumed run is identical."""
        raise NotImplementedError

    def forward(self, *batch: Any) -> Losses:
        """Losses whose mean over the processes is the whole batch's."""
        raise NotImplementedError
