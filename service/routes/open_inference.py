"""The Open Inference Protocol v2 over REST, which KServe and Triton clients speak."""

import binascii
import io
import re
import zlib
from importlib.metadata import version as installed_version
from typing import IO, Any, Literal

from fastapi import APIRouter, Depends, Request
from pydantic import BaseModel, Field, ValidationError
from starlette.exceptions import HTTPException

from houghnet.inference import Detector
from houghnet.inference.options import Options
from houghnet.inference.trace import Trace
from houghnet.models.errors import InputError, TooLargeError, UnsupportedMediaError
from houghnet.models.spec.record import describe
from houghnet.service.jobs import admit
from houghnet.service.settings import MEGABYTE
from houghnet.service.state import Service, Shared, authorised

router = APIRouter(prefix="/v2", tags=["Open Inference Protocol"])
OUTPUTS = {"boxes": "FP32", "scores": "FP32", "class_ids": "INT64", "labels": "BYTES"}
SCHEDULING = {"priority", "timeout", "sequence_id", "sequence_start", "sequence_end"}
"""Hints that Triton also ignores, unless a model's configuration asks for them."""
DATA_URL = re.compile(rb"\s*data:[^,]{0,200};base64,", re.IGNORECASE)
URL_SAFE = bytes.maketrans(b"-_", b"+/")


class Input(BaseModel):
    datatype: Literal["BYTES"]
    data: list[bytes] | None = Field(default=None, min_length=1, max_length=1)


class Output(BaseModel):
    name: Literal["boxes", "scores", "class_ids", "labels"]


class Inference(BaseModel):
    id: str | None = None
    inputs: list[Input] = Field(min_length=1, max_length=1)
    outputs: list[Output] = []
    parameters: dict[str, Any] = {}


@router.get("")
async def server() -> dict[str, Any]:
    extensions = ["binary_tensor_data", "model_configuration"]
    return {"name": "houghnet", "version": installed_version("houghnet"), "extensions": extensions}


@router.get("/health/live")
async def live(service: Shared) -> dict[str, bool]:
    return {"live": True, "ready": service.models.ready}


@router.get("/health/ready")
async def ready(service: Shared) -> dict[str, bool]:
    service.models.get()
    return {"live": True, "ready": True}


@router.get("/models/{name}")
@router.get("/models/{name}/versions/{version}")
async def metadata(name: str, service: Shared, version: str | None = None) -> dict[str, Any]:
    return {
        "name": name,
        "versions": [_model(service, name, version).name.version],
        "platform": "houghnet",
        "inputs": [{"name": "image", "datatype": "BYTES", "shape": [1]}],
        "outputs": [_header(output, -1) for output in OUTPUTS],
    }


@router.get("/models/{name}/config")
@router.get("/models/{name}/versions/{version}/config")
async def config(name: str, service: Shared, version: str | None = None) -> dict[str, Any]:
    """Triton's model configuration. A request is one image, so it has no batch axis."""
    _model(service, name, version)
    outputs = [
        {
            "name": output,
            "data_type": "TYPE_STRING" if datatype == "BYTES" else f"TYPE_{datatype}",
            "dims": _header(output, -1)["shape"],
        }
        for output, datatype in OUTPUTS.items()
    ]
    return {
        "name": name,
        "platform": "houghnet",
        "max_batch_size": 0,
        "input": [{"name": "image", "data_type": "TYPE_STRING", "dims": [1]}],
        "output": outputs,
    }


@router.get("/models/{name}/ready")
@router.get("/models/{name}/versions/{version}/ready")
async def model_ready(name: str, service: Shared, version: str | None = None) -> dict[str, Any]:
    _model(service, name, version)
    return {"name": name, "ready": True}


