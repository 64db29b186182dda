"""Images, frame pairs and live streams."""

from collections.abc import Callable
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
from houghnet.service.state import Shared, authorised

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

        if options.stream:
            service.require_single("a stream")

        def work(trace: Trace) -> Result:
            if options.stream:
                return service.streams.detect(options.stream, detector, reference, options, trace)
            return detector.detect(reference, auxiliary, options, trace)

        return await _reply(job, options, work)


async def _reply(job: Job, options: ImageOptions, work: Callable[[Trace], Result]) -> Response:
    def respond(trace: Trace) -> Response:
        result = job.service.publish(work(trace))
        if options.format == "json":
            return Response(result.to_json(), media_type="application/json")
        picture = encode(result.draw(), options.format)
        return Response(
            picture, headers={"X-Reply-ID": result.id}, media_type=f"image/{options.format}"
        )

    return await job.run(respond, job.service.tile_threads if options.tile else None)
