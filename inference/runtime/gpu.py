"""The GPU runtimes: ONNX Runtime's CUDA and TensorRT providers. Nothing falls back silently."""

import hashlib
import logging
import os
import threading
from collections import Counter
from functools import partial
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from onnxruntime.datasets import get_example

from houghnet.inference.preprocess.geometry import MIN_PADDED, Resize, canvases, resize
from houghnet.inference.runtime.bundle import ENGINES, Arrays, Bundle
from houghnet.inference.runtime.cache import cache_folder
from houghnet.inference.runtime.cuda import Gpu, first_gpu
from houghnet.inference.runtime.devices import INSTANCES_A_RUN, Runtime, Session
from houghnet.inference.runtime.reference import disagreement, reference_image
from houghnet.inference.runtime.sessions import FixedSession, FreeSession, Provider
from houghnet.models.errors import ModelError
from houghnet.models.extras import install_line
from houghnet.models.spec.names import Device

BATCHES = (1, 4, 8, 16)
USES_BEFORE_FIXING = 4
LEAST_FREE_SHARE = 0.4
"""Of the GPU's memory. With less, no more shapes are fixed."""
CUDA: Provider = "CUDAExecutionProvider", {"cudnn_conv_algo_search": "HEURISTIC"}
TENSORRT = "TensorrtExecutionProvider"
Shape = tuple[int, int, int]
"""Batch, height and width."""

log = logging.getLogger("houghnet")


class MainSession:
    """Fills a batch up to one of BATCHES. A shape in repeated use gets a session of its own."""

    def __init__(self, gpu: Gpu, bundle: Bundle, providers: list[Provider], capture: bool) -> None:
        self._gpu, self._bundle, self._providers, self._capture = gpu, bundle, providers, capture
        self._free = FreeSession(gpu, bundle.graphs[bundle.main], providers)
        self._uses, self._fixing = Counter[Shape](), threading.Lock()
        self.fixed: dict[Shape, FixedSession] = {}

    def __call__(self, inputs: Arrays) -> Arrays:
        images = inputs["images"]
        count, height, width, _ = images.shape
        shape = next(size for size in BATCHES if size >= count), height, width
        if shape not in self.fixed:
            with self._fixing:
                self._uses[shape] += 1
                if self._uses[shape] == USES_BEFORE_FIXING:
                    self.fix(shape)
        if session := self.fixed.get(shape):
            return session(images)
        outputs = self._free({"images": np.resize(images, (*shape, 3))})
        return {name: value[:count] for name, value in outputs.items()}

    def fix(self, shape: Shape) -> None:
        """If that fails, the shape is still served, more slowly."""
        if self._providers[0][0] == TENSORRT or self._gpu.free_share() < LEAST_FREE_SHARE:
            return
        try:
            self.fixed[shape] = self._checked(shape)
        except Exception as error:
            what = "a CUDA graph" if self._capture else "a session of its own"
            log.warning("the shape %s runs without %s: %s", shape, what, error)
            if self._capture:
                self._capture = False
                self.fix(shape)

    def _checked(self, shape: Shape) -> FixedSession:
        """It must agree with the free session, on a photo that it was not captured with."""
        bundle, (name, options), (batch, height, width) = self._bundle, self._providers[0], shape
        image = resize(reference_image(bundle), width, height)[None]
        expected = self._free({"images": image})
        session = FixedSession(
            self._gpu,
            bundle.graphs[bundle.main],
            (name, options | {"enable_cuda_graph": 1} if self._capture else options),
            dict(zip(self._free.inputs["images"][:3], shape, strict=True)),
            expected,
        )
        last = {key: value[-1:] for key, value in session(image.repeat(batch, axis=0)).items()}
        if fault := disagreement(last, expected, bundle.manifest.precision):
            raise ModelError(fault)
        return session


def _run_filled(session: FreeSession, inputs: Arrays) -> Arrays:
    """With always as many boxes, the convolutions inside them keep their shapes and plans."""
    count = len(inputs["kept"])
    if count >= INSTANCES_A_RUN:
        return session(inputs)
    rows = np.arange(INSTANCES_A_RUN) % count
    filled = {name: inputs[name][rows] for name in ("kept", "kept_cells") if name in inputs}
    return {name: value[:count] for name, value in session(inputs | filled).items()}


def require(device: Device) -> None:
    """Raise with the cause unless this device works."""
    gpu = first_gpu()
    onnxruntime.preload_dlls()
    if device == "tensorrt":
        try:
            import_module("tensorrt")  # which loads its libraries
        except ImportError as error:
            raise ModelError(
                f"TensorRT does not load ({error}): run `{install_line('gpu')}`"
            ) from None
    example = Path(get_example("sigmoid.onnx"))
    session = FreeSession(gpu, example, [(TENSORRT, {}), CUDA] if device == "tensorrt" else [CUDA])
    try:  # only running shows whether there are kernels for this card
        session({name: np.zeros(shape, np.float32) for name, shape in session.inputs.items()})
    except Exception as error:
        raise ModelError(
            f"ONNX Runtime {onnxruntime.__version__} cannot run on the {gpu.name}. Its wheels hold"
            f" kernels for compute capabilities 7.5 to 9.0, and 12.0. It said: {error}"
        ) from None


def open_gpu(bundle: Bundle, device: Device) -> Runtime:
    """Only the main graph goes to TensorRT: the others are small, and their shapes many."""
    if bundle.manifest.precision == "int8":
        raise ModelError(
            f"{bundle.card.name} is in int8, which is for CPUs. Serve its checkpoint or an fp16"
            " bundle on a GPU, or choose the device cpu"
        )
    gpu, card, providers = first_gpu(), bundle.card, [CUDA]
    if device == "tensorrt":
        libraries = onnxruntime.__version__, version("tensorrt-cu13")
        providers = [(TENSORRT, tensorrt_options(bundle, gpu.name, *libraries)), CUDA]
    main = MainSession(gpu, bundle, providers, os.environ.get("HOUGHNET_CUDA_GRAPHS") != "0")
    sessions: dict[str, Session] = {bundle.main: main}
    for name in bundle.graphs.keys() - {bundle.main}:
        session = FreeSession(gpu, bundle.graphs[name], [CUDA])
        sessions[name] = partial(_run_filled, session) if "kept" in session.inputs else session
    width, height = Resize.plan(640, 480, card.size, card.padding).canvas
    for batch in BATCHES if card.tasks else ():
        main.fix((batch, height, width))
    return Runtime(device, sessions, workers=2, max_batch=BATCHES[-1])  # one runs, one uploads


def tensorrt_options(bundle: Bundle, *platform: str) -> dict[str, Any]:
    """One profile spans every served shape, so that no request can cause a rebuild.

    ONNX Runtime builds a weakly typed network, which ignores the graph's casts. So float16 needs
    `trt_fp16_enable`, and then TensorRT may halve any layer: the check at start must pass.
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
    beside = bundle.folder / ENGINES
    folder = (
        beside
        if (beside / name).is_dir() or os.access(beside, os.W_OK)
        else cache_folder() / ENGINES
    ) / name
    folder.mkdir(parents=True, exist_ok=True)
    return profile | {
        "trt_fp16_enable": bundle.manifest.precision == "fp16",
        "trt_layer_norm_fp32_fallback": True,
        "trt_engine_cache_enable": True,
        "trt_engine_cache_path": str(folder),
        "trt_timing_cache_enable": True,
        "trt_timing_cache_path": str(folder),
    }
