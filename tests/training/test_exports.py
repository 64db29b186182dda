"""One small set, laid out as each labelling tool exports it, must always read the same."""

import base64
import json
import re
import shutil
from itertools import groupby

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from typer.testing import CliRunner

from houghnet.cli.main import app
from houghnet.models.errors import DataError
from houghnet.training.data.audit import Audit
from houghnet.training.data.check import check
from houghnet.training.data.layout import split_of
from houghnet.training.data.shapes import encode_patch, rle_box, turned_box
from houghnet.training.data.splits import read_for_evaluation, read_splits
from tests.support import SHARED, encoded, needs_shared

NAMES = ["bolt", "nut"]
OBJECTS = {
    "a 1": [("bolt", 10, 10, 30, 20), ("nut", 50, 20, 90, 45)],
    "b.2": [("bolt", 20, 5, 60, 25)],
    "c": [("nut", 40, 15, 50, 40)],
    "d": [("bolt", 5, 5, 15, 15)],
}
TRAIN, VAL, TEST = ["a 1", "b.2"], ["c"], ["d"]
ROBOFLOW = {"train": TRAIN, "valid": VAL, "test": TEST}
CVAT = {"Train": TRAIN[:1], "night_shift": TRAIN[1:], "Validation": VAL, "Test": TEST}
PICTURE = encoded(Image.new("RGB", (100, 50)), "JPEG")
CVAT_HEAD = {"licenses": [{"name": "", "id": 0, "url": ""}]}


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        content = json.dumps(content) if isinstance(content, dict | list) else content
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def each(splits, **patterns):
    """A file for each image. In its name, {0} is the split and {1} the stem."""
    return {
        pattern.format(split, stem): content(stem)
        for pattern, content in patterns.items()
        for split, stems in splits.items()
        for stem in stems
    }


def pictures(splits, pattern):
    return each(splits, **{pattern: lambda _: PICTURE})


def coco(stems, name="{}.jpg", head=None, root=None):
    rows = [(i, *row) for i, stem in enumerate(stems) for row in OBJECTS[stem]]
    parent = [{"id": 0, "name": root, "supercategory": "none"}] * bool(root)
    return (head or {}) | {
        "categories": parent
        + [{"id": i, "name": n, "supercategory": root} for i, n in enumerate(NAMES, 1)],
        "images": [{"id": i, "file_name": name.format(stem)} for i, stem in enumerate(stems)],
        "annotations": [
            {"image_id": i, "category_id": NAMES.index(n) + 1, "bbox": [x, y, x2 - x, y2 - y]}
            for i, n, x, y, x2, y2 in rows
        ],
    }


def yolo(stem, end=""):
    return "".join(
        f"{NAMES.index(n)} {(x + x2) / 200} {(y + y2) / 100}"
        f" {(x2 - x) / 100} {(y2 - y) / 50}{end}\n"
        for n, x, y, x2, y2 in OBJECTS[stem]
    )


def voc(stem, head="", offset=(0, 0, 0, 0), extra=""):
    sides = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    rows = "".join(
        f"<object><name>{n}</name><bndbox>{sides.format(*np.add(box, offset))}</bndbox>{extra}"
        "</object>"
        for n, *box in OBJECTS[stem]
    )
    return f"<annotation><filename>{stem}.jpg</filename>{head}{rows}</annotation>"


def labelme(stem, shapes=None):
    boxes = [
        {"label": n, "shape_type": "rectangle", "points": [[x2, y], [x, y2]]}
        for n, x, y, x2, y2 in OBJECTS[stem]
    ]
    return {"shapes": shapes or boxes, "imagePath": f"..\\old\\{stem}.jpg"} | {
        "imageWidth": 100,
        "imageHeight": 50,
    }


def cvat(splits, shapes=None):
    box = '<box label="{}" xtl="{}" ytl="{}" xbr="{}" ybr="{}"/>'
    images = "".join(
        f'<image name="{stem}.jpg" subset="{split}" width="100" height="50">'
        f"{shapes or ''.join(box.format(*row) for row in OBJECTS[stem])}</image>"
        for split, stems in splits.items()
        for stem in stems
    )
    return f"<annotations>{images}</annotations>"


def label_studio(stem, values=None):
    boxes = [
        {"rectanglelabels": [n], "x": x, "y": 2 * y, "width": x2 - x, "height": 2 * (y2 - y)}
        for n, x, y, x2, y2 in OBJECTS[stem]
    ]
    result = [{"original_width": 100, "original_height": 50, "value": v} for v in values or boxes]
    image = f"/data/upload/3/0badf00d-{stem.replace(' ', '%20')}.jpg"
    return {"annotations": [{"result": result}, {"was_cancelled": True}], "data": {"img": image}}


