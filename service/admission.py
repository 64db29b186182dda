"""Who may upload and who may run. A refusal comes before the body is read, and costs nothing."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import Array, c_int64

import anyio
from fastapi import Request
from starlette.exceptions import HTTPException
from starlette.types import Message

from houghnet.models.errors import TooLargeError
from houghnet.service.problems import retry_later
from houghnet.service.settings import MEGABYTE, Settings

SLOWEST_UPLOAD = 100_000  # bytes a second
FORM_OVERHEAD = 65_536


class Usage:
    """What is in use of each limit, over all processes.

    `cells` is a table [process, kind]. Only a process's event loop writes its row, so there is no
    lock for a dying process to keep.
    """

    KINDS = ("requests", "clips", "bytes")

    def __init__(self, cells: Array[c_int64] | None = None, process: int = 0) -> None:
        self._cells = (c_int64 * len(self.KINDS))() if cells is None else cells
        self.process = process

    def total(self, kind: str) -> int:
        return sum(self._cells[self.KINDS.index(kind) :: len(self.KINDS)])

    def add(self, kind: str, amount: int) -> None:
        self._cells[self.process * len(self.KINDS) + self.KINDS.index(kind)] += amount

    def clear(self) -> None:
        for column in range(len(self.KINDS)):
            self._cells[self.process * len(self.KINDS) + column] = 0


class Slots:
    def __init__(self, usage: Usage, kind: str, total: int) -> None:
        self._usage, self._kind, self._total = usage, kind, total

    def check(self, more: int = 1) -> None:
        if self._usage.total(self._kind) + more > self._total:
            detail = f"the server is full: it takes {self._total} {self._kind} at once"
            raise retry_later(429, detail)

    @contextmanager
    def take(self) -> Iterator[None]:
        self._usage.add(self._kind, 1)  # first, so that two processes do not both take the last
        try:
            self.check(more=0)
            yield
        finally:
            self._usage.add(self._kind, -1)


class Uploads:
    """Bounds each body's size and time, and the bytes of all of them together."""

    def __init__(self, usage: Usage, settings: Settings) -> None:
        self._usage, self._total = usage, settings.upload_mb * MEGABYTE
        self._patience = settings.upload_seconds

    @contextmanager
    def guard(self, request: Request, limit: int) -> Iterator[Request]:
        """The same request, whose body can only be read within the limits.

        Bytes are charged as they arrive, so a client takes no room by announcing or stalling.
        """
        limit = min(limit, self._total)
        start, received = time.monotonic(), 0

        def check(more: int) -> None:
            if received + more > limit + FORM_OVERHEAD:
                raise TooLargeError(
                    f"the upload is larger than the limit of {limit // MEGABYTE} MB"
                )
            if self._usage.total("bytes") + more > self._total + FORM_OVERHEAD:
                raise retry_later(429, "the server's room for uploads is full")

        async def receive() -> Message:
            nonlocal received
            behind = time.monotonic() - start - received / SLOWEST_UPLOAD
            with anyio.move_on_after(self._patience - max(behind, 0)):
                message = await request.receive()
                check(more := len(message.get("body", b"")))
                self._usage.add("bytes", more)
                received += more
                return message
            raise HTTPException(408, "the upload is too slow", {"Connection": "close"})

        check(int(request.headers.get("content-length", 0)))
        try:
            yield Request(request.scope, receive)
        finally:
            self._usage.add("bytes", -received)
