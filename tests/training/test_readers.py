import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from houghnet.models.errors import DataError
from houghnet.training.augment.views import View, draw_view
from houghnet.training.data.audit import Audit
from houghnet.training.data.splits import hold_out, read_splits
from houghnet.training.tasks.views import objects_in
from tests.support import CAT, SHARED, houghnet, needs_shared, stored_with_orientation
from tests.training.sets import CLASSES, scenes, write_coco, write_voc, write_yolo


def read(path):
    audit = Audit()
    return read_splits(path, audit)[0], audit


def objects(data):
    names = {category.id: category.name for category in data.categories}
    return [
        [(names[i.category_id], *np.round(i.box, 6)) for i in s.instances] for s in data.samples
    ]


@pytest.mark.parametrize("write", [write_coco, write_yolo, write_voc])
def test_every_format_gives_the_same_boxes(write, tmp_path):
    data, audit = read(write(tmp_path, 3))
    assert objects(data) == [[(CLASSES[c], *box) for c, *box in own] for _, own in scenes(3)]
    assert audit == Audit()


def test_yolo_files_as_people_save_them(tmp_path):
    file = write_yolo(tmp_path, 3)
    expected = objects(read(file)[0])
    labels = tmp_path / "labels" / "train" / "0.txt"
    first, second = labels.read_text().splitlines()
    _, x, y, width, height = map(float, second.split())
    corners = [x - width / 2, y - height / 2, x + width / 2, y - height / 2, x, y + height / 2]
    labels.write_bytes(f"\ufeff0.0\t{first[2:]} \r\n\r\n1 {' '.join(map(str, corners))}".encode())
    (tmp_path / "images/train/0.png").rename(tmp_path / "images/train/0.PNG")
    (tmp_path / "images/train/._0.png").write_text("macOS left this")
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    data, audit = read(file)
    assert (objects(data), audit) == (expected, Audit())
    assert [i.segmentation is not None for i in data.samples[0].instances] == [False, True]


def test_every_bad_yolo_row_is_named_by_file_and_line(tmp_path):
    file = write_yolo(tmp_path, 2)
    rows = [
        "0 .5 .5 .2 .2",
        "5 .5 .5 .2 .2",
        "0 80 60 20 20",
        "0 .5 .5",
        "cat .5 .5 .2 .2",
        "0 .5 .5 0 .2",
    ]
    (tmp_path / "labels/train/0.txt").write_text("\n".join(rows))
    _, audit = read(file)
    assert [error.split("0.txt:")[1][0] for error in audit.errors] == ["2", "3", "4", "5"]
    assert "0.txt:6: skipped" in audit.notes[0]
    with pytest.raises(DataError, match=r"0\.txt:2: class 5 is not among"):
        audit.raise_errors()


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(
        st.sampled_from(["0", "1.0", ".4", "-1", "nan", "1e999", "x", "\n", "\0"]), max_size=14
    )
)
def test_any_yolo_row_is_read_or_reported(tmp_path, words):
    file = tmp_path / "data.yaml" if (tmp_path / "data.yaml").exists() else write_yolo(tmp_path, 1)
    (tmp_path / "labels/train/0.txt").write_text(text := " ".join(words))
    data, audit = read(file)
    rows = sum(bool(line.split()) for line in text.splitlines())
    assert len(data.samples[0].instances) + len(audit.errors) + len(audit.notes) == rows


def test_yolo_poses(tmp_path):
    file = write_yolo(tmp_path, 1)
    file.write_text("train: images/train\nnames: {0: no}\nkpt_shape: [2, 3]\nflip_idx: [1, 0]")
    (tmp_path / "labels/train/0.txt").write_text("0 .5 .5 .5 .5 .25 .5 2 0 0 0")
    data, _ = read(file)
    assert (data.categories[0].name, data.tasks, data.skeleton.mirror) == (
        "no",
        ["boxes", "keypoints"],
        (1, 0),
    )
    assert data.samples[0].instances[0].keypoints.tolist() == [[40, 60, 2], [0, 0, 0]]


def test_coco_rle_crowds_partial_labels_and_bad_rows(tmp_path):
    file = write_coco(tmp_path, 3, parts=True)
    coco = json.loads(file.read_text())
    rows = coco["annotations"]
    rows[0] |= {"iscrowd": 1, "segmentation": {"size": [120, 160], "counts": [120, 240, 18840]}}
    del rows[2]["segmentation"]
    rows += [
        rows[1] | bad for bad in ({"category_id": 3}, {"bbox": [1, 2]}, {"keypoints": [1, 2, 2]})
    ]
    file.write_bytes(b"\xef\xbb\xbf" + json.dumps(coco).encode())
    data, audit = read(file)
    assert [error.split(": ")[1] for error in audit.errors] == [
        f"annotations[{n}]" for n in (4, 5, 6)
    ]
    first = data.samples[0]
    assert (first.instances[0].crowd, first.mask(first.instances[0])[:, 1:3].all()) == (True, True)
    assert [sample.id for sample in data.labelled_for("masks")] == [0, 2]
    assert data.skeleton.mirror == (1, 0, 2)