def vott(stem):
    regions = [
        {"type": "RECTANGLE", "tags": [n], "points": [{"x": x, "y": y}, {"x": x2, "y": y2}]}
        for n, x, y, x2, y2 in OBJECTS[stem]
    ]
    return {"asset": {"name": f"{stem.replace(' ', '%20')}.jpg"}, "regions": regions}


def ultralytics(settings, rows=yolo, images="{}/images/{}.jpg", labels="{}/labels/{}.txt"):
    files = pictures(ROBOFLOW, images) | each(ROBOFLOW, **{labels: rows})
    return files | {"data.yaml": f"{settings}\nnames: [bolt, nut]"}


def lists(splits, file, line):
    return {file.format(s): "\n".join(line.format(s, x) for x in xs) for s, xs in splits.items()}


PLAIN = "train: train/images\nval: valid/images"
ONE = {"default": TRAIN}
SPLIT = {
    "roboflow yolo in an older export": ultralytics("train: ../train/images\nval: ../valid/images")
    | {f"../{split}/images/old.jpg": PICTURE for split in ROBOFLOW},
    "roboflow's package": ultralytics("train: Set-3/train/images\nval: Set-3/valid/images"),
    "another machine's paths": ultralytics(
        "path: /content/set\ntrain: C:\\sets\\x\\train\\images\nvalid: /content/x/valid/images/"
    ),
    "capital folders": ultralytics(
        "Train: train/Images\nValidation: valid/Images",
        images="{}/Images/{}.JPG",
        labels="{}/LABELS/{}.txt",
    ),
    "validation inside training": ultralytics("train: [train/images, valid]\nval: valid/images"),
    "yaml from a web page": ultralytics("train:\n\t- train/images\nval:\xa0valid/images"),
    "track ids": ultralytics(PLAIN, lambda stem: yolo(stem, " 17")),
    "confidences": ultralytics(PLAIN, lambda stem: yolo(stem, " 0.9")),
    "both": ultralytics(PLAIN, lambda stem: yolo(stem, f" 0.9 {len(stem) + 1}")),
    "decimal commas": ultralytics(PLAIN, lambda stem: yolo(stem).replace(".", ",")),
    "commas": ultralytics(PLAIN, lambda stem: yolo(stem).replace(" ", ", ")),
    "utf-16": ultralytics(PLAIN, lambda stem: yolo(stem).encode("utf-16")),
    "cvat ultralytics": pictures(CVAT, "images/{}/{}.jpg")
    | each(CVAT, **{"labels/{}/{}.txt": yolo})
    | lists(CVAT, "{}.txt", "data/images/{}/{}.jpg")
    | {"data.yaml": "names: [bolt, nut]\npath: .\n" + "".join(f"{s}: {s}.txt\n" for s in CVAT)},
    "cvat darknet": pictures(CVAT, "obj_{}_data/{}.jpg")
    | each(CVAT, **{"obj_{}_data/{}.txt": yolo})
    | lists(CVAT, "{}.txt", "data/obj_{}_data/{}.jpg")
    | {"obj.names": "bolt\r\nnut\r\n"},
    "darknet lists": pictures(ROBOFLOW, "images/{1}.jpg")
    | each(ROBOFLOW, **{"labels/{1}.txt": yolo})
    | lists(ROBOFLOW, "{}.txt", "/home/me/images/{1}.jpg")
    | {"labels/classes.txt": "bolt\nnut"},
    "roboflow darknet": pictures(ROBOFLOW, "{}/{}.jpg")
    | each(ROBOFLOW, **{"{}/{}.txt": yolo, "{}/_darknet.labels": lambda _: "bolt\nnut"}),
    "roboflow coco": pictures(ROBOFLOW, "{}/{}.jpg")
    | {f"{s}/_annotations.coco.json": coco(stems, root="parts") for s, stems in ROBOFLOW.items()},
    "roboflow coco named like a class": pictures(ROBOFLOW, "{}/{}.jpg")
    | {f"{s}/_annotations.coco.json": coco(stems, root="nut") for s, stems in ROBOFLOW.items()},
    "cvat coco": pictures(CVAT, "images/{}/{}.jpg")
    | {f"annotations/instances_{s}.json": coco(x, head=CVAT_HEAD) for s, x in CVAT.items()},
    "cvat coco, a task for each split": pictures(ROBOFLOW, "{}/images/default/{}.jpg")
    | {
        f"{split}/annotations/instances_default.json": coco(stems, head=CVAT_HEAD)
        for split, stems in ROBOFLOW.items()
    },
    "roboflow voc": pictures(ROBOFLOW, "{}/{}.jpg")
    | each(
        ROBOFLOW,
        **{"{}/{}.xml": lambda s: voc(s, "<source><database>roboflow.com</database></source>", 1)},
    ),
    "cvat voc": pictures(CVAT, "JPEGImages/{1}.jpg")
    | lists(CVAT, "ImageSets/Main/{}.txt", "{1}")
    | each(
        CVAT,
        **{"Annotations/{1}.xml": lambda s: voc(s, extra="<attributes><attribute/></attributes>")},
    ),
    "vott voc": pictures(ROBOFLOW, "JPEGImages/{1}.jpg")
    | lists({"train": TRAIN, "val": VAL, "test": TEST}, "ImageSets/Main/train_{}.txt", "{1}.jpg -1")
    | each(ROBOFLOW, **{"Annotations/{1}.xml": lambda s: voc(s, "<path>-PascalVOC-export</path>")}),
    "voc in each split": pictures(ROBOFLOW, "{}/Images/{}.jpg")
    | each(ROBOFLOW, **{"{}/labels/{}.xml": lambda stem: voc(stem, offset=(1, 1, 0, 0))}),
    "cvat xml": pictures(CVAT, "images/{}/{}.jpg") | {"annotations.xml": cvat(CVAT)},
    "labelme": pictures(ROBOFLOW, "{}/{}.jpg") | each(ROBOFLOW, **{"{}/{}.json": labelme}),
}
UNSPLIT = {
    "roboflow with no validation images": pictures({"train": TRAIN}, "{}/images/{}.jpg")
    | each({"train": TRAIN}, **{"{}/labels/{}.txt": yolo})
    | {"../valid/images/old.jpg": PICTURE}
    | {
        "data.yaml": "train: ../train/images\nval: ../valid/images\nnames: [bolt, nut]\nroboflow: x"
    },
    "label studio coco": pictures(ONE, "images/{1}.jpg")
    | {"result.json": coco(TRAIN, "..\\..\\media\\upload\\2\\{}.jpg")},
    "label studio yolo": pictures(ONE, "images/{1}.jpg")
    | each(ONE, **{"labels/{1}.txt": yolo})
    | {"notes.json": {"categories": []}, "classes.txt": "bolt\nnut\n"},
    "label studio json": pictures(ONE, "images/{1}.jpg")
    | {"project-3.json": [label_studio(stem) for stem in TRAIN]},
    "labelme coco": pictures(ONE, "JPEGImages/{1}.jpg")
    | {"annotations.json": coco(TRAIN, "JPEGImages\\{}.jpg", root="_background_")},
    "vott json": pictures(ONE, "{1}.jpg")
    | {"parts-export.json": {"assets": {stem: vott(stem) for stem in TRAIN}}},
}


