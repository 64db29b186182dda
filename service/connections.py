"""Sockets, and uvicorn on them."""

import asyncio
import socket

import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from houghnet.models.errors import HoughNetError


def listen(host: str, port: int, count: int) -> list[socket.socket]:
    """Linux spreads connections evenly over several sockets, but not over one socket's readers."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        # This one does not share its port, and so fails if another server has it.
        first = socket.create_server((host, port), family=family, backlog=2048)
        if count == 1:
            return [first]
        with first:
            address = first.getsockname()
        return [
            socket.create_server(address, family=family, backlog=2048, reuse_port=True)
            for _ in range(count)
        ]
    except OSError as error:
        raise HoughNetError(f"cannot listen on {host}:{port}: {error.strerror}") from None


def http_server(app: FastAPI, header_seconds: float) -> uvicorn.Server:
    class Protocol(HttpToolsProtocol):
        """Closes a connection whose next request's headers do not come.

        uvicorn's keep-alive timer starts only after a reply, and any one byte stops it.
        """

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self._timer = self.loop.call_later(header_seconds, transport.close)

        def on_headers_complete(self) -> None:
            self._timer.cancel()
            super().on_headers_complete()

        def on_response_complete(self) -> None:
            if not self.pipeline:
                self._timer = self.loop.call_later(header_seconds, self.transport.close)
            super().on_response_complete()

        def connection_lost(self, exc: Exception | None) -> None:
            self._timer.cancel()
            super().connection_lost(exc)

    return uvicorn.Server(uvicorn.Config(app, http=Protocol, log_config=None, access_log=False))
