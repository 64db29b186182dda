"""`make gpu-check`: a GPU's results beside the CPU's, and the service's speed beside the peer's.

Each step has a process of its own and a time limit, so that one that fails hides no other. This
needs no more than a bare install, ONNX Runtime and the peer's packages.
"""

import io
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, NamedTuple
from urllib.request import ProxyHandler, build_opener

import numpy as np
import typer
from PIL import Image, ImageOps

from benchmarks.parity import LIMITS, differences
from benchmarks.speed.load import press
from houghnet import Detector
from houghnet.inference.preprocess.geometry import Resize
from houghnet.inference.preprocess.images import find_files
from houghnet.inference.runtime.cache import open_bundle
from houghnet.inference.runtime.devices import choose_device, open_runtime
from houghnet.inference.threads import threaded_map
from houghnet.models.spec.names import DEFAULT_MODEL, Device
from houghnet.models.weights import REPOSITORY

CAMERA = 640, 480
say = partial(print, flush=True)


class Running(NamedTuple):
    port: int
    wait: Callable[[], None]
    """Until it is ready."""


def check(
    model: str = DEFAULT_MODEL,
    device: Device = "cuda",
    peer_weights: str = REPOSITORY,
    images: Path | None = None,
    cuda_graphs: bool = True,
    clients: int = 128,
    peer_workers: int = 6,
    seconds: float = 5,
    minutes: float = 3,
    steps: str = "parity,service,peer,engine,layout,tensorrt",
) -> None:
    """`model` is a name or a bundle, and `peer_weights` a name or a folder.

    Photos are cut to 640x480, so that neither server pads. Each timing takes `seconds`, and steps
    that are left after `minutes` are skipped. `--device cpu` is a dry run.
    """
    deadline, photos, failed, rates = time.monotonic() + 60 * minutes, _photos(images), [], {}
    os.environ["HOUGHNET_CUDA_GRAPHS"] = str(int(cuda_graphs))
    os.environ["HOUGHNET_MAX_REQUESTS"] = str(2 * clients)
    jpegs, on_gpu = [_jpeg(photo) for photo in photos], device != "cpu"

    def apart(step: Callable[..., None], *arguments: Any) -> None:
        process = multiprocessing.get_context("spawn").Process(target=step, args=arguments)
        process.start()
        process.join(min(deadline - time.monotonic(), 25 * minutes))
        process.kill()
        if (status := process.exitcode) != 0:
            raise RuntimeError("it ran out of time" if status is None else f"exit status {status}")

    def timed(name: str, server: Running, path: str, count: int, warm_up: float = 1) -> None:
        load = press(
            server.port, path, jpegs, count, warm_up, seconds if count > 1 else seconds / 3
        )
        rates.setdefault(name, load.rate)
        say(f"  {name:<26}{count:>4} clients {load}")
        if load.refused or not load.rate:
            raise RuntimeError("requests were refused, or none was answered in time")

    def service() -> None:
        command = ["houghnet.cli", "serve", "--model", model, "--device", device, "--port"]
        with _server(command, "/health/ready", deadline) as server:
            server.wait()
            timed("houghnet", server, "/detect", clients, 2)
            timed("houghnet", server, "/detect", 1)
            timed("houghnet, explain=false", server, "/detect?explain=false", clients)
            if "keypoints" in open_bundle(model, "fp16" if on_gpu else "int8").card.tasks:
                timed("houghnet, masks and poses", server, "/detect?tasks=masks,keypoints", clients)

    def peer() -> None:
        theirs.wait()
        timed("peer", theirs, "/detect", clients, seconds + 3)  # each batch size is planned anew
        timed("peer", theirs, "/detect", 1)
        for name in rates.keys() & {"houghnet", "houghnet, explain=false"}:
            say(f"  {name}: {rates[name] / rates['peer']:.2f} times the peer")

    def layout() -> None:
        apart(_engine, model, device, cuda_graphs, seconds, {"prefer_nhwc": 1})

    def tensorrt() -> None:
        if find_spec("tensorrt") is None:
            return say("  TensorRT is not installed, so it has not been checked")
        return apart(_parity, model, "tensorrt", photos, seconds)

    every = {
        "parity": partial(apart, _parity, model, device, photos, seconds),
        "service": service,
        "peer": peer,
        "engine": partial(apart, _engine, model, device, not cuda_graphs, seconds, {}),
        "layout": layout,
        "tensorrt": tensorrt,
    }
    chosen = {name: every[name] for name in steps.split(",")}
    with ExitStack() as running:
        if "peer" in chosen:  # it loads while the first step runs
            command = ["benchmarks.speed.peer", "--weights", peer_weights, "--threshold", "0.5"]
            command += ["--device", "cuda" if on_gpu else "cpu", "--batch", "16"]
            command += ["--api-servers", str(-(-peer_workers // 2))]
            theirs = running.enter_context(_server(command, "/health", deadline, str(peer_workers)))
        for name, step in chosen.items():
            if _attempt(name, step, deadline):
                continue
            failed.append(name)
            if name in ("parity", "service") and os.environ["HOUGHNET_CUDA_GRAPHS"] == "1":
                os.environ["HOUGHNET_CUDA_GRAPHS"] = "0"
                if not _attempt(f"{name} and all that follows without CUDA graphs", step, deadline):
                    os.environ["HOUGHNET_CUDA_GRAPHS"] = "1"
                    say("  CUDA graphs were not the cause, and are on again")
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


def _attempt(name: str, step: Callable[[], None], deadline: float) -> bool:
    """False if it failed."""
    if (left := deadline - time.monotonic()) < 10:
        say(f"{name}: skipped, as time is up")
        return True
    say(f"{name} ({left:.0f} s left)")
    try:
        step()
    except Exception as error:
        say(f"  FAILED: {type(error).__name__}: {error}")
        return False
    return True


def _parity(model: str, device: Device, photos: list[Image.Image], seconds: float) -> None:
    """A name is compared with its float32 on the CPU, and a bundle with itself there."""
    start = time.monotonic()
    detector = Detector(model, device)
    say(f"  {device} in {detector.bundle.manifest.precision} loaded in {_since(start)}")
    _time_engine(detector.runtime.sessions["detect"], detector.card, detector.runtime, seconds)
    errors = differences(Detector(model, "cpu", "fp32"), detector, photos[:4])
    for name, error in errors.items():
        verdict = "ok" if error <= LIMITS[name] else "TOO LARGE"
        say(f"  {name:<10} differ by {error:.4f}, of {LIMITS[name]} allowed: {verdict}")
    sys.exit(not all(error <= LIMITS[name] for name, error in errors.items()))


def _engine(model: str, device: Device, capture: bool, seconds: float, options: dict) -> None:
    """The main graph alone, with other settings."""
    from houghnet.inference.runtime import gpu

    say(f"  CUDA graphs {'on' if capture else 'off'}, provider options {options}")
    os.environ["HOUGHNET_CUDA_GRAPHS"] = str(int(capture))
    gpu.CUDA[1].update(options)
    gpu.BATCHES = gpu.BATCHES[0], gpu.BATCHES[-1]
    bundle = open_bundle(model, "int8" if device == "cpu" else "fp16")
    runtime = open_runtime(bundle, choose_device(device))
    _time_engine(runtime.sessions["detect"], bundle.card, runtime, seconds)


def _time_engine(session: Any, card: Any, runtime: Any, seconds: float) -> None:
    """With uploads and the small outputs' downloads, but no decoding or HTTP."""
    for shape, fixed in getattr(session, "fixed", {}).items():
        say(f"  {shape} has {'a CUDA graph' if fixed.captured else 'a fixed session'}")
    width, height = Resize.plan(*CAMERA, card.size, card.padding).canvas
    for batch, threads in ((1, 1), (runtime.max_batch, runtime.workers)):
        images = np.random.default_rng(0).integers(256, size=(batch, height, width, 3), dtype="u1")
        session({"images": images})
        start = time.monotonic()

        def work(_: int, images: Any = images, stop: float = start + seconds / 4) -> int:
            done = 0
            while time.monotonic() < stop:
                done += len(session({"images": images})["boxes"])
            return done

        rate = sum(threaded_map(work, range(threads), threads)) / (time.monotonic() - start)
        say(f"  detect.onnx at {width}x{height} in batches of {batch:>2}: {rate:7.1f} images/s")


@contextmanager
def _server(command: list[str], health: str, deadline: float, *last: str) -> Iterator[Running]:
    """Its port goes after `command`. The errors in its log are shown when it has stopped."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    with TemporaryFile() as log:
        start, arguments = time.monotonic(), [sys.executable, "-m", *command, str(port), *last]
        process = subprocess.Popen(arguments, stdout=log, stderr=log, start_new_session=True)

        def lines() -> list[str]:
            return os.pread(log.fileno(), 2**26, 0).decode(errors="replace").splitlines()

        def wait() -> None:
            limit = min(deadline, time.monotonic() + (deadline - start) / 2)
            while process.poll() is None and time.monotonic() < limit:
                with suppress(OSError):
                    url = f"http://127.0.0.1:{port}{health}"
                    build_opener(ProxyHandler({})).open(url, timeout=2).close()
                    return say(f"  ready within {_since(start)}")
                time.sleep(0.2)
            raise RuntimeError("it did not start:\n" + "\n".join(lines()[-30:]))

        try:
            yield Running(port, wait)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            alarms = [line for line in lines() if "Error" in line or "runs without" in line]
            for line in list(dict.fromkeys(alarms))[:5]:
                say(f"  {command[0]} said: {line[-600:]}")


def _photos(folder: Path | None) -> list[Image.Image]:
    bundled = [files("houghnet.export") / "astronaut.jpg"]
    bundled += [files("houghnet.service") / "page" / name for name in ("cat.jpg", "coffee.jpg")]
    paths = find_files(folder)[:64] if folder else bundled
    return [ImageOps.fit(Image.open(path).convert("RGB"), CAMERA) for path in paths]


def _jpeg(photo: Image.Image) -> bytes:
    photo.save(buffer := io.BytesIO(), "JPEG", quality=90)
    return buffer.getvalue()


def _since(start: float) -> str:
    return f"{time.monotonic() - start:.0f} s"


if __name__ == "__main__":
    typer.run(check)
