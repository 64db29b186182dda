"""Images, frame pairs and live streams."""

from collections.abc import Callable
from functools import partial
from typing import Literal

from fastapi import APIRouter, Depends, Request, Response
from pydantic import Field

from houghnet.inference import Result
from houghnet.inference.options import Options
from houghnet.inference.postprocess.drawing import encode
from houghnet.inference.replies import Reply
from houghnet.inference.trace import Trace
from houghnet.models.errors import InputError
from houghnet.service.jobs import Job, admit
from houghnet.service.routes.schema import FILE, upload
from houghnet.service.state import Service, Shared, authorised

router = APIRouter(tags=["detection"], dependencies=[Depends(authorised)])


class ServedOptions(Options):
    model: str | None = None
    """By default, the first that is served."""


class ImageOptions(ServedOptions):
    format: Literal["json", "png", "jpeg"] = "json"
    """png or jpeg returns the drawn picture."""


class FrameOptions(ImageOptions):
    stream: str | None = Field(default=None, min_length=1, max_length=128)
    """A camera's name. Its earlier frames are the auxiliaries, and detections get a track_id."""


@router.post("/detect", response_model=Reply, openapi_extra=upload(ImageOptions, "image"))
async def detect(request: Request, service: Shared) -> Response:
    """Boxes, masks and poses in one image. Options may be query parameters or form fields."""
    async with admit(
        service, request, service.requests, service.settings.max_image_mb, "image"
    ) as job:
        options = ImageOptions.parse(job.fields)
        detector, image = service.models.get(options.model), job.file("image")
        return await _reply(job, options, lambda trace: detector.detect(image, (), options, trace))


@router.post(
    "/video",
    response_model=Reply,
    openapi_extra=upload(FrameOptions, "reference", auxiliary={"type": "array", "items": FILE}),
)
async def video(request: Request, service: Shared) -> Response:
    """The reference frame's objects, helped by one or two auxiliary frames, or by its stream."""
    names = "reference", "auxiliary", "auxiliary"
    async with admit(
        service, request, service.requests, service.settings.max_image_mb, *names
    ) as job:
        options = FrameOptions.parse(job.fields)
        detector, reference = service.models.get(options.model), job.file("reference")
        auxiliary = job.files.get("auxiliary", [])
        if bool(auxiliary) == bool(options.stream):
            raise InputError("send either one or two `auxiliary` frames, or the name of a `stream`")

        if name := options.stream:
            service.require_single("a stream")

            def work(trace: Trace) -> Response:
                advance = partial(_advance, name, reference.read(), options)
                return service.for_stream(name, advance, trace)

            return await job.run(work)
        return await _reply(job, options, partial(detector.detect, reference, auxiliary, options))


def _advance(
    name: str, frame: bytes, options: FrameOptions, service: Service, trace: Trace
) -> Response:
    detector = service.models.get(options.model)
    return _respond(service, service.streams.detect(name, detector, frame, options, trace), options)


async def _reply(job: Job, options: ImageOptions, work: Callable[[Trace], Result]) -> Response:
    threads = job.service.tile_threads if options.tile else None
    return await job.run(lambda trace: _respond(job.service, work(trace), options), threads)


def _respond(service: Service, result: Result, options: ImageOptions) -> Response:
    service.publish(result)
    if options.format == "json":
        return Response(result.to_json(), media_type="application/json")
    picture = encode(result.draw(), options.format)
    return Response(
        picture, headers={"X-Reply-ID": result.id}, media_type=f"image/{options.format}"
    )
