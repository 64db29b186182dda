"""Detections, drawn over their photo."""

import colorsys
import io
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from houghnet.inference.postprocess.cuboids import EDGES, FRONT
from houghnet.inference.postprocess.fonts import font
from houghnet.inference.postprocess.masks import reduced
from houghnet.inference.preprocess.geometry import shrink
from houghnet.inference.preprocess.images import Photo
from houghnet.inference.replies import Detection
from houghnet.models.spec.card import Skeleton

MAX_SIDE = 2048
SHOWN_JOINT = 0.3
Colour = tuple[int, int, int]


def colour(number: int) -> Colour:
    """Golden-ratio hues, so that neighbouring numbers differ."""
    red, green, blue = colorsys.hsv_to_rgb(number * 0.618034 % 1, 0.7, 1)
    return round(255 * red), round(255 * green), round(255 * blue)


def encode(picture: Image.Image, file_format: str) -> bytes:
    buffer = io.BytesIO()
    picture.save(buffer, file_format, compress_level=1, quality=90)
    return buffer.getvalue()


def draw_detections(
    photo: Photo, detections: Sequence[Detection], skeleton: Skeleton | None
) -> Image.Image:
    """At the size that the photo was decoded at, and at most MAX_SIDE."""
    pixels = shrink(photo.pixels, MAX_SIDE).copy()
    height, width = pixels.shape[:2]
    scale = np.array([width / photo.width, height / photo.height])
    colours = [
        colour(d.track_id or (n if d.mask else d.class_id)) for n, d in enumerate(detections)
    ]
    worst_first = list(zip(detections, colours, strict=True))[::-1]
    for detection, tint in worst_first:
        if detection.mask:
            inside = reduced(detection.mask, width, height)
            pixels[inside] = pixels[inside] // 2 + np.array(tint, np.uint8) // 2

    picture = Image.fromarray(pixels)
    pen, line = ImageDraw.Draw(picture), max(2, round(max(width, height) / 400))
    for detection, tint in worst_first:
        box = (np.reshape(detection.box, (2, 2)) * scale).ravel().tolist()
        if detection.box3d:
            corners = (np.array(detection.box3d.corners) * scale).clip(-4 * MAX_SIDE, 4 * MAX_SIDE)
            for edge in (*EDGES, *FRONT):
                pen.line(corners[list(edge)].ravel().tolist(), tint, 1 if edge in FRONT else line)
        else:
            pen.rectangle(box, outline=tint, width=line)
        if detection.keypoints and skeleton:
            shown = {
                number: (joint.x * scale[0], joint.y * scale[1])
                for number, joint in enumerate(detection.keypoints)
                if joint.score >= SHOWN_JOINT
            }
            for start, end in skeleton.limbs:
                if start in shown and end in shown:
                    pen.line([shown[start], shown[end]], tint, line)
            for point in shown.values():
                pen.circle(point, line + 1, "white", tint)
        track = "" if detection.track_id is None else f" #{detection.track_id}"
        score = f" {detection.score:.2f}" if detection.id else ""  # a label has neither
        text = f"{detection.label}{track}{score}"
        letters = font(5 * line + 3, text)
        corner = box[0] + line, max(box[1] - 2 * line, 6 * line + 3)  # on the baseline
        left, top, right, bottom = pen.textbbox(corner, text, letters, "ls")
        pen.rectangle([left - line, top - line, right + line, bottom + line], tint)
        pen.text(corner, text, "black", letters, "ls")
    return picture
