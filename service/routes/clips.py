"""Video files, answered a line a frame."""

import json
from collections.abc import AsyncIterator, Generator
from typing import Annotated

import anyio
from fastapi import APIRouter, Depends, Request
from fastapi.responses import StreamingResponse
from pydantic import Field

from houghnet.inference import Detector
from houghnet.inference.trace import Trace
from houghnet.inference.video.clips import Clip
from houghnet.inference.video.pipeline import detect_clip
from houghnet.inference.video.rows import frame_reply, json_line
from houghnet.service.jobs import Job, admit
from houghnet.service.observability import log
from houghnet.service.problems import as_http
from houghnet.service.routes.detect import ServedOptions
from houghnet.service.routes.schema import upload
from houghnet.service.state import Shared, authorised

router = APIRouter(tags=["detection"], dependencies=[Depends(authorised)])


class ClipOptions(ServedOptions):
    explain: bool = False
    """Keep what vote maps are made from."""
    every: int = Field(default=1, ge=1, le=1_000_000)
    """Keep each Nth frame."""


class Ndjson(StreamingResponse):
    media_type = "application/x-ndjson"


def _lines(job: Job, detector: Detector, options: ClipOptions) -> Generator[str]:
    clip = Clip(job.file("video"))
    for frame, result in detect_clip(detector, clip, options, options.every, Trace(job.check)):
        yield json_line(frame_reply(frame, job.service.publish(result)))
    damage = {"skipped_frames": clip.skipped, "warning": clip.warning} if clip.skipped else {}
    yield json.dumps({"done": True} | damage) + "\n"


async def _open(request: Request, service: Shared) -> AsyncIterator[AsyncIterator[str]]:
    """A dependency, so that the upload and the slot are held until the last line has been sent."""
    async with admit(service, request, service.clips, service.settings.max_clip_mb, "video") as job:
        options = ClipOptions.parse(job.fields)
        lines = _lines(job, service.models.get(options.model), options)

        async def next_line() -> str | None:
            return await job.run(lambda _: next(lines, None), service.clip_threads)

        async def body(line: str | None) -> AsyncIterator[str]:
            try:
                while line:
                    yield line
                    line = await next_line()
            except Exception as error:
                problem = as_http(error)
                log.warning(
                    "clip ended early",
                    status=problem.status_code,
                    exc_info=problem.status_code == 500,
                )
                yield json.dumps({"error": problem.detail}) + "\n"

        try:
            yield body(await next_line())  # until the first frame, an error can still be a status
        finally:
            job.abandoned = True
            with anyio.CancelScope(shield=True):
                await anyio.to_thread.run_sync(lines.close)


@router.post("/video/clip", response_class=Ndjson, openapi_extra=upload(ClipOptions, "video"))
async def clip(body: Annotated[AsyncIterator[str], Depends(_open)]) -> Ndjson:
    """Lines of `frame`, `time` and `detections`, then `{"done": true}` or `{"error": ...}`."""
    return Ndjson(body)
