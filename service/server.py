"""One server process. It listens at once, loads its models meanwhile, and drains on SIGTERM."""

import socket
import threading

import uvicorn

from houghnet.models.errors import HoughNetError
from houghnet.service.app import create_app
from houghnet.service.memory import share_heap
from houghnet.service.observability import configure_logs, log
from houghnet.service.settings import Settings
from houghnet.service.state import Service


def serve(settings: Settings) -> None:
    share_heap()
    configure_logs()
    service = Service(settings)
    listener = _listen(settings.host, settings.port)
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    url = f"http://{host}:{listener.getsockname()[1]}"
    server = uvicorn.Server(uvicorn.Config(create_app(service), log_config=None, access_log=False))
    failures: list[Exception] = []

    def load() -> None:
        try:
            service.models.load()
            log.info("ready", url=url)
        except Exception as error:
            failures.append(error)
            server.should_exit = True

    log.info("listening", url=url)
    threading.Thread(target=load, daemon=True).start()
    server.run([listener])
    if failures:
        raise failures[0]


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise HoughNetError(f"cannot listen on {host}:{port}: {error.strerror}") from None
