"""The small interface between a bundle's graphs and whatever runs them."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from houghnet.inference.runtime.bundle import CALIBRATION, Arrays, Bundle
from houghnet.inference.runtime.cuda import first_gpu
from houghnet.models.errors import ModelError
from houghnet.models.extras import extras_named
from houghnet.models.spec.card import find_card
from houghnet.models.spec.names import Device, Precision

INSTANCES_A_RUN = 16
"""The most boxes that a mask or pose graph is given at once."""

Session = Callable[[Arrays], Arrays]
"""Runs one graph on the inputs that it needs out of those given. Threads may share it."""


@dataclass(frozen=True)
class Runtime:
    device: Device
    sessions: Mapping[str, Session]
    workers: int
    """How many batches are best run at once."""
    max_batch: int

    @property
    def capacity(self) -> int:
        """How many images in flight keep it busy."""
        return self.workers * self.max_batch


def choose_device(device: Device) -> Device:
    """`auto` is CUDA if that works, and else the CPU. Any other choice works or raises."""
    if device == "cpu":
        return device
    try:
        first_gpu()
        with extras_named(ModelError):
            from houghnet.inference.runtime import gpu

        gpu.require("cuda" if device == "auto" else device)
    except ModelError as error:
        if device != "auto":
            raise ModelError(f"cannot use the device {device}: {error}") from None
        logging.getLogger("houghnet").info("using the CPU, as %s", error)
        return "cpu"
    return "cuda" if device == "auto" else device


def default_precision(model: str | Path, device: Device) -> Precision:
    if device != "cpu":
        return "fp16"
    return "int8" if find_card(model).with_name(CALIBRATION).exists() else "fp32"


def open_runtime(bundle: Bundle, device: Device) -> Runtime:
    if device == "cpu":
        from houghnet.inference.runtime.cpu import open_cpu

        return open_cpu(bundle)
    from houghnet.inference.runtime.gpu import open_gpu

    return open_gpu(bundle, device)
