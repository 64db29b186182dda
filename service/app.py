"""The ASGI app."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from pathlib import Path

from fastapi import FastAPI
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles

from houghnet.service.observability import Observer
from houghnet.service.problems import PROBLEMS, handle_problems
from houghnet.service.routes import clips, deepstack, detect, open_inference, operations, votes
from houghnet.service.state import Service

PAGE = Path(__file__).with_name("page")
PAGE_POLICY = (
    "default-src 'self'; img-src 'self' blob: data:; media-src blob:; frame-ancestors 'none'"
)


def create_app(service: Service) -> FastAPI:
    """It answers 503 until the caller has run `service.models.load()`."""

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async def tidy() -> None:
            while True:
                await asyncio.sleep(1)
                await asyncio.to_thread(service.expire)

        tidying = asyncio.create_task(tidy())
        yield
        tidying.cancel()

    app = FastAPI(
        title="houghnet",
        summary="Detection that can show why it saw what it saw.",
        version=version("houghnet"),
        lifespan=lifespan,
        responses=PROBLEMS,
        redoc_url=None,
    )
    app.state.service = service
    handle_problems(app)
    app.add_middleware(Observer, service.metrics, service.settings.deadline_seconds)
    for module in (detect, clips, votes, operations, deepstack, open_inference):
        app.include_router(module.router)
    app.mount("/page", StaticFiles(directory=PAGE))

    @app.get("/", include_in_schema=False)
    async def page() -> FileResponse:
        return FileResponse(PAGE / "index.html", headers={"Content-Security-Policy": PAGE_POLICY})

    return app
