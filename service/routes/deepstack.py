"""DeepStack's detection API, which Frigate and Home Assistant speak."""

from typing import Any

from fastapi import APIRouter, Request

from houghnet.inference import Result
from houghnet.inference.options import Options
from houghnet.inference.trace import Trace
from houghnet.service.jobs import admit
from houghnet.service.routes.schema import upload
from houghnet.service.state import Service, Shared, Token

router = APIRouter(prefix="/v1/vision", tags=["DeepStack"])
MIN_CONFIDENCE = 0.4
MAX_ROWS = 20  # all that Frigate has room for
FIELDS = {"min_confidence": "number", "size": "integer", "api_key": "string"}
BODY = upload(None, "image", **{name: {"type": kind} for name, kind in FIELDS.items()})


@router.post("/detection", openapi_extra=BODY)
async def detection(request: Request, service: Shared, token: Token) -> dict[str, Any]:
    return await _predict(request, service, token, None)


@router.post("/custom/list")
async def custom_list(service: Shared) -> dict[str, Any]:
    return {"success": True, "models": service.models.names}


@router.post("/custom/{model}", openapi_extra=BODY)
async def custom(model: str, request: Request, service: Shared, token: Token) -> dict[str, Any]:
    return await _predict(request, service, token, model)


async def _predict(
    request: Request, service: Service, token: str | None, model: str | None
) -> dict[str, Any]:
    async with admit(
        service, request, service.requests, service.settings.max_image_mb, "image"
    ) as job:
        service.check_key(token, job.fields.get("api_key"))  # these clients put it in the body
        threshold = job.fields.get("min_confidence") or MIN_CONFIDENCE
        size = job.fields.get("size") or None
        options = Options.parse(
            {"threshold": threshold, "size": size, "max_detections": MAX_ROWS, "explain": False}
        )
        detector, image = service.models.get(model), job.file("image")

        def work(trace: Trace) -> Result:
            options.check(detector.card)
            photo, smallest = detector.read(image, options, trace), min(detector.card.sizes)
            chosen = options
            if size is None and max(photo.width, photo.height) <= smallest:
                # Frigate has zoomed in on motion already, and drops a late reply.
                chosen = options.model_copy(update={"size": smallest})
            frame = detector.forward(photo, chosen, trace)
            return service.publish(detector.postprocess(frame, (), chosen, trace))

        result = await job.run(work)
    predictions = [
        {"label": found.label, "confidence": found.score}
        | dict(zip(("x_min", "y_min", "x_max", "y_max"), map(round, found.box), strict=True))
        for found in result.detections
    ]
    return {
        "success": True,
        "predictions": predictions,
        "duration": round(result.timing_ms["total"]),
    }