def test_labels_follow_the_exif_orientation(tmp_path):
    file, views = write_coco(tmp_path, 2), []
    upright = next(scenes(2))[0]
    for orientation in range(1, 9):
        (tmp_path / "train" / "0.png").write_bytes(stored_with_orientation(upright, orientation))
        view = View(read(file)[0].samples[0], 160)
        views.append((view.render().tobytes(), view.boxes(view.instances).tobytes()))
    assert len(set(views)) == 1
    shutil.copy(CAT, tmp_path / "train" / "0.png")
    assert "the labels say 160x120" in read(file)[1].errors[0]


def test_mot_and_vid_give_clips_whose_ends_are_held_out(tmp_path):
    (tmp_path / "mot/a/gt").mkdir(parents=True)
    (tmp_path / "mot/a/img1").mkdir()
    for number, (image, _) in enumerate(scenes(5), 1):
        image.save(tmp_path / f"mot/a/img1/{number:06}.jpg")
    rows = ["1,1,11,21,30,40,1,1,1", "1,2,51,21,30,40,0,7,1", "2,3,1,1,9,9,0,3,1"]
    (tmp_path / "mot/a/gt/gt.txt").write_text("\n".join(rows))
    mot, _ = read(tmp_path / "mot")
    people = [(i.box, i.crowd) for sample in mot.samples for i in sample.instances]
    assert people == [((10, 20, 40, 60), False), ((50, 20, 80, 60), True)]
    vid, _ = read(write_voc(tmp_path / "vid", 5, "Data/VID/train/a", "Annotations/VID/train/a"))
    assert {sample.clip for sample in vid.samples} == {"VID/train/a"}
    assert [hold_out(data, 0)[1].samples for data in (mot, vid)] == [
        mot.samples[4:],
        vid.samples[4:],
    ]


def test_data_check_finds_leaks_and_damage(tmp_path):
    file = write_coco(tmp_path, 3)
    write_coco(tmp_path, 2, "val", seed=5)
    shutil.copy(tmp_path / "train" / "1.png", tmp_path / "val" / "0.png")
    (damaged := tmp_path / "train" / "0.png").write_bytes(damaged.read_bytes()[:500])
    run = houghnet("data", "check", file, "--out", tmp_path / "check")
    assert run.returncode == 1
    assert f"{tmp_path}/val/0.png: it is in both splits" in run.stdout
    assert f"error: {damaged}: the image is damaged" in run.stdout
    assert (tmp_path / "check" / "labels.jpg").stat().st_size


@needs_shared
def test_a_real_set_gives_the_same_box_targets_as_yolo_and_as_voc(tmp_path):
    coco, _ = read_splits(SHARED / "data" / "pennfudan", Audit())
    for folder in ("yolo/images/train", "yolo/labels/train", "voc/JPEGImages", "voc/Annotations"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "yolo" / "data.yaml").write_text("train: images/train\nnames: [pedestrian]")
    for sample in coco.samples:
        lines, objects, size = "", "", np.array([sample.width, sample.height])
        for low, high in np.reshape([own.box for own in sample.instances], (-1, 2, 2)):
            lines += "0 {:.6f} {:.6f} {:.6f} {:.6f}\n".format(
                *(low + high) / 2 / size, *(high - low) / size
            )
            sides = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>".format(
                *low + 1, *high
            )
            objects += f"<object><name>pedestrian</name><bndbox>{sides}</bndbox></object>"
        for folder in ("yolo/images/train", "voc/JPEGImages"):
            (tmp_path / folder / sample.path.name).symlink_to(sample.path)
        (tmp_path / "yolo/labels/train" / f"{sample.path.stem}.txt").write_text(lines)
        (tmp_path / "voc/Annotations" / f"{sample.path.stem}.xml").write_text(
            f"<annotation>{objects}</annotation>"
        )

    def targets(data):
        views = {sample.path.name: draw_view(sample, 1, [640], 0) for sample in data.samples}
        return {name: objects_in(view, data.categories)._asdict() for name, view in views.items()}

    for kind in ("yolo", "voc"):
        converted, _ = read_splits(tmp_path / kind, Audit())
        torch.testing.assert_close(targets(converted), targets(coco), atol=0.01, rtol=0)