@router.post("/models/{name}/infer", dependencies=[Depends(authorised)])
@router.post("/models/{name}/versions/{version}/infer", dependencies=[Depends(authorised)])
async def infer(
    name: str, request: Request, service: Shared, version: str | None = None
) -> dict[str, Any]:
    """One BYTES input: an image file, as binary data or as base64. `parameters` are our options."""
    detector = _model(service, name, version)

    def work(trace: Trace) -> dict[str, Any]:
        encoding = request.headers.get("content-encoding", "identity").lower()
        body = _decompressed(job.file("body"), encoding, service.settings.max_image_mb)
        asked, image = _parse(body, request.headers.get("inference-header-content-length"))
        ignored = SCHEDULING | {"binary_data_output"}
        given = {key: value for key, value in asked.parameters.items() if key not in ignored}
        options = Options.parse(given | {"explain": False, "tasks": "boxes"})
        found = service.publish(detector.detect(image, (), options, trace)).detections
        data = {
            "boxes": [side for detection in found for side in detection.box],
            "scores": [detection.score for detection in found],
            "class_ids": [detection.class_id for detection in found],
            "labels": [detection.label for detection in found],
        }
        wanted: list[str] = [output.name for output in asked.outputs] or list(OUTPUTS)
        outputs = [_header(output, len(found)) | {"data": data[output]} for output in wanted]
        reply = {"model_name": name, "model_version": detector.name.version, "outputs": outputs}
        return reply | asked.model_dump(include={"id"}, exclude_none=True)

    async with admit(
        service, request, service.requests, service.settings.max_image_mb, "body"
    ) as job:
        return await job.run(work)


def _model(service: Service, name: str, version: str | None) -> Detector:
    detector = service.models.get(name)
    if version not in (None, "1", detector.name.version):  # many clients always say 1
        raise HTTPException(404, f"{name} is served at version {detector.name.version}")
    return detector


def _header(name: str, count: int) -> dict[str, Any]:
    shape = [count, 4] if name == "boxes" else [count]
    return {"name": name, "datatype": OUTPUTS[name], "shape": shape}


def _decompressed(body: IO[bytes], encoding: str, megabytes: int) -> IO[bytes]:
    if encoding == "identity":
        return body
    if encoding not in ("gzip", "deflate"):
        raise UnsupportedMediaError(f"Content-Encoding must be gzip or deflate, not {encoding!r}")
    inflater = zlib.decompressobj(32 + zlib.MAX_WBITS)  # which reads either header
    try:
        data = inflater.decompress(body.read(), megabytes * MEGABYTE + 1)
    except zlib.error as error:
        raise HTTPException(400, f"the body is not valid {encoding}: {error}") from None
    if len(data) > megabytes * MEGABYTE:
        raise TooLargeError(f"the decompressed body is larger than the limit of {megabytes} MB")
    if not inflater.eof:
        raise HTTPException(400, f"the {encoding} body is cut short")
    return io.BytesIO(data)


def _from_base64(text: bytes) -> bytes:
    """In either alphabet, with or without padding, line breaks or the head of a `data:` URL."""
    head = DATA_URL.match(text)
    digits = text[head.end() if head else 0 :].translate(URL_SAFE, b" \t\r\n").rstrip(b"=")
    try:
        return binascii.a2b_base64(digits + b"=" * (-len(digits) % 4), strict_mode=True)
    except binascii.Error as error:
        raise InputError(f"`data` must be an image file in base64: {error}") from None


def _parse(body: IO[bytes], json_length: str | None) -> tuple[Inference, bytes]:
    if json_length is not None and not (json_length.isdecimal() and len(json_length) < 8):
        raise HTTPException(400, "Inference-Header-Content-Length must be the JSON's length")
    try:
        asked = Inference.model_validate_json(body.read(int(json_length or -1)))
    except ValidationError as error:
        raise InputError(f"bad request: {describe(error)}") from None
    if data := asked.inputs[0].data:
        return asked, _from_base64(data[0])
    length, image = int.from_bytes(body.read(4), "little"), body.read()
    if not image or length != len(image):
        raise HTTPException(400, "the input must hold one element, as binary data or as base64")
    return asked, image
