"""What the routes share."""

import secrets
from collections.abc import Callable
from functools import cached_property
from typing import Annotated

from anyio import CapacityLimiter
from fastapi import Depends, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from starlette.exceptions import HTTPException

from houghnet.inference import Result
from houghnet.inference.trace import Trace
from houghnet.service.admission import Slots, Uploads, Usage
from houghnet.service.metrics import Metrics
from houghnet.service.observability import log
from houghnet.service.registry import Models, Registry
from houghnet.service.settings import MEGABYTE, Settings
from houghnet.service.stores.streams import StreamTable
from houghnet.service.stores.votes import VoteStore, VoteStoreError, open_vote_store


class Service:
    def __init__(
        self,
        settings: Settings,
        *,
        replicated: bool = False,
        usage: Usage | None = None,
        models: Models | None = None,
        votes: VoteStore | None = None,
    ) -> None:
        """A worker process is given the `usage`, `models` and `votes` that all of them share."""
        self.settings, self._replicated = settings, replicated
        usage = usage or Usage()
        self.metrics = Metrics()
        self.models = models or Registry(settings, usage)
        self.votes = votes or open_vote_store(settings)
        self.streams = StreamTable(settings.stream_seconds, settings.streams_mb * MEGABYTE)
        self.uploads = Uploads(usage, settings)
        self.requests = Slots(usage, "requests", settings.max_requests)
        self.clips = Slots(usage, "clips", settings.max_clips)
        # Long jobs have threads of their own, and so cannot keep single images waiting for one.
        self.tile_threads = CapacityLimiter(2)
        self.clip_threads = CapacityLimiter(settings.max_clips)

    @cached_property
    def threads(self) -> CapacityLimiter:
        """Enough to keep a model busy while the next images are decoded.

        A request decodes nothing until it has one, so a long queue holds little memory.
        """
        return CapacityLimiter(2 * self.models.get().runtime.capacity + 2)

    def publish(self, result: Result) -> Result:
        """Count a result, and keep its votes. Only votes that were kept get a URL."""
        for stage in ("decode", "queue", "infer"):
            self.metrics.stages.labels(result.model.name, stage).observe(
                result.timing_ms[stage] / 1000
            )
        if result.explanation is None:
            return result
        try:
            self.votes.put(result.id, result.explanation.to_bytes(), result.explanation.deferred)
        except VoteStoreError as error:
            self.metrics.vote_store_errors.inc()
            log.warning("votes not kept", cause=str(error))
            return result
        if result.explanation.voted:
            for detection in result.detections:
                detection.votes_url = f"/votes/{detection.id}"
        return result

    def expire(self) -> None:
        """Without this, an idle server would hold photos past their lifetime."""
        self.streams.expire()
        self.votes.expire()

    def for_stream[Out](
        self, name: str, work: Callable[[Service, Trace], Out], trace: Trace
    ) -> Out:
        """Run `work`, which must pickle, in the process that keeps the stream `name`."""
        return work(self, trace)

    def require_single(self, what: str) -> None:
        if self._replicated:
            detail = f"{what} needs a single server: here each request may reach another replica"
            raise HTTPException(409, detail)

    def check_key(self, *offered: str | None) -> None:
        if self.settings.api_key is None:
            return
        key = self.settings.api_key.get_secret_value().encode()
        if not any(
            secrets.compare_digest((o or "").encode(errors="replace"), key) for o in offered
        ):
            detail = "this server needs its API key: send Authorization: Bearer <key>"
            raise HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


async def _token(
    bearer: Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))],
) -> str | None:
    return bearer.credentials if bearer else None


Shared = Annotated[Service, Depends(_service)]
Token = Annotated[str | None, Depends(_token)]


async def authorised(service: Shared, token: Token) -> None:
    service.check_key(token)
