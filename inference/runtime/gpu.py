"""The GPU runtimes: ONNX Runtime's CUDA and TensorRT providers. Nothing falls back silently."""

import ctypes
import hashlib
import os
import threading
from importlib import import_module
from importlib.metadata import version
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from cachetools import LRUCache

from houghnet.inference.preprocess.geometry import MIN_PADDED, canvases
from houghnet.inference.runtime.bundle import ENGINES, Arrays, Bundle
from houghnet.inference.runtime.cache import cache_folder
from houghnet.inference.runtime.devices import Runtime, Session
from houghnet.models.errors import ModelError
from houghnet.models.spec.names import Device

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
import onnxruntime
from onnxruntime.datasets import get_example

BATCHES = (1, 2, 4, 8)
CUDA = "CUDAExecutionProvider", {"cudnn_conv_algo_search": "HEURISTIC"}
TENSORRT = "TensorrtExecutionProvider"
Provider = tuple[str, dict[str, Any]]


class BoundSession:
    """Inputs go into buffers that stay on the device. A batch is filled up to one of BATCHES."""

    def __init__(self, graph: str | Path, providers: list[Provider], memory: str = "cuda") -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # only shape arithmetic is left to the CPU
        options.log_severity_level = 3
        try:
            self._session = onnxruntime.InferenceSession(
                graph, options, providers, enable_fallback=0
            )
        except Exception as error:  # its errors share no base of their own
            raise ModelError(f"{providers[0][0]} cannot load {Path(graph).name}: {error}") from None
        if self._session.get_providers()[0] != providers[0][0]:
            raise ModelError(f"{providers[0][0]} did not load: install the `gpu` extra")
        self._inputs = [port.name for port in self._session.get_inputs()]
        self._outputs = [port.name for port in self._session.get_outputs()]
        self._memory, self._lock = memory, threading.Lock()
        self._buffers = LRUCache[tuple[str, tuple[int, ...]], Any](32)

    def __call__(self, inputs: Arrays) -> Arrays:
        if "images" not in self._inputs:
            return self._run(inputs)
        images = inputs["images"]
        size = next(size for size in BATCHES if size >= len(images))
        filled = images if size == len(images) else np.resize(images, (size, *images.shape[1:]))
        return {name: value[: len(images)] for name, value in self._run({"images": filled}).items()}

    def _run(self, inputs: Arrays) -> Arrays:
        with self._lock:
            binding = self._session.io_binding()
            for name in self._inputs:
                array = np.ascontiguousarray(inputs[name])
                if (name, array.shape) not in self._buffers:
                    allocate = onnxruntime.OrtValue.ortvalue_from_shape_and_type
                    self._buffers[name, array.shape] = allocate(
                        array.shape, array.dtype.type, self._memory
                    )
                buffer = self._buffers[name, array.shape]
                buffer.update_inplace(array)
                binding.bind_ortvalue_input(name, buffer)
            for name in self._outputs:
                binding.bind_output(name, self._memory)
            self._session.run_with_iobinding(binding)
            return dict(zip(self._outputs, binding.copy_outputs_to_cpu(), strict=True))


def gpu_name() -> str:
    """Asks the driver, which is quick, and needs none of CUDA's other libraries."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise ModelError("there is no NVIDIA driver here (libcuda.so.1 does not load)") from None
    name, device = ctypes.create_string_buffer(256), ctypes.c_int()
    status = driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), 0)
    if status := status or driver.cuDeviceGetName(name, len(name), device):
        raise ModelError(f"the NVIDIA driver finds no usable GPU (CUDA error {status})")
    return name.value.decode()


def require(device: Device) -> None:
    """Raise with the cause unless this device works."""
    gpu_name()
    onnxruntime.preload_dlls()
    if device == "tensorrt":
        try:
            import_module("tensorrt")  # which loads its libraries
        except ImportError as error:
            raise ModelError(f"TensorRT does not load ({error}): install the `gpu` extra") from None
    BoundSession(
        get_example("sigmoid.onnx"), [(TENSORRT, {}), CUDA] if device == "tensorrt" else [CUDA]
    )


def open_gpu(bundle: Bundle, device: Device) -> Runtime:
    """Only `detect` goes to TensorRT: the other graphs are small, and their shapes many."""
    sessions: dict[str, Session] = {}
    for name, graph in bundle.graphs.items():
        providers = [CUDA]
        if device == "tensorrt" and name == bundle.main:
            libraries = onnxruntime.__version__, version("tensorrt-cu13")
            providers = [(TENSORRT, tensorrt_options(bundle, gpu_name(), *libraries)), CUDA]
        sessions[name] = BoundSession(graph, providers)
    for batch, (width, height) in product(BATCHES, canvases(bundle.card.sizes)):
        sessions[bundle.main]({"images": np.zeros((batch, height, width, 3), np.uint8)})
    return Runtime(device, sessions, workers=1, max_batch=BATCHES[-1])


def tensorrt_options(bundle: Bundle, *platform: str) -> dict[str, Any]:
    """One profile spans every served shape, so that no request can cause a rebuild.

    `trt_fp16_enable` stays off: it would let TensorRT halve the layers that export left float32.
    """
    sides = [side for canvas in canvases(bundle.card.sizes) for side in canvas]
    if bundle.card.padding:
        sides += [MIN_PADDED, max(sides) + bundle.card.padding]
    usual = bundle.card.size
    profile = {
        "trt_profile_min_shapes": f"images:1x{min(sides)}x{min(sides)}x3",
        "trt_profile_opt_shapes": f"images:{BATCHES[-2]}x{usual * 3 // 128 * 32}x{usual}x3",
        "trt_profile_max_shapes": f"images:{BATCHES[-1]}x{max(sides)}x{max(sides)}x3",
    }
    # The graph's digest covers its weights and its precision.
    key = repr((bundle.manifest.files[f"{bundle.main}.onnx"], profile, platform))
    name = hashlib.sha256(key.encode()).hexdigest()[:16]
    own = bundle.folder / ENGINES
    folder = (
        own if (own / name).is_dir() or os.access(own, os.W_OK) else cache_folder() / ENGINES
    ) / name
    folder.mkdir(parents=True, exist_ok=True)
    return profile | {
        "trt_engine_cache_enable": True,
        "trt_engine_cache_path": str(folder),
        "trt_timing_cache_enable": True,
        "trt_timing_cache_path": str(folder),
    }
