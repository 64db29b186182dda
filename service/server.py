"""`houghnet serve`. It listens at once, loads its models meanwhile, and drains on SIGTERM."""

import sys
import threading

import uvicorn
from loky import cpu_count

from houghnet.inference.runtime.devices import choose_device
from houghnet.models.spec.names import Device
from houghnet.service.app import create_app
from houghnet.service.connections import http_server, listen
from houghnet.service.observability import log
from houghnet.service.process import prepare_process
from houghnet.service.settings import Settings
from houghnet.service.state import Service
from houghnet.service.workers.supervisor import Supervisor

MOST_DEFAULT_WORKERS = 16


def default_workers(device: Device, cores: int) -> int:
    """A GPU leaves most cores free to feed it. On a CPU, one process feeds dozens of cores."""
    if sys.platform != "linux":
        return 1
    return max(1, min(cores // 16 if device == "cpu" else cores * 3 // 4, MOST_DEFAULT_WORKERS))


def serve(settings: Settings) -> None:
    prepare_process()
    device = choose_device("auto") if settings.device == "auto" else settings.device
    workers = settings.workers or default_workers(device, cpu_count())
    settings = settings.model_copy(update={"device": device})
    listeners = listen(settings.host, settings.port, workers)
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    url = f"http://{host}:{listeners[0].getsockname()[1]}"
    server: uvicorn.Server | Supervisor
    if workers == 1:
        service = Service(settings)
        server, models = http_server(create_app(service), settings.upload_seconds), service.models
    else:
        server = Supervisor(settings, workers)
        models = server.models
    failures: list[Exception] = []

    def load() -> None:
        try:
            models.load()
            log.info("ready", url=url)
        except Exception as error:
            failures.append(error)
            server.should_exit = True

    log.info("listening", url=url, workers=workers)
    threading.Thread(target=load, daemon=True).start()
    server.run(listeners)
    if failures:
        raise failures[0]
