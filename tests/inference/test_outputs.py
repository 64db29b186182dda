"""Labels as text in pictures and tables, and masks as polygons."""

import csv
import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools import mask as coco_mask

from houghnet.inference.postprocess.drawing import draw_detections
from houghnet.inference.postprocess.tables import csv_bytes
from houghnet.inference.postprocess.yolo import label_stems, yolo_lines
from houghnet.inference.preprocess.images import Photo
from houghnet.inference.replies import Detection, ImageSize, Rle
from houghnet.models.spec.card import Category


@pytest.mark.parametrize("letters", ["éèŁřşțạ", "светофрї", "λά", "人灯燈ひ자"])
def test_each_letter_of_a_label_is_drawn_as_itself(letters):
    """Those that a font lacks would all look alike."""
    photo, drawings = Photo.of(np.zeros((40, 80, 3), np.uint8)), set()
    for letter in [*letters, "\U0010fffd"]:
        detection = Detection(id="", label=letter, class_id=1, score=1, box=(0, 20, 70, 39))
        drawings.add(draw_detections(photo, [detection], None).tobytes())
    assert len(drawings) == len(letters) + 1


def test_no_cell_of_a_table_is_a_formula():
    formulas, plain = ["=1+1", "@SUM(1,1)", "-2+3", "+1", "\t=1", "\r=1"], ["人", 'a,"b"', -2.5]
    (row,) = csv.reader(io.StringIO(csv_bytes([formulas + plain]).decode(), newline=""))
    assert row == [f"'{text}" for text in formulas] + list(map(str, plain))


def test_images_of_one_stem_get_a_label_file_each():
    assert list(label_stems(["a.jpg", "a.png", "b.c.jpg"]).values()) == ["a.jpg", "a.png", "b.c"]


@given(
    st.lists(st.tuples(*2 * [st.integers(0, 12)], *2 * [st.integers(1, 4)]), min_size=1, max_size=2)
)
def test_a_yolo_polygon_covers_every_piece_of_its_mask(blocks):
    bitmap = np.zeros((60, 70), np.uint8, order="F")
    for x, y, width, height in 4 * np.array(blocks):
        bitmap[y : y + height, x : x + width] = 1
    rle = coco_mask.encode(bitmap)
    detection = Detection(id="", label="a", class_id=7, score=1, box=(0, 0, 1, 1), mask=Rle(**rle))
    line = yolo_lines([detection], ImageSize(width=70, height=60), [Category(id=7, name="a")], 0)
    number, *values = map(float, line.split())
    polygon = (np.reshape(values, (-1, 2)) * [70, 60]).ravel().tolist()
    assert number == 0
    assert coco_mask.iou(coco_mask.frPyObjects([polygon], 60, 70), [rle], [0])[0, 0] > 0.95
