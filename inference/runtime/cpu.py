"""The CPU runtime: OpenVINO."""

import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import LifoQueue

from loky import cpu_count

from houghnet.inference.runtime.bundle import Arrays, Bundle
from houghnet.inference.runtime.devices import Runtime, Session
from houghnet.inference.runtime.windows import windowed

# Importing OpenVINO's model converter, which we do not use, sends usage statistics.
sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]
import openvino  # noqa: E402

# One image keeps a few threads busy, so they share it: the same throughput, at less latency.
THREADS_A_STREAM = 4
MAX_BATCH = 2  # a larger one costs memory and gains nothing
MAIN_KERNELS, OTHER_KERNELS = 500, 160
"""Cached for the usual shapes, as a new one adds a tenth to a run. With no limit they pile up."""
REGION_STREAMS = 4


class CpuSession:
    """With `outputs`, only the part of the graph that gives them."""

    def __init__(
        self, graph: Path, threads: int, streams: int = 1, outputs: Sequence[str] = ()
    ) -> None:
        core = openvino.Core()
        model = core.read_model(graph)
        if outputs:
            model = openvino.Model([model.output(name) for name in outputs], model.get_parameters())
        settings = {
            "INFERENCE_PRECISION_HINT": "f32",  # the default would be bfloat16 on some CPUs
            "INFERENCE_NUM_THREADS": threads,
            "NUM_STREAMS": streams,
            "ENABLE_CPU_PINNING": False,
            "CPU_RUNTIME_CACHE_CAPACITY": MAIN_KERNELS if graph.stem == "detect" else OTHER_KERNELS,
        }
        self._model = core.compile_model(model, "CPU", settings)
        self._inputs = [port.any_name for port in self._model.inputs]
        self._outputs = [port.names for port in self._model.outputs]  # a merged tensor has several
        self._requests: LifoQueue[openvino.InferRequest] = LifoQueue()
        for _ in range(streams):
            self._requests.put(self._model.create_infer_request())

    def __call__(self, inputs: Arrays) -> Arrays:
        request = self._requests.get()
        try:
            outputs = request.infer([inputs[name] for name in self._inputs], share_inputs=True)
        finally:
            self._requests.put(request)
        named = zip(self._outputs, outputs.to_tuple(), strict=True)
        return {name: value for names, value in named for name in names}


def open_cpu(bundle: Bundle) -> Runtime:
    threads = cpu_count()  # which follows affinity and cgroup quotas
    streams = max(1, threads // THREADS_A_STREAM)

    def open_graph(name: str) -> Session:
        if getattr(bundle.card.architecture, name, None) != "region":
            return CpuSession(bundle.graphs[name], threads, streams)
        # These are too small for threads to share, so a crowd's groups run side by side.
        own = max(streams, min(threads, REGION_STREAMS))
        return windowed(CpuSession(bundle.graphs[name], threads, own))

    with ThreadPoolExecutor() as pool:
        sessions = dict(zip(bundle.graphs, pool.map(open_graph, bundle.graphs), strict=True))
    return Runtime("cpu", sessions, workers=streams, max_batch=MAX_BATCH)
