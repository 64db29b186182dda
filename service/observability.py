"""A log line, metrics and an id for each request. Logs hold no image, file name or vote id."""

import logging
import re
import secrets
import sys
import time

import anyio
import structlog
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from houghnet.service.metrics import Metrics
from houghnet.service.problems import CLIENT_LEFT, problem_response

log = structlog.get_logger()
QUIET_ROUTES = ("/health/live", "/health/ready", "/metrics")


def configure_logs() -> None:
    """JSON lines on stderr, or colours on a terminal. uvicorn's own lines take the same form."""
    shared: list[structlog.typing.Processor] = [
        structlog.contextvars.merge_contextvars,
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
        structlog.processors.format_exc_info,
    ]
    render = (
        structlog.dev.ConsoleRenderer if sys.stderr.isatty() else structlog.processors.JSONRenderer
    )
    factory = structlog.WriteLoggerFactory(sys.stderr)
    structlog.configure([*shared, render()], logger_factory=factory, cache_logger_on_first_use=True)
    handler = logging.StreamHandler()
    handler.setFormatter(structlog.stdlib.ProcessorFormatter(render(), foreign_pre_chain=shared))
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.getLogger("houghnet").setLevel(logging.INFO)


class Observer:
    """The outermost middleware. It also turns our own faults into a 500."""

    def __init__(self, app: ASGIApp, metrics: Metrics, patience: float) -> None:
        self.app, self.metrics, self.patience = app, metrics, patience

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        given = Headers(scope=scope).get("x-request-id", "")
        request_id = (
            given if re.fullmatch(r"[\w.-]{1,64}", given, re.ASCII) else secrets.token_hex(8)
        )
        start, status = time.perf_counter(), None

        async def observed(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                MutableHeaders(scope=message).update(
                    {"x-request-id": request_id, "x-content-type-options": "nosniff"}
                )
            with anyio.fail_after(
                self.patience
            ):  # a client that stops reading must not hold a slot
                await send(message)

        with structlog.contextvars.bound_contextvars(request_id=request_id):
            try:
                await self.app(scope, receive, observed)
            except Exception as error:
                log.exception("failed")
                if status is None:
                    await problem_response(scope["path"], error)(scope, receive, observed)
            finally:
                self._record(scope, status or CLIENT_LEFT, time.perf_counter() - start)

    def _record(self, scope: Scope, status: int, seconds: float) -> None:
        route = getattr(scope.get("route"), "path", "other")
        self.metrics.requests.labels(route, status).inc()
        self.metrics.seconds.labels(route).observe(seconds)
        if route not in QUIET_ROUTES:
            ms = round(1000 * seconds, 1)
            log.info("request", method=scope["method"], route=route, status=status, ms=ms)
