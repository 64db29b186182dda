"""The networks that train whole, from a recipe to a reply."""

import json
from collections import Counter

import numpy as np
import pytest
from PIL import Image
from rich.progress import Progress

from houghnet.export.bundling import export
from houghnet.inference import Detector
from houghnet.models.errors import DataError, ModelError
from houghnet.models.families.registry import build
from houghnet.models.spec.card import Card, Category, find_card
from houghnet.training.data.audit import Audit
from houghnet.training.data.dataset import Cuboid, Dataset, Instance, Sample
from houghnet.training.data.formats.coco import read_coco
from houghnet.training.data.sampling import choose
from houghnet.training.defaults import complete
from houghnet.training.pipeline import train
from houghnet.training.recipe import BUILT_IN, read_choices
from houghnet.training.trainer import Trainer
from tests.servers import Server
from tests.support import CAT, houghnet, slow, thorough
from tests.training.sets import scenes, write_coco

SMALL = "size = 160\nviews = 1\nwhole = {{ epochs = {}, batch_size = 4 }}\n[architecture]\n"
HOST = SMALL.format(20) + 'family = "host"\nwidth = 32\nlayers = 1\n'
HOSTS = {
    "mask-rcnn": 'detector = "faster-rcnn"\nmasks = true\nneck = "voting"',
    "yolov3": 'detector = "yolov3"\nuoi = { grouping = "greedy", loss = "l1" }',
    "deformable-detr": 'detector = "deformable-detr"\nuoi = { grouping = "soft" }',
    "classic": 'detector = "faster-rcnn"\nuoi = { method = "classic", loss = "alpha-iou" }',
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    write_coco(folder := tmp_path_factory.mktemp("data"), 4, "val", parts=True)
    return write_coco(folder, 8, parts=True)


def trained(data, run, recipe):
    (file := run.with_suffix(".toml")).write_text(recipe)
    train(Trainer(data, run, str(file), None, Progress(disable=True)))
    return max(json.loads((run / "curves" / "whole.json").read_text())["box AP"].values())


def card_of(**plan):
    categories = [Category(id=1, name="thing")]
    return Card(name="", architecture={"family": "paper"} | plan, categories=categories)


@slow
def test_the_papers_scalable_network_learns_three_tasks_and_its_votes_add_up(data, tmp_path):
    recipe = SMALL.format(50) + 'family = "paper"\npresence = "scalable"'
    (tmp_path / "recipe.toml").write_text(recipe)
    run = tmp_path / "run"
    done = houghnet("train", "--data", data, "--out", run, "--recipe", tmp_path / "recipe.toml")
    assert done.returncode == 0, done.stderr
    figures = json.loads((run / "report" / "metrics.json").read_text())
    assert figures["boxes"]["ap50"] > 0.5
    assert {"masks", "keypoints"} < figures.keys()  # whose AP on six objects is too noisy to test
    curves = json.loads((run / "curves" / "whole.json").read_text())
    for loss in ("mask loss", "joints loss", "guesses loss"):
        first, *_, last = curves[loss].values()
        assert last < first / 2, loss

    result = Detector(run)(data.parent / "val" / "0.png", threshold=0, tasks="keypoints")
    pilot = next(n for n, found in enumerate(result.detections) if found.keypoints)
    for votes in [*map(result.votes, range(len(result.detections))), result.votes(pilot, "bottom")]:
        total = votes.prior + sum(voter.vote for voter in votes.voters)
        assert total == pytest.approx(votes.logit, abs=1e-3)


def test_a_host_learns(data, tmp_path):
    assert trained(data, tmp_path / "run", HOST + HOSTS["mask-rcnn"]) > 0.3


@thorough
@pytest.mark.parametrize("host", HOSTS)
def test_a_host_learns_and_serves_with_parts_but_no_votes(data, tmp_path, host):
    assert trained(data, tmp_path / "run", HOST + HOSTS[host]) > 0.3
    with Server("--model", tmp_path / "run") as server:
        tasks = "masks" if host == "mask-rcnn" else "boxes"
        best = server.detect(data.parent / "val" / "0.png", tasks=tasks).json()["detections"][0]
        assert ("votes_url" in best, "mask" in best) == (False, host == "mask-rcnn")
        parts = server.get(f"/votes/{best['id']}", params={"view": "parts"})
        assert parts.status_code == (404 if host == "classic" else 200)


@thorough
@pytest.mark.parametrize(
    "plan",
    [
        'backbone = "dla34"',
        'backbone = "hourglass104"',
        'deformable = true\npresence = "dilated"',
        'backbone = "convnext_atto"\npresence = "plain"',
        'backbone = "mobilenetv3_small_100"\nfield = { radii = [2, 8], silent = 1 }',
    ],
)
def test_every_backbone_and_head_trains_and_exports(data, tmp_path, plan):
    recipe = "pretrained = false\n" + SMALL.format(5) + f'family = "paper"\nmasks = false\n{plan}'
    trained(data, tmp_path / "run", recipe)
    curve = json.loads((tmp_path / "run" / "curves" / "whole.json").read_text())["joints loss"]
    first, *_, last = curve.values()
    assert last < first
    bundle = export(tmp_path / "run", tmp_path / "bundle", "fp16")
    assert Detector(bundle.folder)(CAT, threshold=0).detections


@pytest.mark.parametrize(
    ("backbone", "cause"),
    [("resnet19", "timm has no model"), ("vit_tiny_patch16_224", "one size only")],
)
def test_a_backbone_that_cannot_work_is_refused(backbone, cause):
    with pytest.raises(ModelError, match=cause):
        build(card_of(backbone=backbone))


@pytest.mark.parametrize(
    "method", [pytest.param("pix2pix", marks=slow), pytest.param("cyclegan", marks=thorough)]
)
def test_a_generator_learns_to_invert_colours_and_predict_runs_it(tmp_path, method):
    (tmp_path / "pairs").mkdir()
    for number, (image, _) in enumerate(scenes(10)):
        labels = np.asarray(image.resize((64, 64)))
        photo = 255 - labels if method == "pix2pix" else labels // 2
        Image.fromarray(np.hstack([photo, labels])).save(tmp_path / "pairs" / f"{number}.png")
    Image.fromarray(labels).save(tmp_path / "labels.png")
    (recipe := tmp_path / "recipe.toml").write_text(
        'size = 64\nwhole = { epochs = 20, batch_size = 2, optimiser = "adam", momentum = 0.5 }\n'
        f'architecture = {{ family = "generator", method = "{method}", width = 8 }}'
    )
    run, out = tmp_path / "run", tmp_path / "out"
    done = houghnet("train", "--data", tmp_path / "pairs", "--out", run, "--recipe", recipe)
    assert done.returncode == 0, done.stderr
    assert (
        houghnet("predict", tmp_path / "labels.png", "--model", run, "--out", out).returncode == 0
    )
    made = np.asarray(Image.open(out / "drawn" / "labels.png.png"), float)
    assert np.abs(made - photo).mean() < np.abs(labels.astype(float) - photo).mean() * 0.75
    with pytest.raises(ModelError, match="makes photos"):
        Detector(run)


@pytest.mark.parametrize("name", sorted(file.stem for file in BUILT_IN.glob("*.toml")))
@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_built_in_recipe_is_valid_and_reads_back_as_written(name, on_gpu, tmp_path):
    cuboid, joints = Cuboid((0, 0, 9), (1, 1, 1), 0, 0), np.ones((1, 3), np.float32)
    thing = Instance(1, (0, 0, 9, 9), 81, False, [[0, 0, 9, 0, 9, 9]], joints, cuboid)
    data = Dataset((Category(id=1, name="thing"),), [Sample(1, CAT, 640, 480, [thing])])
    start, follows = None, {"coco-hybrid": ["coco"], "coco-votes": ["coco"]}
    for earlier in (follows | {"coco-uoi": ["coco", "coco-votes"]}).get(name, ()):
        start = complete(read_choices(earlier), data, "run", start, on_gpu=on_gpu).architecture
    recipe = complete(read_choices(name), data, "run", start, on_gpu=on_gpu)
    (tmp_path / "recipe.toml").write_bytes(recipe.to_bytes())
    assert (
        complete(read_choices(str(tmp_path / "recipe.toml")), data, "", start, on_gpu=not on_gpu)
        == recipe
    )


@pytest.mark.parametrize(
    ("choices", "cause"),
    [
        ({"boxes": {"epochs": 0}}, "no weights to keep"),
        ({"architecture": {"family": "paper"}, "boxes": {}}, r"has no \[boxes\], but whole"),
        ({"architecture": {"family": "paper"}, "whole": {"epochs": 0}}, "nothing would be trained"),
        ({"architecture": {"family": "yolo"}}, "family must be"),
    ],
)
def test_a_recipe_that_would_mislead_is_refused(data, choices, cause):
    with pytest.raises(DataError, match=cause):
        complete(choices, read_coco(data, Audit()), "run", None, on_gpu=False)


@pytest.mark.parametrize(
    ("choices", "on_gpu", "expected"),
    [
        ({}, False, (0, True, 0)),
        ({"minutes": 30}, False, (0.5, False, 0)),
        ({"boxes": {"epochs": 40}}, False, (0.5, False, 0)),
        ({}, True, (0.5, False, 32)),
        ({"boxes": {"epochs": 0}}, True, (0.5, False, 0)),
    ],
)
def test_the_defaults_follow_the_length_of_the_run_and_the_device(data, choices, on_gpu, expected):
    start = Card.read(find_card("coco-votes")).architecture
    recipe = complete(choices, read_coco(data, Audit()), "run", start, on_gpu=on_gpu)
    assert (recipe.mosaic, recipe.freeze_coarse, recipe.architecture.adapter_rank) == expected


def test_a_sample_keeps_the_proportions_better_than_chance():
    chance, categories = np.random.default_rng(0), [Category(id=i, name="") for i in range(8)]
    objects = ((chance.geometric(0.4, 5) % 8, chance.choice([9, 2e3, 2e4], 5)) for _ in range(600))
    samples = [
        Sample(
            number,
            CAT,
            1,
            1,
            [Instance(c, (0, 0, 1, 1), area) for c, area in zip(*own, strict=True)],
        )
        for number, own in enumerate(objects)
    ]

    def error(chosen):
        every, kept = (
            Counter((i.category_id, i.area) for n in own for i in samples[n].instances)
            for own in (range(600), chosen)
        )
        return sum(abs(kept[cell] - count / 5) for cell, count in every.items())

    chosen, _ = choose(Dataset(tuple(categories), samples), 120, 0)
    assert len(set(chosen)) == 120
    assert error(chosen) < min(error(chance.permutation(600)[:120]) for _ in range(20)) / 2


def test_a_sample_in_another_folder_finds_its_images_and_keeps_every_label(data, tmp_path):
    out = tmp_path / "subsets" / "small.json"
    assert houghnet("data", "sample", data, "--images", 3, "--out", out).returncode == 0
    whole, small = (read_coco(file, Audit()) for file in (data, out))
    assert [len(small.samples), small.tasks] == [3, whole.tasks]
    for sample in small.samples:
        assert sample.path.samefile(whole.samples[sample.id].path)
        assert len(sample.instances) == len(whole.samples[sample.id].instances)
    assert "exists" in houghnet("data", "sample", data, "--images", 2, "--out", out).stderr


@pytest.mark.parametrize(
    ("photo", "side", "on_gpu", "size"),
    [
        (384, 100, False, 384),
        (384, 30, False, 512),
        (384, 100, True, 512),
        (4000, 450, False, 640),
        (4000, 100, False, 800),
    ],
)
def test_a_cpu_trains_at_the_least_size_that_its_objects_allow(photo, side, on_gpu, size):
    thing = Instance(1, (0, 0, side, side), side**2, False)
    data = Dataset((Category(id=1, name="thing"),), [Sample(1, CAT, photo, photo // 2, [thing])])
    assert complete({}, data, "run", None, on_gpu=on_gpu).size == size
