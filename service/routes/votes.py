"""Vote maps."""

import re
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Query, Response
from PIL.Image import Image
from pydantic import ValidationError
from starlette.exceptions import HTTPException

from houghnet.inference.explain.explanation import Explanation
from houghnet.inference.explain.questions import UnknownDetectionError, ask, united
from houghnet.inference.explain.vote_maps import draw_parts, draw_presence, draw_votes
from houghnet.inference.explain.voters import list_votes
from houghnet.inference.postprocess.drawing import encode
from houghnet.inference.replies import Votes
from houghnet.models.errors import InputError
from houghnet.models.spec.record import Record
from houghnet.service.problems import retry_later
from houghnet.service.state import Service, Shared, authorised
from houghnet.service.stores.votes import VoteStoreError

router = APIRouter(tags=["votes"], dependencies=[Depends(authorised)])
ID = re.compile(r"([0-9a-f]{32})(?:-([0-9]{1,4}))?")
PRIVATE = {"Cache-Control": "private, no-store"}


class VoteOptions(Record):
    format: Literal["png", "json"] = "png"
    keypoint: str | None = None
    """Explain this joint, not the detection."""
    against: str | None = None
    """Why this label and not that one."""
    label: str | None = None
    """With `box` and a reply's id: why this was missed."""
    box: str | None = None
    """x1,y1,x2,y2."""
    view: Literal["votes", "parts", "photo"] = "votes"
    """For a UoI model, parts gives the intersections that were united. With a reply's id, photo
    gives the upright pixels that the model saw, as a JPEG."""


@router.get("/votes/{id}", response_model=Votes, responses={200: {"content": {"image/png": {}}}})
def votes(id: str, options: Annotated[VoteOptions, Query()], service: Shared) -> Response:
    """A detection's id gives its voters. A reply's gives those of a miss, or the presence map."""
    parsed = ID.fullmatch(id)
    if not parsed:
        raise HTTPException(404, "unknown id: use the `id` of a reply or of a detection")
    explanation, number = _fetch(service, parsed[1]), int(parsed[2]) if parsed[2] else None
    if number is None and options == VoteOptions():
        return _png(draw_presence(explanation))
    if options.view == "photo":
        if number is not None or options != VoteOptions(view="photo"):
            raise InputError("view=photo needs a reply's id, and takes no other option")
        return Response(explanation.arrays["picture"].tobytes(), 200, PRIVATE, "image/jpeg")
    question, parts = options.model_dump(exclude={"format", "view"}), options.view == "parts"
    try:
        if not parts:
            target = ask(explanation, number, **question)
        elif number is None or any(question.values()):
            raise InputError("view=parts needs a detection's id, and takes only format")
        else:
            target = united(explanation, number)
    except UnknownDetectionError as error:
        raise HTTPException(404, f"unknown id: {error}") from None
    if options.format == "png":
        return _png((draw_parts if parts else draw_votes)(explanation, target))
    voters = list_votes(explanation, target)
    voters.parts = target.parts if parts else None
    return Response(voters.model_dump_json(exclude_none=True), 200, PRIVATE, "application/json")


def _png(picture: Image) -> Response:
    return Response(encode(picture, "png"), 200, PRIVATE, "image/png")


def _fetch(service: Service, reply_id: str) -> Explanation:
    try:
        stored = service.votes.get(reply_id)
    except VoteStoreError:
        raise retry_later(503, "the vote store cannot be reached") from None
    if stored is None:
        raise HTTPException(
            404,
            "this id has expired, or was never kept: votes are kept for"
            f" {service.settings.votes_seconds} s, or less if newer ones need the room",
        )
    # Every fused model has DETR's published decoder, so any of them can trace, even after a reload.
    served = (service.models.get(name).runtime.sessions for name in service.models.names)
    tracer = next((sessions["trace"] for sessions in served if "trace" in sessions), None)
    try:
        return Explanation.from_bytes(stored, tracer)
    except ValidationError:
        raise HTTPException(404, "this id is of another release: detect again") from None
