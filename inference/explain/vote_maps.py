"""Vote maps, presence maps and united parts, drawn over the photo with a legend."""

import re
from collections.abc import Iterator

import cv2
import numpy as np
from PIL import Image, ImageDraw
from PIL.ImageFont import FreeTypeFont

from houghnet.inference.explain.explanation import WHOLE, Explanation, Rectangle, Target
from houghnet.inference.explain.voters import VoteMap, head_sources, rival, summary, vote_maps
from houghnet.inference.forward_pass import sigmoid
from houghnet.inference.postprocess.drawing import colour
from houghnet.inference.postprocess.fonts import font
from houghnet.inference.preprocess.geometry import Floats
from houghnet.models.errors import InputError

SIDE, HEIGHT, MARGIN, TEXT, LINE = 640, 512, 10, 22, 28
FULL_FIELD, FULL_FUSED_FIELD = 160, 48
"""The brightest colour is the vote that a whole field of voters would need to give this logit.
A head's votes crowd near the object's centre, and a decoder's terms are spread more thinly."""
VISIBLE = 0.3
BACKGROUND, INK, FAINT = (17, 19, 24), (240, 242, 245), (160, 166, 178)
# Heat from -1 to 1, as (heat, red, green, blue, opacity). Blue and orange suit colour-blind eyes.
RAMP = np.array(
    [
        (-1.0, 170, 235, 255, 0.95),
        (-0.5, 30, 130, 255, 0.75),
        (-0.08, 30, 80, 220, 0),
        (0.08, 220, 40, 20, 0),
        (0.45, 250, 90, 10, 0.72),
        (0.75, 255, 180, 20, 0.88),
        (1.0, 255, 250, 170, 0.95),
    ]
)
PALETTE = np.stack([np.interp(np.linspace(-1, 1, 255), RAMP[:, 0], c) for c in RAMP.T[1:]], axis=1)
PALETTE = (PALETTE * [1, 1, 1, 255]).astype(np.uint8)


def draw_votes(explanation: Explanation, target: Target) -> Image.Image:
    """Each cell's vote for a target. The view closes in when the voters stand close together."""
    maps, full = vote_maps(explanation, target), full_scale(explanation, target)
    total = combined(maps)
    heat = np.sign(total.votes) * np.sqrt(np.abs(total.votes) / full)
    points = [*total.points()[np.abs(heat) > VISIBLE], *np.reshape(target.box, (2, 2))]
    view = _view(explanation, points, 4 * (total.frame[2] - total.frame[0]) / heat.shape[1])
    picture = _overlay(explanation, view, heat, total.frame)

    scale = np.divide(picture.size, np.subtract(view[2:], view[:2]))
    pen = ImageDraw.Draw(picture)
    box = (np.reshape(target.box, (2, 2)) - view[:2]) * scale
    pen.rectangle(np.sort(box, axis=0).ravel().tolist(), None, INK, 2)
    if target.point:
        pen.circle((np.subtract(target.point, view[:2]) * scale).tolist(), 7, None, "lime", 2)
    other = rival(explanation, target)
    title = _title(target) if other is None else f"{target.label} against {other}"
    ends = f"-{full:.2g}", f"+{full:.2g} a cell"
    return _with_legend(picture, title, summary(explanation, target, maps), PALETTE, ends)


def combined(maps: list[VoteMap]) -> VoteMap:
    """The sum of all sources on the head's cells, smoothed.

    Neighbours' votes often cancel in a fine checkerboard, which would hide what they add up to.
    """
    head = maps[0]
    shares = (
        cv2.resize(other.votes, head.votes.shape[::-1]) * (other.votes.size / head.votes.size)
        for other in maps
    )
    total = cv2.GaussianBlur(np.sum([*shares], axis=0), (3, 3), 0, borderType=cv2.BORDER_CONSTANT)
    return head._replace(votes=np.asarray(total, np.float32))


def full_scale(explanation: Explanation, target: Target) -> float:
    """The vote that gets the brightest colour. It depends on the model alone."""
    source = head_sources(explanation, target)[0]
    voters = int(np.count_nonzero(explanation.arrays[f"{source}.regions"] >= 0))
    if "query_logits" in explanation.outputs(target.view):
        return FULL_FUSED_FIELD / voters
    return FULL_FIELD * float(explanation.arrays.get(f"{source}.gain", [1])[0]) / voters


def draw_parts(explanation: Explanation, target: Target) -> Image.Image:
    """The intersections that were united, and in white the box that their union was refined to."""
    parts = np.reshape(target.parts or [], (-1, 2, 2))
    nothing = np.zeros((1, 1), np.float32)
    view = _view(explanation, [*parts.reshape(-1, 2), *np.reshape(target.box, (2, 2))], 16)
    picture = _overlay(explanation, view, nothing, view)
    scale = np.divide(picture.size, np.subtract(view[2:], view[:2]))
    pen = ImageDraw.Draw(picture, "RGBA")
    for number, part in enumerate(np.sort((parts - view[:2]) * scale, axis=1), 1):
        pen.rectangle(part.ravel().tolist(), (*colour(number), 22), colour(number), 2)
    box = (np.reshape(target.box, (2, 2)) - view[:2]) * scale
    pen.rectangle(box.ravel().tolist(), None, INK, 3)
    note = f"{len(parts)} intersections, united and then refined to the white box."
    return _with_legend(picture, _title(target), note, PALETTE[127:128], ("", ""))


