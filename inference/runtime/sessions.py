"""ONNX Runtime's sessions on a GPU. Their large outputs stay there, as `DeviceArray`s."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from houghnet.inference.preprocess.images import Pixels
from houghnet.inference.runtime.bundle import Arrays
from houghnet.inference.runtime.cuda import DeviceArray, Gpu
from houghnet.models.errors import ModelError
from houghnet.models.extras import install_line

Provider = tuple[str, dict[str, Any]]
LARGEST_FETCHED = 2**16
"""Bytes a row. An output with larger rows leaves the GPU only if it is read."""
ALIGNMENT = 256

# ONNX Runtime keeps a captured graph with the thread that captured it.
_replaying = ThreadPoolExecutor(1, "gpu")


def _open(gpu: Gpu, graph: Path, providers: list[Provider], lengths: dict[str, int]) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # only shape arithmetic is left to the CPU
    options.log_severity_level = 3
    for name, length in lengths.items():
        options.add_free_dimension_override_by_name(name, length)
    try:
        with gpu.gate.shared():
            session = onnxruntime.InferenceSession(graph, options, providers, enable_fallback=0)
    except Exception as error:  # its errors share no base of their own
        raise ModelError(f"{providers[0][0]} cannot load {graph.name}: {error}") from None
    if session.get_providers()[0] != providers[0][0]:
        raise ModelError(f"{providers[0][0]} did not load: run `{install_line('gpu')}`")
    return session


def _place(array: DeviceArray) -> tuple[Any, ...]:
    """The arguments that bind it."""
    return array.gpu.memory, 0, array.dtype.type, list(array.shape), array.address


def _is_small(array: DeviceArray) -> bool:
    return array.nbytes <= LARGEST_FETCHED * len(array)


class FreeSession:
    """Takes any shapes. cuDNN plans its convolutions again whenever theirs change."""

    def __init__(self, gpu: Gpu, graph: Path, providers: list[Provider]) -> None:
        self._gpu, self._session, self._lock = (
            gpu,
            _open(gpu, graph, providers, {}),
            threading.Lock(),
        )
        self.inputs = {port.name: port.shape for port in self._session.get_inputs()}
        types = {port.name: port.type[len("tensor(") : -1] for port in self._session.get_outputs()}
        self._types = {k: np.dtype("float32" if v == "float" else v) for k, v in types.items()}

    def __call__(self, inputs: Arrays) -> Arrays:
        gpu = self._gpu
        with self._lock, gpu.gate.shared():
            binding = self._session.io_binding()
            for name in self.inputs:
                value: Any = inputs[name]
                if isinstance(value, DeviceArray):
                    binding.bind_input(name, *_place(value))
                else:
                    binding.bind_cpu_input(name, np.ascontiguousarray(value))
            for name in self._types:
                binding.bind_output(name, gpu.memory)
            self._session.run_with_iobinding(binding)
            values = binding.get_outputs()
        outputs: dict[str, Any] = {}
        for (name, dtype), value in zip(self._types.items(), values, strict=True):
            # The values refer into the binding, which uses its session when it is destroyed.
            owner = self._session, binding, value
            array = DeviceArray(gpu, owner, value.data_ptr(), tuple(value.shape()), dtype)
            outputs[name] = np.asarray(array) if _is_small(array) else array
        return outputs


class FixedSession:
    """The main graph at one shape, so that all shape arithmetic is folded away when it loads.

    Its input and outputs have fixed addresses, as a CUDA graph needs. A batch is uploaded beside
    them while another runs, and its outputs are copied out before the next one starts.
    """

    def __init__(
        self,
        gpu: Gpu,
        graph: Path,
        provider: Provider,
        lengths: dict[str, int],
        example: Arrays,
    ) -> None:
        """`lengths` names the batch, height and width. `example` is the outputs for one image."""
        self._gpu, self._session = gpu, _open(gpu, graph, [provider], lengths)
        self.captured = bool(provider[1].get("enable_cuda_graph"))
        batch, height, width = lengths.values()
        block = gpu.allocate(batch * height * width * 3)
        shape = batch, height, width, 3
        self._input = DeviceArray(gpu, block, block.address, shape, np.dtype(np.uint8))
        # One block holds all outputs, the small ones first, so that each move is one copy.
        self._layout: dict[str, DeviceArray] = {}
        self._size = self._small_size = 0
        for name, row in sorted(example.items(), key=lambda item: item[1].nbytes):
            array = DeviceArray(gpu, None, self._size, (batch, *row.shape[1:]), row.dtype)
            self._layout[name] = array
            self._size += -(-array.nbytes // ALIGNMENT) * ALIGNMENT
            self._small_size = self._size if _is_small(array) else self._small_size
        self._outputs = gpu.allocate(self._size)
        self._binding = self._session.io_binding()
        self._binding.bind_input("images", *_place(self._input))
        for name, array in self._layout.items():
            placed = replace(array, address=self._outputs.address + array.address)
            self._binding.bind_output(name, *_place(placed))
        blank = np.zeros(shape, np.uint8)
        gpu.copy((block.address, blank.ctypes.data, blank.nbytes))
        _replaying.submit(self._capture).result()

    def __call__(self, images: Pixels) -> Arrays:
        """At most a batch of them. The rest of the batch is what was there before."""
        gpu, images = self._gpu, np.ascontiguousarray(images, np.uint8)
        assert images.nbytes <= self._input.nbytes
        uploaded, kept = gpu.allocate(self._input.nbytes), gpu.allocate(self._size)
        gpu.copy((uploaded.address, images.ctypes.data, images.nbytes))

        def run() -> None:
            gpu.copy((self._input.address, uploaded.address, images.nbytes))
            with gpu.gate.shared():
                self._session.run_with_iobinding(self._binding)
            gpu.copy((kept.address, self._outputs.address, self._size))

        _replaying.submit(run).result()
        small = np.empty(self._small_size, np.uint8)
        if small.size:
            gpu.copy((small.ctypes.data, kept.address, small.nbytes))
        outputs: dict[str, Any] = {}
        for name, array in self._layout.items():
            if _is_small(array):
                outputs[name] = np.ndarray(array.shape, array.dtype, small, array.address)
            else:
                outputs[name] = replace(array, owner=kept, address=kept.address + array.address)
        return {name: value[: len(images)] for name, value in outputs.items()}

    def _capture(self) -> None:
        """In a session's first run, ONNX Runtime warms up, captures and replays."""
        with self._gpu.gate.alone():
            self._session.run_with_iobinding(self._binding)
