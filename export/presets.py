"""A card for each checkpoint that HoughNet's authors released, under its file's name."""

from typing import Any, NamedTuple

from houghnet.models.spec.architectures import PaperArchitecture
from houghnet.models.spec.card import Card, Category, find_card
from houghnet.models.spec.names import DEFAULT_MODEL
from houghnet.models.vote_field import BASE

COCO_COLOURS = {
    "mean": (0.40789654, 0.44719302, 0.47026115),
    "std": (0.28863828, 0.27408164, 0.27809835),
}
KITTI_CLASSES = "Pedestrian Car Cyclist"
VID_CLASSES = """airplane antelope bear bicycle bird bus car cattle dog domestic_cat elephant fox
giant_panda hamster horse lion lizard monkey motorcycle rabbit red_panda sheep snake squirrel tiger
train turtle watercraft whale zebra"""
KITTI_FOCAL = 721.5377 * 1280 / 1242
"""The usual KITTI camera's, at the width that the authors scale its images to."""


class Preset(NamedTuple):
    card: Card
    class_major: bool = False
    """The evidence's channels run through one class's regions, then the next class's."""


def presets() -> dict[str, Preset]:
    coco = Card.read(find_card(DEFAULT_MODEL))
    base = {"backbone": "resnet101", "field": BASE.model_copy(update={"shift": 1})}
    light = {"backbone": "resnet101", "deformable": True}
    hourglass = {"backbone": "hourglass104"}
    pose = {"backbone": "dla34", "keypoints": "voting"}
    kitti = {"backbone": "dla34", "boxes3d": True, "focal": KITTI_FOCAL}
    person = {"categories": coco.categories[:1], "skeleton": coco.skeleton}
    street = {"categories": _numbered(KITTI_CLASSES), "size": 1280, "threshold": 0.2}
    table: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
        "ctdet_coco_res101": (base, {}),
        "ctdet_coco_resdcn101": (base | light, {}),
        "ctdet_coco_resdcn101_light": (light, {}),
        "ctdet_coco_hg104_scratch": (hourglass, {"padding": 128}),
        "ctdet_coco_hg104_cornernet": (hourglass, {"padding": 128}),
        "ctdet_coco_hg104_extremenet": (hourglass, {"padding": 128}),
        "ctseg_coco_resdcn101_light": (light | {"masks": True}, {}),
        "ctseg_coco_resdcn101_baseline": (light | {"masks": True, "presence": "plain"}, {}),
        "multi_pose_hm_coco_dla34_1x": (pose | {"keypoints": "plain"}, person),
        "multi_pose_hp_coco_dla34_1x": (pose | {"presence": "plain"}, person),
        "multi_pose_hm_hp_coco_dla34_1x": (pose, person),
        "ddd_kitti_dla34": (kitti, street),
        "vid_ilsvrc2015_resdcn101": (
            light | {"temporal": True},
            {"categories": _numbered(VID_CLASSES)},
        ),
    }
    usual = {
        "description": "Trained by Samet, Hicsonmez and Akbas, whose terms apply.",
        "categories": coco.categories,
        "sizes": (384, 512, 640, 800, 1280),
        "padding": 32,
        "threshold": 0.3,
    }
    every = {}
    for name, (config, own) in table.items():
        colours = {} if config is kitti else COCO_COLOURS  # KITTI's are ImageNet's, though on BGR
        architecture = PaperArchitecture.model_validate(config | colours | {"bgr": True})
        card = Card.model_validate(usual | own | {"name": name, "architecture": architecture})
        every[name] = Preset(card, class_major=name.startswith("ctseg"))
    return every | {"ctdet_coco_hg104": every["ctdet_coco_hg104_scratch"]}


def _numbered(names: str) -> list[Category]:
    return [Category(id=number, name=name) for number, name in enumerate(names.split(), 1)]