def draw_presence(explanation: Explanation) -> Image.Image:
    """The best class's probability in each cell, from the voting branch alone."""
    index = explanation.index
    if "presence" not in index.views[WHOLE].steps:
        raise InputError("this model has no presence map")
    heat = np.sqrt(sigmoid(explanation.unpacked(WHOLE, "presence")[0]))
    picture = _overlay(
        explanation, (0, 0, index.width, index.height), heat, index.views[WHOLE].frame
    )
    note = "The probability that the votes give to an object in each cell."
    return _with_legend(picture, "presence", note, PALETTE[127:], ("0", "1"))


def _title(target: Target) -> str:
    return f"{target.label} {sigmoid(np.array(target.logit)):.2f}"


def _view(explanation: Explanation, points: list[np.ndarray], margin: float) -> Rectangle:
    """The whole photo, or a square around the points if they lie close together."""
    size = np.array([explanation.index.width, explanation.index.height])
    low, high = np.min(points, axis=0), np.max(points, axis=0)
    side = 1.3 * max(high - low) + margin
    extent = size if side > max(size) / 2 else np.minimum(side, size)
    x, y = ((low + high - extent) / 2).clip(0, size - extent)
    return x, y, x + extent[0], y + extent[1]


def _overlay(
    explanation: Explanation, view: Rectangle, heat: Floats, frame: Rectangle
) -> Image.Image:
    """Heat in -1..1, which covers `frame`, over a dim grey copy of the photo."""
    extent = np.subtract(view[2:], view[:2])
    size = np.maximum(extent * min((SIDE, HEIGHT) / extent), 1).round().astype(int)

    def place(values: np.ndarray, covered: Rectangle, border: int) -> np.ndarray:
        gain = np.subtract(covered[2:], covered[:2]) / values.shape[::-1] * size / extent
        offset = np.subtract(covered[:2], view[:2]) * size / extent + (gain - 1) / 2
        matrix = np.column_stack([np.diag(gain), offset])
        return cv2.warpAffine(values, matrix, size.tolist(), borderMode=border)

    whole = (0, 0, explanation.index.width, explanation.index.height)
    grey = place(
        cv2.cvtColor(explanation.picture(), cv2.COLOR_RGB2GRAY), whole, cv2.BORDER_REPLICATE
    )
    picture = Image.fromarray(cv2.convertScaleAbs(grey, alpha=0.7)).convert("RGB")
    steps = place(heat.clip(-1, 1).astype(np.float32), frame, cv2.BORDER_CONSTANT) * 127 + 127.5
    tint = Image.fromarray(steps.astype(np.uint8))
    tint.putpalette(PALETTE.tobytes(), "RGBA")
    tint = tint.convert("RGBA")
    picture.paste(tint, mask=tint)
    return picture


def _with_legend(
    picture: Image.Image, title: str, note: str, palette: np.ndarray, ends: tuple[str, str]
) -> Image.Image:
    """Always SIDE wide, with text that can still be read at a phone's width."""
    left, top = (SIDE - picture.width) // 2, picture.height + MARGIN
    lines = list(_wrapped(note, font(TEXT, note), SIDE - 2 * MARGIN))
    page = Image.new("RGB", (SIDE, top + LINE * (len(lines) + 1) + 2 * MARGIN), BACKGROUND)
    page.paste(picture, (left, 0))
    pen, letters = ImageDraw.Draw(page), font(TEXT - 2)
    bar = Image.fromarray(palette[None]).resize((120, 12))
    bar_left = SIDE - 2 * MARGIN - round(letters.getlength(ends[1])) - bar.width
    page.paste(bar, (bar_left, top + 9), bar)
    pen.text((SIDE - MARGIN, top + 2), ends[1], FAINT, letters, "ra")
    pen.text((bar_left - MARGIN, top + 2), ends[0], FAINT, letters, "ra")
    room = bar_left - 3 * MARGIN - letters.getlength(ends[0])
    first, *rest = _wrapped(title, font(TEXT + 2, title), room)
    pen.text((MARGIN, top - 2), first + "…" * bool(rest), INK, font(TEXT + 2, title))
    for number, line in enumerate(lines, 1):
        pen.text((MARGIN, top + 4 + number * LINE), line, INK, font(TEXT, note))
    return page


def _wrapped(text: str, letters: FreeTypeFont, width: float) -> Iterator[str]:
    """A long word is broken, as a label may be one."""
    line = ""
    for word in re.findall(r"\s*\S{1,16}", text):
        if line and letters.getlength(line + word) > width:
            yield line
            line = ""
        line = (line + word).lstrip()
    yield line
