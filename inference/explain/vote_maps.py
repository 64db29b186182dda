"""Vote maps, presence maps and united parts, drawn over the photo with a legend."""

import cv2
import numpy as np
from PIL import Image, ImageDraw

from houghnet.inference.explain.explanation import Explanation, Rectangle, Target
from houghnet.inference.forward_pass import sigmoid
from houghnet.inference.postprocess.drawing import colour
from houghnet.inference.postprocess.fonts import font
from houghnet.inference.preprocess.geometry import Floats
from houghnet.models.errors import InputError

SIDE, MIN_WIDTH, LEGEND = 640, 480, 74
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
    """Each cell's vote for one detection or joint. The view closes in when the voters are few."""
    vote_maps = explanation.vote_maps(target)
    exact, frame = np.sum([tally.votes for tally in vote_maps], axis=0), vote_maps[0].frame
    # Neighbours' votes often cancel in a fine checkerboard, which would hide what they add up to.
    votes = np.asarray(
        cv2.GaussianBlur(exact, (3, 3), 0, borderType=cv2.BORDER_CONSTANT), np.float32
    )
    # The nearest cells share their evidence with few others and would outshine all the rest.
    full = max(float(np.quantile(np.abs(votes[votes != 0]), 0.97)), 1e-6) if votes.any() else 1.0
    cell = np.subtract(frame[2:], frame[:2]) / votes.shape[::-1]
    voters = frame[:2] + (np.argwhere(votes)[:, ::-1] + 0.5) * cell
    view = _view(explanation, [*voters, *np.reshape(target.box, (2, 2))], 2 * max(cell))
    picture = _overlay(explanation, view, np.sign(votes) * np.sqrt(np.abs(votes) / full), frame)

    scale = np.divide(picture.size, np.subtract(view[2:], view[:2]))
    pen = ImageDraw.Draw(picture)
    pen.rectangle(
        ((np.reshape(target.box, (2, 2)) - view[:2]) * scale).ravel().tolist(), None, INK, 2
    )
    if target.point:
        pen.circle((np.subtract(target.point, view[:2]) * scale).tolist(), 7, None, "lime", 2)
    sums = "".join(
        _term(f"{t.source} votes" if len(vote_maps) > 1 else "votes", t.votes) for t in vote_maps
    )
    return _with_legend(
        picture,
        f"{target.title} {sigmoid(np.array(target.logit)):.2f}",
        f"logit {target.logit:.2f} = prior {target.prior:.2f}{sums}",
        PALETTE,
        (f"against  -{full:.2g}", f"+{full:.2g}  for"),
    )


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
    title = f"{target.title} {sigmoid(np.array(target.logit)):.2f}"
    note = f"{len(parts)} intersections, united and then refined to the white box"
    return _with_legend(picture, title, note, PALETTE[127:128], ("", ""))


def draw_presence(explanation: Explanation) -> Image.Image:
    """The best class's probability in each cell, from the voting branch alone."""
    if "presence" not in explanation.arrays:
        raise InputError("this model has no presence map")
    index = explanation.index
    heat = np.sqrt(sigmoid(explanation.arrays["presence"]))
    picture = _overlay(explanation, (0, 0, index.width, index.height), heat, index.presence_frame)
    note = "the probability that votes give an object's centre"
    return _with_legend(picture, "presence", note, PALETTE[127:], ("0", "1"))


def _term(name: str, votes: Floats) -> str:
    return f" + {name} {votes.sum():.2f}"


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
    size = np.maximum(extent * SIDE / max(extent), 1).round().astype(int)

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
    width, top = max(picture.width, MIN_WIDTH), picture.height
    page = Image.new("RGB", (width, top + LEGEND), BACKGROUND)
    page.paste(picture, ((width - picture.width) // 2, 0))
    pen = ImageDraw.Draw(page)
    pen.text((12, top + 6), title, INK, font(17, title))
    pen.text((12, top + 28), note, INK, font(14, note))
    left = 20 + round(pen.textlength(ends[0], font(13)))
    bar = Image.fromarray(palette[None]).resize((220, 10))
    page.paste(bar, (left, top + 54), bar)
    pen.text((12, top + 51), ends[0], FAINT, font(13))
    pen.text((left + bar.width + 8, top + 51), ends[1], FAINT, font(13))
    return page
