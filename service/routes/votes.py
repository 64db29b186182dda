"""Vote maps."""

import re
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Query, Response
from starlette.exceptions import HTTPException

from houghnet.inference.explain.explanation import Explanation
from houghnet.inference.explain.vote_maps import draw_parts, draw_presence, draw_votes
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
    view: Literal["votes", "parts"] = "votes"
    """For a UoI model, parts gives the intersections that were united."""


@router.get("/votes/{id}", response_model=Votes, responses={200: {"content": {"image/png": {}}}})
def votes(id: str, options: Annotated[VoteOptions, Query()], service: Shared) -> Response:
    """A detection's id gives its voters. A reply's id gives the whole presence map."""
    parsed = ID.fullmatch(id)
    if not parsed:
        raise HTTPException(404, "unknown id: use the `id` of a reply or of a detection")
    explanation = _fetch(service, parsed[1])
    if parsed[2] is None:
        if options != VoteOptions():
            raise InputError("format, keypoint and view need a detection's id, not the reply's")
        return Response(encode(draw_presence(explanation), "png"), 200, PRIVATE, "image/png")
    parts = options.view == "parts"
    try:
        target = explanation.target(int(parsed[2]), options.keypoint, parts=parts)
    except IndexError as error:
        raise HTTPException(404, f"unknown id: {error}") from None
    if options.format == "json":
        voters = explanation.votes(target)
        voters.parts = target.parts if parts else None
        return Response(voters.model_dump_json(exclude_none=True), 200, PRIVATE, "application/json")
    picture = (draw_parts if parts else draw_votes)(explanation, target)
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
    return Explanation.from_bytes(stored)
