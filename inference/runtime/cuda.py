"""Arrays in a GPU's memory, through NVIDIA's driver.

ONNX Runtime's own copies hold Python's lock, and cannot copy one image's part of a batch.
"""

import ctypes
import math
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from houghnet.models.errors import ModelError

STREAM_PER_THREAD = c_void_p(2)


class CaptureGate:
    """While a CUDA graph is captured, a CUDA call on any other thread would spoil it."""

    def __init__(self) -> None:
        self._changed, self._users, self._capturing = threading.Condition(), 0, False

    @contextmanager
    def shared(self) -> Iterator[None]:
        """Not reentrant."""
        with self._changed:
            self._changed.wait_for(lambda: not self._capturing)
            self._users += 1
        try:
            yield
        finally:
            with self._changed:
                self._users -= 1
                self._changed.notify_all()

    @contextmanager
    def alone(self) -> Iterator[None]:
        """For one thread only."""
        try:
            with self._changed:
                self._capturing = True
                self._changed.wait_for(lambda: not self._users)
            yield
        finally:
            with self._changed:
                self._capturing = False
                self._changed.notify_all()


@dataclass(eq=False)
class Block:
    address: int


class Gpu:
    """The first visible GPU. Any thread may use it, and a copy is done when its call returns."""

    memory = "cuda"
    """ONNX Runtime's name for where the addresses point."""

    def __init__(self, driver: Any) -> None:
        self._driver, self._context, self.gate = driver, c_void_p(), CaptureGate()
        self._unused: dict[int, deque[int]] = defaultdict(deque)
        name, device = ctypes.create_string_buffer(256), c_int()
        if status := (
            driver.cuInit(0)
            or driver.cuDeviceGet(byref(device), 0)
            or driver.cuDeviceGetName(name, len(name), device)
            or driver.cuDevicePrimaryCtxRetain(byref(self._context), device)
        ):
            raise ModelError(f"the NVIDIA driver finds no usable GPU (CUDA error {status})")
        self.name = name.value.decode()

    def allocate(self, size: int) -> Block:
        """Blocks are reused and never freed, as freeing waits for all that the GPU is doing."""
        size = 1 << (size - 1).bit_length()
        unused, address = self._unused[size], c_uint64()
        try:
            address.value = unused.pop()
        except IndexError:
            self._call(("cuMemAlloc_v2", byref(address), c_size_t(size)))
        weakref.finalize(block := Block(address.value), unused.append, address.value)
        return block

    def copy(self, *copies: tuple[int, int, int]) -> None:
        """Each is (to, from, bytes). Either address may be the host's."""
        calls = [
            ("cuMemcpyAsync", c_uint64(target), c_uint64(source), c_size_t(size), STREAM_PER_THREAD)
            for target, source, size in copies
        ]
        self._call(*calls, ("cuStreamSynchronize", STREAM_PER_THREAD))

    def free_share(self) -> float:
        free, total = c_size_t(), c_size_t()
        self._call(("cuMemGetInfo_v2", byref(free), byref(total)))
        return free.value / total.value

    def _call(self, *calls: tuple[Any, ...]) -> None:
        with self.gate.shared():
            for name, *arguments in (("cuCtxSetCurrent", self._context), *calls):
                if status := getattr(self._driver, name)(*arguments):
                    raise RuntimeError(f"{name} failed with CUDA error {status}")


@cache
def first_gpu() -> Gpu:
    try:
        return Gpu(ctypes.CDLL("libcuda.so.1"))
    except OSError:
        raise ModelError("there is no NVIDIA driver here (libcuda.so.1 does not load)") from None


@dataclass(frozen=True, eq=False)
class DeviceArray:
    """A session takes it, or a slice of its rows, where it lies. Other uses fetch it, once."""

    gpu: Gpu
    owner: object
    """The memory is ours for as long as this lives."""
    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @cached_property
    def _fetched(self) -> NDArray[Any]:
        array = np.empty(self.shape, self.dtype)
        self.gpu.copy((array.ctypes.data, self.address, self.nbytes))
        return array

    def copy(self) -> DeviceArray:
        """On the GPU, in a block of its own, so that the rest of its batch can go."""
        block = self.gpu.allocate(self.nbytes)
        self.gpu.copy((block.address, self.address, self.nbytes))
        return replace(self, owner=block, address=block.address)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self._fetched, dtype, copy=copy)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, slice) or index.step is not None:
            return self._fetched[index]
        rows = range(len(self))[index]
        address = self.address + rows.start * (self.nbytes // len(self))
        return replace(self, address=address, shape=(len(rows), *self.shape[1:]))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._fetched, name)
