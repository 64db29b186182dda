"""What `import houghnet` offers."""

import subprocess
import sys

import cv2
import numpy as np
import pytest
import supervision as sv
from PIL import Image
from pycocotools import mask as coco_mask

import houghnet
from houghnet.inference.options import OptionArguments, Options
from tests.support import ASTRONAUT, CAT, COFFEE, essence


@pytest.fixture(scope="module")
def result(detector):
    """A person with a pose, and things without."""
    page = Image.new("RGB", (1048, 512))
    page.paste(Image.open(ASTRONAUT))
    page.paste(Image.open(COFFEE), (448, 0))
    return detector(page, size=512, tasks=["masks", "keypoints"])


def test_the_package_imports_nothing_heavy_and_export_stays_a_function():
    program = (
        "import sys, houghnet.cli.main; print({'torch', 'numpy'} & set(sys.modules));"
        "import houghnet.export; from houghnet import *;"
        "print(Detector.__name__, callable(export), 'torch' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed == "set()\nDetector True False\n"


def test_every_option_is_a_typed_keyword():
    assert list(OptionArguments.__annotations__) == list(Options.model_fields)


def test_a_list_is_batched_and_gives_what_each_image_gives_alone(detector, monkeypatch):
    photos = [np.asarray(Image.open(path).resize((384, 256))) for path in (CAT, COFFEE, ASTRONAUT)]
    alone, sizes = [essence(detector(photo, size=384)) for photo in photos], []
    monkeypatch.setattr(detector.batcher, "on_batch", sizes.append)
    results = detector(np.stack(photos * detector.runtime.capacity), size=384)
    assert list(map(essence, results)) == alone * detector.runtime.capacity
    assert max(sizes) > 1
    assert detector([]) == []


def test_a_bad_image_in_a_list_is_named(detector):
    with pytest.raises(houghnet.InputError, match=r"image 1 of the list: .* not None"):
        detector(iter([CAT, None]), size=384)
    with pytest.raises(houghnet.InputError, match="not with a list"):
        detector([CAT], [CAT])


def test_bgr_turns_only_arrays(detector):
    frame = cv2.cvtColor(np.asarray(Image.open(CAT)), cv2.COLOR_RGB2BGR)
    turned, file = detector([frame, CAT], bgr=True, size=384)
    np.testing.assert_array_equal(turned.photo.pixels, file.photo.pixels)
    streamed = houghnet.Stream(detector)(frame, bgr=True, size=384)
    np.testing.assert_array_equal(streamed.photo.pixels, file.photo.pixels)
    assert streamed.to_supervision().tracker_id[0] == streamed.track_ids[0] == 1


def test_the_arrays_have_a_row_for_each_detection(result):
    assert {"person", "cup"} <= set(result.labels)
    rows = zip(result, result.boxes, result.scores, result.class_ids, result.masks, strict=True)
    for detection, box, score, class_id, mask in rows:
        assert [*box, score] == pytest.approx([*detection.box, detection.score])
        assert class_id == detection.class_id
        np.testing.assert_array_equal(mask, coco_mask.decode(detection.mask.model_dump()))
    assert result.keypoints.any(axis=(1, 2)).tolist() == (result.labels == "person").tolist()
    outline = coco_mask.frPyObjects([result.polygons[0][0].ravel().tolist()], 512, 1048)
    assert coco_mask.iou(outline, [result[0].mask.model_dump()], [0]) > 0.9


def test_a_filtered_result_keeps_each_detections_votes(result):
    last = len(result) - 1
    chosen = np.arange(len(result)) == last
    for part in (result[last:], result[[last]], result[chosen], result[1:][-1:]):
        assert part.detections == [result[last]]
        assert part.votes(0) == result.votes(last) != result.votes(0)
    assert set(result.filter("cup,person").labels) == {"cup", "person"}
    assert len(result.filter(threshold=result[1].score)) == 2


def test_an_empty_result_has_empty_arrays(result):
    empty = result[[]]
    assert (len(empty), empty.boxes.shape, empty.keypoints.shape) == (0, (0, 4), (0, 17, 3))
    assert empty.to_supervision().mask.shape == (0, 512, 1048)


@pytest.mark.parametrize("annotator", [sv.BoxAnnotator, sv.MaskAnnotator, sv.LabelAnnotator])
def test_supervision_annotates_a_result(result, annotator):
    cups = result.filter("cup")[:1].to_supervision()
    assert cups["class_name"].tolist() == ["cup"]
    drawn = annotator().annotate(np.zeros((512, 1048, 3), np.uint8), cups)
    columns = np.flatnonzero(drawn.any(axis=(0, 2)))
    assert columns[0] == pytest.approx(cups.xyxy[0, 0], abs=15)
    assert columns[-1] < cups.xyxy[0, 2] + 15
