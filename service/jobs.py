"""An admitted request: its files and fields, and work that ends if the client leaves."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from tempfile import SpooledTemporaryFile
from typing import IO, BinaryIO, cast

import anyio
from fastapi import Request
from starlette.datastructures import UploadFile

from houghnet.inference.trace import Trace
from houghnet.models.errors import InputError, TooLargeError
from houghnet.service.admission import FORM_OVERHEAD, Slots
from houghnet.service.problems import client_left, retry_later
from houghnet.service.settings import MEGABYTE
from houghnet.service.state import Service


@dataclass
class Job:
    service: Service
    fields: dict[str, str] = field(default_factory=dict)
    """The query parameters and form fields together."""
    files: dict[str, list[IO[bytes]]] = field(default_factory=dict)
    abandoned: bool = False
    deadline: float = 0

    def file(self, name: str) -> IO[bytes]:
        files = self.files.get(name, [])
        if len(files) != 1:
            raise InputError(f"send one file as `{name}` (curl -F {name}=@FILE), not {len(files)}")
        return files[0]

    def check(self) -> None:
        if self.abandoned:
            raise client_left()
        if time.monotonic() > self.deadline:
            seconds = self.service.settings.deadline_seconds
            raise retry_later(503, f"the request passed its deadline of {seconds:g} s")

    async def run[Out](
        self, work: Callable[[Trace], Out], threads: anyio.CapacityLimiter | None = None
    ) -> Out:
        """Run `work` off the event loop, within one deadline."""
        self.deadline = time.monotonic() + self.service.settings.deadline_seconds
        trace = Trace(self.check)

        def begin() -> Out:
            trace.seconds["queue"] += time.perf_counter() - trace.started
            self.check()
            return work(trace)

        return await anyio.to_thread.run_sync(begin, limiter=threads or self.service.threads)


@asynccontextmanager
async def admit(
    service: Service, request: Request, slots: Slots, megabytes: int, *names: str
) -> AsyncIterator[Job]:
    """Read the files `names`, each of at most `megabytes`. A raw body counts as the first.

    The slot is checked before the upload and taken after it, so slow uploads hold none.
    """
    service.models.get()
    slots.check()
    job = Job(service)
    async with AsyncExitStack() as stack:
        limit = megabytes * MEGABYTE
        guarded = stack.enter_context(service.uploads.guard(request, limit * len(names)))
        for name, value in [
            *request.query_params.multi_items(),
            *await _parts(guarded, names, stack),
        ]:
            if isinstance(value, str):
                if name in names:
                    raise InputError(
                        f"`{name}` must be a file (curl -F {name}=@FILE), not text or a URL"
                    )
                # A repeated list option adds up. Any other is then refused as malformed.
                job.fields[name] = f"{job.fields[name]},{value}" if name in job.fields else value
            elif name not in names:
                raise InputError(
                    f"unknown file field {name!r}: expected {', '.join(sorted(set(names)))}"
                )
            elif (value.size or 0) > limit:
                raise TooLargeError(f"`{name}` is larger than the limit of {megabytes} MB")
            else:
                job.files.setdefault(name, []).append(value.file)
        stack.enter_context(slots.take())
        stack.callback(asyncio.create_task(_watch(request, job)).cancel)
        yield job


async def _parts(
    request: Request, names: tuple[str, ...], stack: AsyncExitStack
) -> list[tuple[str, str | UploadFile]]:
    if request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        form = request.form(max_files=len(names) + 1, max_fields=32, max_part_size=FORM_OVERHEAD)
        return (await stack.enter_async_context(form)).multi_items()
    spool = SpooledTemporaryFile(MEGABYTE)  # noqa: SIM115
    body = UploadFile(cast(BinaryIO, stack.enter_context(spool)), size=0)
    async for chunk in request.stream():
        await body.write(chunk)
    await body.seek(0)
    return [(names[0], body)]


async def _watch(request: Request, job: Job) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
    job.abandoned = True