def read(path):
    train, val = read_splits(path, audit := Audit())
    audit.raise_errors()
    return train, val


def contents(data):
    names = {category.id: category.name for category in data.categories}
    return {
        sample.path.stem: [(names[i.category_id], *np.round(i.box, 6)) for i in sample.instances]
        for sample in data.samples
    }


@pytest.mark.parametrize("layout", SPLIT | UNSPLIT)
def test_an_export_reads_the_same_from_its_folder_and_from_its_file(layout, tmp_path):
    files = (SPLIT | UNSPLIT)[layout]
    root = write(tmp_path / "download" / "export", files)
    entries = [name for name in files if re.fullmatch(r"[^/]*\.(yaml|json|xml|names)", name)]
    entries += [name for name in files if re.fullmatch(r"train/.*(coco|default)\.json", name)]
    entries += {"Annotations", "Annotations/c.xml"} if "Annotations/c.xml" in files else ()
    wrapped = [] if any(name.startswith("..") for name in files) else [root.parent]
    for path in [root, *wrapped, *(root / name for name in entries)]:
        train, val = read(path)
        assert [category.name for category in train.categories] == NAMES
        assert contents(train) == {stem: OBJECTS[stem] for stem in TRAIN}
        assert len({sample.id for sample in train.samples}) == len(train.samples)
        assert (val and contents(val)) == ({"c": OBJECTS["c"]} if layout in SPLIT else None)
    assert contents(read_for_evaluation(root, Audit())) == contents(val or train)


def shapes_in(root, files):
    """Each object's box, and its mask's area."""
    (sample,) = read(write(root, files | {"c.jpg": PICTURE}))[0].samples
    assert not any(instance.crowd for instance in sample.instances)
    return [
        (*np.round(i.box, 1), i.segmentation and round(int(sample.mask(i).sum()), -1))
        for i in sample.instances
    ]


