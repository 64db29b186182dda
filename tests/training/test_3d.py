import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from houghnet.inference.options import Options
from houghnet.inference.postprocess.cuboids import camera_of, describe, lift, wrapped
from houghnet.models.errors import InputError
from houghnet.models.heads.cuboids import BIN_CENTRES, direction_of
from houghnet.training.data.audit import Audit
from houghnet.training.data.splits import read_splits
from houghnet.training.evaluation.metrics3d import mean_over, score3d
from houghnet.training.evaluation.pictures import labels_of
from tests.support import SHARED, needs_shared

CAMERA = "700 0 600 45 0 700 170 0.2 0 0 1 0.003"
ROWS = """\
Car 0 0 1.5 610 180 730 280 1.5 1.7 4.1 1 1.7 13 1.6
Pedestrian 0 1 -0.2 300 150 340 260 1.8 0.5 0.9 -4 1.6 11 -0.5

Van 0 0 1 900 100 1000 200 2 2 5 9 1.7 20 1.4
DontCare -1 -1 -10 5 229 214 367 -1 -1 -1 -1000 -1000 -1000 -10
"""


def read(folder, rows=ROWS):
    for kind in ("image_2", "label_2", "calib"):
        (folder / kind).mkdir()
    Image.new("RGB", (1242, 375)).save(folder / "image_2" / "0.png")
    (folder / "label_2" / "0.txt").write_text(rows, "utf-8-sig", newline="\r\n")
    (folder / "calib" / "0.txt").write_text(f"P0: 1 0\nP2: {CAMERA}\n")
    return read_splits(folder, audit := Audit())[0], audit


def figures(data, change=lambda detection: None):
    found = {}
    for sample in data.samples:
        real = replace(sample, instances=[own for own in sample.instances if not own.crowd])
        found[sample.id] = labels_of(real, data)
        for detection in found[sample.id]:
            change(detection)
    return {key: own for key, own in mean_over(score3d(data, found)).items() if "_h" in key}


def test_the_reader_keeps_the_benchmarks_classes_and_what_it_ignores(tmp_path):
    data, audit = read(tmp_path)
    assert (data.tasks, audit.errors) == (["boxes", "boxes3d"], [])
    kinds = [(own.category_id, own.crowd) for own in data.samples[0].instances]
    assert kinds == [(2, False), (1, False), (2, True), (1, True), (2, True), (3, True)]
    assert data.samples[0].instances[0].cuboid[:4] == ((1, 1.7, 13), (1.5, 1.7, 4.1), 1.6, 1.5)


def test_a_bad_row_is_named_by_file_and_line(tmp_path):
    (error,) = read(tmp_path, ROWS + "Car 0 0 1\n")[1].errors
    assert error.endswith("0.txt:6: a row has 15 values, not 4")


@pytest.mark.parametrize("source", ["made", pytest.param("real", marks=needs_shared)])
def test_perfect_boxes_score_100_and_each_fault_lowers_its_own_figure(source, tmp_path):
    data, _ = read(tmp_path) if source == "made" else read_splits(SHARED / "data/kitti", Audit())

    def turn(detection):
        detection.box3d.alpha += math.pi / 2

    def push(detection):
        detection.box3d.location = np.add(detection.box3d.location, [0, 0, 2.5])

    def shift(detection):
        detection.box = np.add(detection.box, 300)

    perfect = {"ap_hard": 1, "aos_hard": 1, "bev_ap_hard": 1}
    assert figures(data) == pytest.approx(perfect)
    assert figures(data, turn) == pytest.approx(perfect | {"aos_hard": 0.5}, abs=1e-3)
    assert figures(data, push) == pytest.approx(perfect | {"bev_ap_hard": 0}, abs=0.02)
    assert figures(data, shift)["ap_hard"] < 0.02


@given(st.floats(-15, 15), st.floats(5, 60), st.floats(-3.1, 3.1), st.floats(0.3, 2))
def test_lifting_undoes_the_projection_at_any_scale(x, z, alpha, scale):
    camera, size = camera_of(CAMERA.split()), np.array([1.5, 1.7, 4])
    u, v, depth = camera @ [x, 1.6 - size[0] / 2, z, 1]
    box = np.array([u, v, u, v]) / depth + [-9, -9, 9, 9]
    direction = 3 * np.array([math.sin(alpha), math.cos(alpha)])
    row = {"depth": depth / (700 * scale), "dimensions": size, "direction": direction}
    lifted = lift(row, box, camera, scale)
    assert lifted.location == pytest.approx((x, 1.6, z), abs=2e-3)
    assert wrapped(lifted.yaw - alpha - math.atan2(x, z)) == pytest.approx(0, abs=0.02)


def test_a_yaw_of_zero_faces_right_and_a_quarter_turn_the_camera():
    camera = camera_of([100, 0, 0, 0, 100, 0, 0, 0, 1])
    right, towards = (describe((0, 2, 10), (2, 2, 4), y, 0, camera) for y in (0, math.pi / 2))
    assert all(x > 0 for x, _ in right.corners[4:])
    assert sorted(towards.corners[4:]) == [(-12.5, 0), (-12.5, 25), (12.5, 0), (12.5, 25)]


@given(st.floats(-3.1, 3.1), st.sampled_from([0, 1]))
def test_either_bin_decodes_to_the_angle(alpha, chosen):
    rot, turn = torch.zeros(2, 4), alpha - BIN_CENTRES[chosen]
    rot[chosen] = torch.tensor([0, 1, math.sin(turn), math.cos(turn)])
    assert math.atan2(*direction_of(rot.reshape(1, 8))[0]) == pytest.approx(alpha, abs=1e-5)


def test_a_camera_is_read_as_people_write_it():
    rows = [[700, 0, 600], [0, 700, 170], [0, 0, 1]]
    forms = [rows, np.array(rows), str(rows), "700,0,600,0,700,170,0,0,1"]
    assert len({Options.parse({"camera": form}).camera for form in forms}) == 1
    for bad in ("1,2,3", "a", "nan " * 9, np.transpose(rows)):
        with pytest.raises(InputError, match="camera: "):
            Options.parse({"camera": bad})
