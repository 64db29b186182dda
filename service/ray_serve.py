"""The same app on Ray Serve: `serve run houghnet.service.ray_serve:build max_replicas=8`."""

from typing import Any

from fastapi import FastAPI
from pydantic import NonNegativeFloat, PositiveInt
from ray import serve

from houghnet.models.errors import HoughNetError
from houghnet.models.spec.record import Record
from houghnet.service.app import create_app
from houghnet.service.process import prepare_process
from houghnet.service.settings import Settings
from houghnet.service.state import Service


class Scale(Record):
    min_replicas: PositiveInt = 1
    max_replicas: PositiveInt = 4
    gpus: NonNegativeFloat = 1
    """For each replica. 0 runs on CPUs."""
    cpus: NonNegativeFloat = 2
    target_requests: PositiveInt = 8
    """Replicas are added while each has more requests than this."""


def build(arguments: dict[str, Any]) -> Any:
    """`arguments` are those of `Scale`. The rest comes from this process's HOUGHNET_ variables."""
    scale, settings = Scale.model_validate(arguments), Settings()
    if scale.max_replicas > 1 and settings.redis_url is None:
        raise HoughNetError("replicas share their votes through Redis: set HOUGHNET_REDIS_URL")
    if scale.gpus and settings.device == "auto":  # a reserved GPU must not go unused
        settings = settings.model_copy(update={"device": "cuda"})

    def app() -> FastAPI:
        prepare_process()
        service = Service(settings, replicated=scale.max_replicas > 1)
        service.models.load()
        return create_app(service)

    return serve.deployment(
        serve.ingress(app)(),
        name="houghnet",
        ray_actor_options={"num_gpus": scale.gpus, "num_cpus": scale.cpus},
        max_ongoing_requests=settings.max_requests,  # Ray's default of 5 would cap the batch size
        max_queued_requests=settings.max_requests,
        autoscaling_config={
            "min_replicas": scale.min_replicas,
            "max_replicas": scale.max_replicas,
            "target_ongoing_requests": scale.target_requests,
        },
        logging_config={"enable_access_log": False},  # it would hold vote ids
    ).bind()