TURNED, CIRCLE = (45, 5, 55, 45, None), (40, 15, 60, 35, pytest.approx(314, abs=10))
BRUSH, PARTS = (20, 10, 30, 15, 40), (0, 0, 40, 10, 200)
STROKE = np.arange(50).reshape(5, 10) >= np.array([[5], [15], [0], [0], [0]])
SQUARES = [[[x, 0], [x + 10, 0], [x + 10, 10], [x, 10]] for x in (0, 30)]


def runs(values):
    return [len(list(run)) for _, run in groupby(values)]


def test_cvat_shapes(tmp_path):
    polygons = [";".join(f"{x},{y}" for x, y in square) for square in SQUARES]
    rle = ", ".join(map(str, runs(STROKE.flat)))
    shapes = (
        '<box label="a" xtl="30" ytl="20" xbr="70" ybr="30" rotation="90"/><tag label="b"/>'
        '<ellipse label="a" cx="50" cy="25" rx="10" ry="10"/><polyline label="b" points="1,2"/>'
        f'<mask label="a" left="20" top="10" width="10" height="5" rle="{rle}"/>'
    ) + "".join(f'<polygon label="a" group_id="1" points="{p}"/>' for p in polygons)
    files = {"annotations.xml": cvat({"": VAL}, shapes)}
    assert shapes_in(tmp_path, files) == [TURNED, CIRCLE, BRUSH, PARTS]


def test_coco_shapes_with_rotation_or_no_box(tmp_path):
    mask = np.pad(STROKE, ((10, 35), (20, 70)))
    rows = [
        {"bbox": [30, 20, 40, 10], "segmentation": [], "attributes": {"rotation": 270}},
        {"iscrowd": 1, "segmentation": {"size": [50, 100], "counts": runs(mask.T.flat)}},
        {"bbox": [], "segmentation": np.reshape(SQUARES, (2, -1)).tolist()},
    ]
    rows = [{"image_id": 0, "category_id": 1} | row for row in rows]
    file = coco(VAL, head=CVAT_HEAD) | {"annotations": rows}
    assert shapes_in(tmp_path, {"labels.json": file}) == [TURNED, BRUSH, PARTS]


def test_labelme_shapes(tmp_path):
    png = base64.b64encode(encoded(Image.fromarray(STROKE.astype(np.uint8)))).decode()
    shapes = [
        {"shape_type": "circle", "points": [[50, 25], [56, 33]]},
        {"shape_type": "point", "points": [[1, 1]]},
        {"shape_type": "mask", "points": [[20, 10], [29, 14]], "mask": png},
        *({"points": square, "group_id": 0} for square in SQUARES),
    ]
    file = labelme("c", [{"label": "a"} | shape for shape in shapes])
    assert shapes_in(tmp_path, {"c.json": file}) == [CIRCLE, BRUSH, PARTS]


def test_label_studio_shapes(tmp_path):
    values = np.repeat(np.pad(STROKE, ((10, 35), (20, 70))), 4) * 255
    bits = f"{len(values):032b}{7:05b}" + "1111" * 4
    bits += "".join(f"100{len(list(run)) - 1:016b}{value:08b}" for value, run in groupby(values))
    brush = np.packbits([int(bit) for bit in bits]).tolist()
    regions = [
        {"rectanglelabels": ["a"], "x": 55, "y": 10, "width": 40, "height": 20, "rotation": 90},
        {"ellipselabels": ["a"], "x": 50, "y": 50, "radiusX": 10, "radiusY": 20},
        {"brushlabels": ["a"], "rle": brush},
        {"polygonlabels": ["a"], "points": [[0, 0], [10, 0], [10, 20], [0, 20]]},
    ]
    files = {"result.json": [label_studio("c", regions)]}
    assert shapes_in(tmp_path, files) == [TURNED, CIRCLE, BRUSH, (0, 0, 10, 10, 100)]


def test_a_turned_yolo_box_may_cross_the_edge(tmp_path):
    files = {"classes.txt": "a", "c.txt": "0 -.2 0 .2 0 .2 .4 -.2 .4 0.93"}
    assert shapes_in(tmp_path, files) == [(0, 0, 20, 20, 400)]


