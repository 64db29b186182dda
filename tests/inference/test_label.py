import shutil

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask

from houghnet import evaluate
from houghnet.inference.options import Options
from houghnet.inference.predict.labelling import label_photos
from houghnet.inference.predict.sources import find_sources
from houghnet.models.errors import InputError, OutputError
from houghnet.training.data.audit import Audit
from houghnet.training.data.splits import read_for_evaluation
from tests.support import ASTRONAUT, CAT, stored_with_orientation


@pytest.fixture
def label(detector, tmp_path):
    """Label a folder, and return what the model found and what training reads."""

    def run(photos, layout, **options):
        options, out = Options(size=384, explain=False, **options), tmp_path / "set"
        labelled, failures = label_photos(detector, options, find_sources([photos]), out, layout)
        data = read_for_evaluation(out, audit := Audit())
        audit.raise_errors()
        return labelled, data, failures

    return run


@pytest.mark.parametrize("layout", ["coco", "yolo"])
def test_any_folder_of_photos_becomes_a_set_that_reads_back(label, detector, tmp_path, layout):
    (photos := tmp_path / "photos" / "images").mkdir(parents=True)
    shutil.copy(CAT, photos / "a.jpg")
    (photos / "a.png").write_bytes(stored_with_orientation(Image.open(ASTRONAUT), 6))
    Image.new("RGB", (64, 48)).save(photos / "nothing.webp")
    (photos / "broken.jpg").write_text("not a picture")

    labelled, data, failures = label(photos.parent, layout, classes="cat,person", threshold=0.7)
    assert [source.name for source in failures] == ["images/broken.jpg"]
    names = {category.id: category.name for category in data.categories}
    samples = {sample.path.name: sample for sample in data.samples}
    assert {file: [names[i.category_id] for i in s.instances] for file, s in samples.items()} == {
        "images_a.jpg": ["cat"],
        "images_a-2.png": ["person"],
        "images_nothing.jpg": [],
    }
    assert samples["images_a.jpg"].path.read_bytes() == CAT.read_bytes()
    upright = samples["images_a-2.png"]
    np.testing.assert_array_equal(Image.open(upright.path), Image.open(ASTRONAUT))
    assert upright.instances[0].box == pytest.approx(labelled.images[1].detections[0].box, abs=0.02)
    assert evaluate(tmp_path / "set", detector, size=384).summary()["boxes"]["ap"] > 0.99
    with pytest.raises(OutputError, match="not empty"):
        label(CAT, layout)


@pytest.mark.parametrize(
    ("layout", "tasks"), [("coco", "masks,keypoints"), ("yolo", "masks"), ("yolo", "keypoints")]
)
def test_masks_and_poses_read_back(label, layout, tasks):
    labelled, data, _ = label(ASTRONAUT, layout, tasks=tasks)
    assert set(data.tasks) == {"boxes", *tasks.split(",")}
    (sample,), found = data.samples, labelled.images[0].detections[0]
    if found.mask:
        assert (
            coco_mask.iou([sample.rle(sample.instances[0])], [found.mask.model_dump()], [0]) > 0.97
        )
    if found.keypoints:
        nose, *_, ankle = np.reshape(sample.instances[0].keypoints, (17, 3))
        assert nose == pytest.approx([found.keypoints[0].x, found.keypoints[0].y, 2], abs=0.01)
        assert ankle[2] == 0
        assert data.skeleton.mirror == labelled.skeleton.mirror


def test_yolo_is_refused_what_it_cannot_hold(label):
    with pytest.raises(InputError, match="masks or keypoints, not both"):
        label(CAT, "yolo", tasks="masks,keypoints")
