"""Who may upload and who may run. A refusal comes before the body is read, and costs nothing.

Only the event loop touches these counts, so they need no lock.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import anyio
from fastapi import Request
from starlette.exceptions import HTTPException
from starlette.types import Message

from houghnet.models.errors import TooLargeError
from houghnet.service.problems import retry_later
from houghnet.service.settings import MEGABYTE, Settings

SLOWEST_UPLOAD = 100_000  # bytes a second
FORM_OVERHEAD = 65_536
LEAST_CHARGE = 8 * MEGABYTE
"""Each upload holds some memory however small it is, so this also bounds their number."""


class Slots:
    def __init__(self, total: int, what: str) -> None:
        self.total, self.taken, self._what = total, 0, what

    def check(self) -> None:
        if self.taken >= self.total:
            raise retry_later(
                429, f"the server is full: it takes {self.total} {self._what} at once"
            )

    @contextmanager
    def take(self) -> Iterator[None]:
        self.check()
        self.taken += 1
        try:
            yield
        finally:
            self.taken -= 1


class Uploads:
    """Bounds each body's size and time, and the temporary disk of all of them together."""

    def __init__(self, settings: Settings) -> None:
        self._free = settings.upload_mb * MEGABYTE
        self._total = self._free
        self._patience = settings.upload_seconds

    @contextmanager
    def guard(self, request: Request, limit: int) -> Iterator[Request]:
        """The same request, whose body can only be read within the limits.

        Disk is charged as bytes arrive, so a client cannot reserve it by announcing a size.
        """
        limit = min(limit, self._total)
        start, received, charged = time.monotonic(), 0, 0

        def check(size: int) -> None:
            if size > limit + FORM_OVERHEAD:
                raise TooLargeError(
                    f"the upload is larger than the limit of {limit // MEGABYTE} MB"
                )
            if min(size, self._total) - charged > self._free:
                raise retry_later(429, "the server's room for uploads is full")

        def charge(size: int) -> None:
            nonlocal charged
            more = max(min(size, self._total) - charged, 0)
            self._free, charged = self._free - more, charged + more

        async def receive() -> Message:
            nonlocal received
            behind = time.monotonic() - start - received / SLOWEST_UPLOAD
            with anyio.move_on_after(self._patience - max(behind, 0)):
                message = await request.receive()
                received += len(message.get("body", b""))
                check(received)
                charge(received)
                return message
            raise HTTPException(408, "the upload is too slow", {"Connection": "close"})

        check(max(int(request.headers.get("content-length", 0)), min(LEAST_CHARGE, limit)))
        charge(min(LEAST_CHARGE, limit))
        try:
            yield Request(request.scope, receive)
        finally:
            self._free += charged