def test_cvat_mot_keeps_its_classes(tmp_path):
    files = {"gt/gt.txt": "1,1,5,5,20,10,1,2,1.0", "gt/labels.txt": "bolt\nnut"}
    train, _ = read(write(tmp_path, files | {"img1/000001.jpg": PICTURE}))
    assert contents(train) == {"000001": [("nut", 5, 5, 25, 15)]}


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"x.json": coco(VAL), "y.json": coco(VAL)}, "Name one: x.json, y.json"),
        ({"x.json": coco(TEST)}, "cannot find its images, such as d.jpg"),
        (
            {
                "x.json": coco(VAL)
                | {"images": [{"id": n, "file_name": f"{n}/c.jpg"} for n in "ab"]}
            },
            "could be either a/c.jpg or b/c.jpg",
        ),
        ({"data.yaml": "train: .\nnc: 2"}, "no image has a label file"),
        ({"data.yaml": "train: .\nval: valid/images\nnc: 2", "images/c.txt": ""}, "does not exist"),
        ({"data.yaml": "train: ."}, "neither `names:` nor `nc:`"),
        ({"classes.txt": "a", "c.txt": "0 .5 .5 .2 .2 .5 .5 2 .4 .4 2"}, "needs `kpt_shape`"),
        ({"classes.txt": "é".encode("cp1252"), "c.txt": ""}, "classes.txt is not UTF-8"),
        ({"annotations.xml": "<annotations><track/></annotations>"}, "CVAT for images"),
        ({"c.xml": voc("c"), "d.xml": ""}, "d.xml: it is not XML"),
        ({"c.json": labelme("c"), "d.json": "", "d.jpg": PICTURE}, "d.json is not JSON"),
        ({"train/x.json": '{"images": [', "valid/x.json": coco(VAL)}, "train/x.json is not JSON"),
        ({"c.json": labelme("c", [{"label": " ", "points": [[1, 1]]}])}, "an empty name"),
        ({"labels/c.txt": ""}, "need a data.yaml or a classes.txt"),
        ({}, "holds no labelled images"),
    ],
)
def test_a_doubtful_set_names_its_cause(files, cause, tmp_path):
    with pytest.raises(DataError, match=cause):
        read(write(tmp_path, files | {"c.jpg": PICTURE}))


def test_a_splits_name_is_a_whole_word():
    names = ["obj_Validation_data", "val2017", "TestSet", "train/test", "valves", "contest"]
    assert list(map(split_of, names)) == ["val", "val", "test", "train", None, None]


@given(st.floats(-360, 360), st.integers(1, 50), st.integers(1, 50))
def test_a_turned_box_has_the_extent_of_its_corners(degrees, width, height):
    x1, y1, x2, y2 = turned_box((0, 0, width, height), degrees)
    cos, sin = np.abs([np.cos(np.radians(degrees)), np.sin(np.radians(degrees))])
    expected = width, height, width * cos + height * sin, width * sin + height * cos
    assert (x1 + x2, y1 + y2, x2 - x1, y2 - y1) == pytest.approx(expected, abs=1e-4)


@given(st.integers(-7, 19), st.integers(-4, 9))
def test_a_mask_patch_is_cut_at_the_edges(left, top):
    box = rle_box(encode_patch(np.ones((5, 8)), left, top, (20, 10)))
    assert box == (max(left, 0), max(top, 0), min(left + 8, 20), min(top + 5, 10))


def test_data_check_prints_json_even_when_it_fails(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, SPLIT["roboflow coco"]))
    run = CliRunner().invoke(app, ["data", "check", ".", "--json"])
    report, none = json.loads(run.stdout), {"masks": 0, "poses": 0, "crowds": 0}
    assert report["splits"] == {
        "train": {"images": 2, "objects": 3} | none,
        "val": {"images": 1, "objects": 1} | none,
    }
    assert (run.exit_code, report["classes"], report["errors"]) == (0, NAMES, [])
    run = CliRunner().invoke(app, ["data", "check", "absent", "--json"])
    assert (run.exit_code, json.loads(run.stdout)["errors"]) == (1, ["absent does not exist"])


@needs_shared
def test_the_reference_exports_give_their_stated_counts(tmp_path):
    cases = shutil.copytree(SHARED / "cases" / "labels", tmp_path / "cases")
    (cases / "yolo-linked-folder/images/train/day2").symlink_to("../../pool")
    row = r"(?m)^\| `(\S+)` \|.*?\| Train ([\d/]+), (?:val ([\d/]+)|no val)"
    stated = re.findall(row, (cases / "README.md").read_text())
    assert len(stated) >= 23
    for name, *counts in stated:
        report = check(cases / name, lambda items, _: items).to_json()
        found = ["{images}/{objects}/{masks}".format(**s) for s in report["splits"].values()]
        assert (found, report["errors"]) == (list(filter(None, counts)), []), name
        assert len(report["classes"]) == 2, name
