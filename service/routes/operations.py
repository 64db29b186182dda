"""Models, health and metrics."""

from fastapi import APIRouter, Depends, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from houghnet.inference import Detector
from houghnet.models.spec.card import Category, Skeleton
from houghnet.models.spec.names import Device, Precision, Task
from houghnet.service.state import Shared, Token

router = APIRouter(tags=["operations"])


class Model(BaseModel):
    name: str
    version: str
    description: str
    device: Device
    precision: Precision
    tasks: tuple[Task, ...]
    temporal: bool
    size: int
    sizes: tuple[int, ...]
    threshold: float
    classes: tuple[Category, ...]
    skeleton: Skeleton | None

    @classmethod
    def of(cls, detector: Detector) -> Model:
        card = detector.card
        return cls(
            **detector.name.model_dump(),
            **card.model_dump(include={"description", "size", "sizes", "threshold", "skeleton"}),
            device=detector.runtime.device,
            precision=detector.bundle.manifest.precision,
            tasks=card.tasks,
            temporal=bool(card.architecture.temporal_inputs),
            classes=card.categories,
        )


async def _administrator(service: Shared, token: Token) -> None:
    if service.settings.api_key is None:
        raise HTTPException(403, "reload and rollback work only when HOUGHNET_API_KEY is set")
    service.check_key(token)
    service.require_single("a reload")


@router.get("/models")
async def models(service: Shared) -> list[Model]:
    """The first is the default."""
    return [Model.of(service.models.get(name)) for name in service.models.names]


@router.post("/models/{name}/reload", dependencies=[Depends(_administrator)])
def reload(name: str, service: Shared) -> Model:
    """Read the model's own path again. If that fails, the loaded version goes on serving."""
    return Model.of(service.models.reload(name))


@router.post("/models/{name}/rollback", dependencies=[Depends(_administrator)])
def rollback(name: str, service: Shared) -> Model:
    """Undo the last reload."""
    return Model.of(service.models.roll_back(name))


@router.get("/health/live")
async def live() -> dict[str, bool]:
    return {"live": True}


@router.get("/health/ready")
async def ready(service: Shared) -> dict[str, bool]:
    """503 until every model is loaded, checked and warm."""
    service.models.get()
    return {"ready": True}


@router.get("/metrics", response_class=Response)
def metrics(service: Shared) -> Response:
    text = generate_latest(service.metrics.registry) + service.models.metrics()
    return Response(text, media_type=CONTENT_TYPE_LATEST)
