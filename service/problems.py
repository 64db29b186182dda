"""Errors as HTTP replies: RFC 9457, or the shape that an adapter's clients expect."""

from http import HTTPStatus

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from houghnet.models.errors import InputError

CLIENT_LEFT = 499


class Problem(BaseModel):
    title: str
    status: int
    detail: str


PROBLEMS: dict[int | str, dict[str, object]] = {
    "default": {
        "description": "`detail` names the cause.",
        "content": {"application/problem+json": {"schema": Problem.model_json_schema()}},
    }
}


def retry_later(status: int, detail: str) -> HTTPException:
    return HTTPException(status, detail, {"Retry-After": "1"})


def client_left() -> HTTPException:
    return HTTPException(CLIENT_LEFT, "the client left")


def as_http(error: Exception) -> HTTPException:
    if isinstance(error, HTTPException):
        return error
    if isinstance(error, InputError):
        return HTTPException(error.status, str(error))
    if isinstance(error, ClientDisconnect):
        return client_left()
    if isinstance(error, RequestValidationError):
        return HTTPException(422, "; ".join(f"{e['loc'][-1]}: {e['msg']}" for e in error.errors()))
    return HTTPException(500, "the server failed: its log has the cause, under this X-Request-ID")


def problem_response(path: str, error: Exception) -> JSONResponse:
    problem = as_http(error)
    status, headers = problem.status_code, problem.headers
    detail = problem.detail.encode(errors="replace").decode()  # it may quote a lone surrogate
    if path.startswith("/v1/vision"):
        return JSONResponse({"success": False, "error": detail}, status, headers)
    if path.startswith("/v2"):
        return JSONResponse({"error": detail}, status, headers)
    title = "Client Closed Request" if status == CLIENT_LEFT else HTTPStatus(status).phrase
    body = Problem(title=title, status=status, detail=detail).model_dump()
    return JSONResponse(body, status, headers, "application/problem+json")


def handle_problems(app: FastAPI) -> None:
    async def handle(request: Request, error: Exception) -> JSONResponse:
        return problem_response(request.scope["path"], error)

    for kind in (HTTPException, InputError, ClientDisconnect, RequestValidationError):
        app.add_exception_handler(kind, handle)
