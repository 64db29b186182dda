"""A tiny real data set, written out in each format."""

import json

import numpy as np
from PIL import Image

from tests.support import ASTRONAUT, CAT

CLASSES = {7: "kitten", 90: "pilot"}
JOINTS = ["left_top", "right_top", "bottom"]


def scenes(count, seed=0):
    """(image, [(category id, x1, y1, x2, y2)]): two cut-outs on noise. The last has no object."""
    chance = np.random.default_rng(seed)
    for number in range(count):
        image, objects = Image.fromarray(chance.integers(90, 140, (120, 160, 3), np.uint8)), []
        for category, photo, left in zip(
            CLASSES, (CAT, ASTRONAUT), chance.permutation([4, 84]), strict=True
        ):
            x, y, width, height = map(
                int, chance.integers([left, 2, 48, 56], [left + 12, 40, 60, 76])
            )
            if number < count - 1:
                image.paste(Image.open(photo).resize((width, height)), (x, y))
                objects.append((category, x, y, x + width, y + height))
        yield image, objects


def write_coco(folder, count, name="train", seed=0, *, parts=False):
    """With `parts`, each object has a triangular mask, and each pilot three joints."""
    (folder / name).mkdir(parents=True)
    images, annotations = [], []
    for number, (image, objects) in enumerate(scenes(count, seed)):
        image.save(folder / name / f"{number}.png")
        images.append({"id": number, "file_name": f"{number}.png", "width": 160, "height": 120})
        for category, x1, y1, x2, y2 in objects:
            row = {"image_id": number, "category_id": category, "bbox": [x1, y1, x2 - x1, y2 - y1]}
            row |= {"id": len(annotations) + 1, "iscrowd": 0, "area": (x2 - x1) * (y2 - y1)}
            if parts:
                row["segmentation"] = [[x1, y1, x2, y1, x1, y2]]
            if parts and category == 90:
                row["keypoints"] = [x2 - 9, y1 + 9, 2, x1 + 9, y1 + 9, 2, (x1 + x2) / 2, y2 - 9, 2]
            annotations.append(row)
    categories = [{"id": i, "name": label} for i, label in CLASSES.items()]
    categories[1] |= {"keypoints": JOINTS, "skeleton": [[1, 2], [2, 3]]} if parts else {}
    file = folder / f"{name}.json"
    file.write_text(
        json.dumps({"images": images, "annotations": annotations, "categories": categories})
    )
    return file


def write_yolo(folder, count):
    for kind in ("images", "labels"):
        (folder / kind / "train").mkdir(parents=True)
    for number, (image, objects) in enumerate(scenes(count)):
        image.save(folder / "images" / "train" / f"{number}.png")
        lines = [
            f"{list(CLASSES).index(c)} {(x1 + x2) / 320} {(y1 + y2) / 240}"
            f" {(x2 - x1) / 160} {(y2 - y1) / 120}\n"
            for c, x1, y1, x2, y2 in objects
        ]
        (folder / "labels" / "train" / f"{number}.txt").write_text("".join(lines))
    (folder / "data.yaml").write_text(
        "path: /elsewhere\ntrain: images/train\nnames: [kitten, pilot]\n"
    )
    return folder / "data.yaml"


def write_voc(folder, count, images="JPEGImages", labels="Annotations"):
    for kind in (images, labels):
        (folder / kind).mkdir(parents=True)
    for number, (image, objects) in enumerate(scenes(count)):
        image.save(folder / images / f"{number}.png")
        rows = "".join(
            f"<object><name>{CLASSES[c]}</name><bndbox><xmin>{x1 + 1}</xmin><ymin>{y1 + 1}</ymin>"
            f"<xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>"
            for c, x1, y1, x2, y2 in objects
        )
        (folder / labels / f"{number}.xml").write_text(f"<annotation>{rows}</annotation>")
    return folder
