from typing import ClassVar

import numpy as np
import onnx
import pytest
import torch

from houghnet.export.graphs import Graph
from houghnet.export.importer import convert
from houghnet.export.presets import presets
from houghnet.export.tracing import to_onnx
from houghnet.inference.runtime.cpu import CpuSession
from houghnet.models.errors import ModelError
from houghnet.models.vote_field import BASE, LIGHT, TEMPORAL
from tests.export.authors import REFERENCE, noise, save, state_dict
from tests.servers import Server
from tests.support import ASTRONAUT, CAT, houghnet, needs_shared, thorough

LIGHT_MODEL, KITTI, VIDEO = (
    "ctdet_coco_resdcn101_light",
    "ddd_kitti_dla34",
    "vid_ilsvrc2015_resdcn101",
)
POSE, MASKS = "multi_pose_hm_hp_coco_dla34_1x", "ctseg_coco_resdcn101_light"
RECORDED = ["ctdet_coco_res101", LIGHT_MODEL, "ctdet_coco_hg104", MASKS, POSE, KITTI, VIDEO]
FRAMES = torch.tensor(
    np.concatenate([noise(n, (1, 3, 128, 128)) for n in ("input", "aux")])
).float()


class HeadMaps(Graph):
    """Each head's map for the first of two normalised frames, under the authors' name."""

    axes: ClassVar = {"frames": {}}

    def forward(self, frames):
        heads = self.network.last
        features, other = self.network.backbone.maps(frames)[-1].split(1)
        maps = {name: heads.regress(name, features) for name in heads.regressions}
        maps["hm"] = heads.presence.logits(heads.presence(features).votes)
        if heads.temporal:
            maps["hm"] = maps["hm"] + heads.motion(features, other[:, None]).votes
        if heads.joints:
            maps["hm_hp"] = heads.joints.logits(heads.joints(features).votes)
        return maps


def imported(name, folder, **changes):
    return convert(save(state_dict(name) | changes, folder / "file.pth"), presets()[name])


def assert_as_recorded(name, maps):
    recorded = np.load(REFERENCE / name / "outputs.npz")
    assert set(maps) == set(recorded)
    for head, ours in maps.items():
        ours = np.asarray(ours[:, [0, 1, 2, -1]] if ours.shape[1] > 8 else ours)
        assert np.abs(ours - recorded[head]).max() <= 2e-4 * np.abs(recorded[head]).max(), head


@needs_shared
@pytest.mark.parametrize("name", RECORDED)
@torch.no_grad()
def test_an_imported_model_gives_what_the_authors_code_gave(name, tmp_path):
    assert_as_recorded(name, HeadMaps(imported(name, tmp_path))(FRAMES))


@thorough
@needs_shared
@pytest.mark.parametrize("name", RECORDED)
@torch.no_grad()
def test_so_does_its_export(name, tmp_path):
    graph, file = HeadMaps(imported(name, tmp_path)).eval(), tmp_path / "maps.onnx"
    onnx.save(to_onnx(graph, {"frames": FRAMES}, list(graph(FRAMES))), file)
    maps = CpuSession(file, 2, 1)({"frames": FRAMES.numpy()})
    assert_as_recorded(name, {head: maps[head] for head in graph(FRAMES)})


@needs_shared
@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"hm.2.bias": torch.zeros(720)}, r"hm\.2\.bias has the shape \[720\], not \[27\]"),
        ({"hps.0.bias": torch.zeros(1)}, r"hps\.0\.bias has no place"),
        ({"dep.2.bias": torch.tensor([np.nan])}, r"dep\.2\.bias is not finite"),
        ({"deconv_filters.0.weight": torch.ones(9, 1, 17, 17)}, "weight is another vote field"),
    ],
)
def test_a_mismatch_names_the_key(changes, cause, tmp_path):
    with pytest.raises(ModelError, match=cause):
        imported(KITTI, tmp_path, **changes)


@needs_shared
@pytest.mark.parametrize(
    ("name", "key", "kernels", "shift"),
    [
        ("ctdet_coco_res101", "deconv_filters.0.weight", BASE.kernels(), 0),
        (KITTI, "voting_hm.deconv_filters.0.weight", np.tile(LIGHT.kernels(), (3, 1, 1)), 0),
        (
            VIDEO,
            "hough_voting.deconv_filters.0.weight",
            np.tile(np.concatenate([LIGHT.kernels(), TEMPORAL.kernels()]), (30, 1, 1)),
            0,
        ),
    ],
)
def test_a_stored_kernel_decides_the_shift(name, key, kernels, shift, tmp_path):
    network = imported(name, tmp_path, **{key: torch.from_numpy(kernels)[:, None]})
    assert network.card.architecture.field.shift == shift


def test_only_weights_are_loaded_and_a_missing_one_is_named(tmp_path):
    torch.save({"state_dict": {}, "options": pytest.approx(1)}, tmp_path / "code.pth")
    (tmp_path / "page.pth").write_text("<html>Quota exceeded</html>")
    for file in ("code.pth", "page.pth"):
        with pytest.raises(ModelError, match="not a PyTorch file that holds only weights"):
            convert(tmp_path / file, presets()[KITTI])
    with pytest.raises(ModelError, match=r"proj_1\.conv\.weight is missing"):
        convert(save({}, tmp_path / "empty.pth"), presets()[KITTI])


@thorough
@needs_shared
@pytest.mark.parametrize("name", RECORDED)
def test_from_the_file_to_vote_maps_in_two_commands(name, tmp_path):
    weights = state_dict(name)
    for key, value in weights.items():
        if key.startswith("wh.") and len(value) == 2:  # as they are, many sizes are negative
            value.fill_(10 * key.endswith("bias"))
    file = save(weights, tmp_path / "file.pth")
    done = houghnet("import", file, "--preset", name, "--out", tmp_path / "model")
    assert done.returncode == 0, done.stderr
    tasks = presets()[name].card.tasks
    options = {"tasks": ",".join(tasks), "camera": "700,0,200,0,700,150,0,0,1", "threshold": 0}
    with Server("--model", tmp_path / "model") as server:
        frames = {"reference": CAT.read_bytes(), "auxiliary": CAT.read_bytes()}
        replies = [
            server.detect(ASTRONAUT, **options),
            server.post("/video", params=options, files=frames),
        ]
        for reply in replies:
            best = reply.raise_for_status().json()["detections"][0]
            fields = {"masks": "mask", "keypoints": "keypoints", "boxes3d": "box3d"}
            assert {task for task, field in fields.items() if field in best} == set(tasks[1:])
            for joint in [{}] + [{"keypoint": "nose"}] * ("keypoints" in tasks):
                votes = server.get(best["votes_url"], params=joint | {"format": "json"}).json()
                total = votes["prior"] + sum(voter["vote"] for voter in votes["voters"])
                assert total == pytest.approx(votes["logit"], abs=1e-3, rel=1e-4)
                assert server.get(best["votes_url"], params=joint).content.startswith(b"\x89PNG")
