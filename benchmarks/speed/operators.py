"""Voting and grouping on their own, and the paper's models against eager PyTorch."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import ClassVar

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from loky import cpu_count
from torch import Tensor, nn
from torchvision.ops import deform_conv2d

from benchmarks.common import milliseconds
from houghnet.export.bundling import export
from houghnet.export.graphs import Graph
from houghnet.export.presets import presets
from houghnet.export.tracing import to_onnx
from houghnet.inference import Detector
from houghnet.inference.preprocess.images import read
from houghnet.inference.runtime.cpu import CpuSession
from houghnet.models.backbones.deformable import DeformableConv
from houghnet.models.checkpoint import save_checkpoint
from houghnet.models.families.houghnet import HoughNet
from houghnet.models.heads.presence import PresenceHead
from houghnet.models.ops.boxes import around, take
from houghnet.models.ops.decoding import DETECTIONS, find_peaks
from houghnet.models.spec.architectures import UoiConfig
from houghnet.models.uoi import Proposals, group, union
from houghnet.models.vote_field import BASE, LIGHT
from houghnet.models.voting import Voting
from houghnet.training.calibration import calibrate_backbone, photos_in, save_calibration
from tests.support import COFFEE

Actions = dict[str, Callable[[], object]]


class _Function(Graph):
    axes: ClassVar = {"x": {}}

    def __init__(self, function: Callable[[Tensor], Tensor], owner: nn.Module) -> None:
        super().__init__(owner)
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


class _MapFunction(_Function):
    """Of any size, as in a bundle, so that nothing is worked out in advance."""

    axes: ClassVar = {"x": {2: "h", 3: "w"}}


def exported(
    function: Callable[[Tensor], Tensor], owner: nn.Module, x: Tensor
) -> Callable[[], object]:
    """As the CPU runtime runs it, and checked against PyTorch."""
    with TemporaryDirectory() as folder:
        file = Path(folder) / "graph.onnx"
        graph = (_MapFunction if x.dim() == 4 else _Function)(function, owner)
        onnx.save(to_onnx(graph.eval(), {"x": x}, ["y"]), file)
        run = partial(CpuSession(file, cpu_count(), 1), {"x": x.numpy()})
    np.testing.assert_allclose(run()["y"], function(x), atol=1e-2)
    return run


def race(actions: Actions, rounds: int) -> dict[str, float]:
    """Median milliseconds. The actions take turns, and each runs twice in its turn.

    The first run is not timed: it shares the cores with the last action's spinning threads.
    """

    def turn(action: Callable[[], object]) -> float:
        action()
        return milliseconds(action)

    times = [[turn(action) for action in actions.values()] for _ in range(rounds)]
    return dict(zip(actions, np.median(times, axis=0).tolist(), strict=True))


def as_in_the_paper(voting: Voting) -> Callable[[Tensor], Tensor]:
    """The 1x1 evidence convolution, then a transposed convolution with one group a class."""
    evidence, field = voting.evidence_weights(), voting.field
    kernels = torch.from_numpy(field.kernels()).repeat(len(evidence), 1, 1)[:, None]
    weights = evidence.flatten(0, 1)[..., None, None].contiguous()
    return lambda hidden: F.conv_transpose2d(
        F.conv2d(hidden, weights), kernels, padding=field.reach, groups=len(evidence)
    )


@torch.no_grad()
def voting(rounds: int = 7) -> None:
    """Evidence and voting at 128x128 with 64 channels, and the scalable head's at two sizes."""
    hidden = torch.rand(1, 64, 128, 128)
    for name, field in (("Light", LIGHT), ("Base", BASE)):
        ours = Voting(field, 64, 80)
        nn.init.normal_(ours.evidence.weight, std=0.1)
        theirs = as_in_the_paper(ours)
        torch.testing.assert_close(ours(hidden), theirs(hidden), atol=1e-3, rtol=0)
        ms = race({"ours": exported(ours, ours, hidden), "eager": partial(theirs, hidden)}, rounds)
        ratio = ms["eager"] / ms["ours"]
        print(f"{name}: {ms['ours']:.1f} ms against {ms['eager']:.0f} ms, {ratio:.0f}x")
    actions: Actions = {}
    for kind in ("scalable", "voting"):
        for classes in (80, 1000):
            head = PresenceHead(kind, LIGHT, (64, 64, classes), 8)
            nn.init.normal_(head.voting.evidence.weight, std=0.1)
            with_bias = F.pad(hidden, (0, 0, 0, 0, 0, 1), value=1)
            actions[f"{kind} head, {classes} classes: votes"] = exported(
                head.voting, head, with_bias
            )
            if head.mix:
                shared = torch.rand(1, 8, 128, 128)
                actions[f"{kind} head, {classes} classes: 3x3"] = exported(head.mix, head, shared)
    for name, ms in race(actions, 4 * rounds).items():
        print(f"{name:<40}{ms:6.1f} ms")


@torch.no_grad()
def grouping(count: int = 1000, rounds: int = 20) -> None:
    """Grouping and uniting `count` proposals, against a whole request to coco-uoi."""
    centres, sizes, moves = torch.rand(3, 1, count, 2, generator=torch.Generator().manual_seed(0))
    boxes, scores = around(400 * centres, 60 + 60 * sizes), torch.linspace(1, 0.01, count)[None]
    packed = torch.cat([scores[..., None], boxes, boxes + 4 * moves.repeat(1, 1, 2)], dim=-1)

    def unite(plan: UoiConfig, x: Tensor) -> Tensor:
        proposals = Proposals(x[..., 1:5], x[..., 5:], x[..., 0], (x[..., 1].abs() % 3).long())
        members = group(plan, proposals, DETECTIONS).members
        return union(take(proposals.regressed, members.flatten(1)).unflatten(1, (DETECTIONS, -1)))

    actions: Actions = {"request": partial(Detector("coco-uoi", "cpu"), COFFEE)}
    for name in ("cluster", "greedy", "soft"):
        actions[name] = exported(partial(unite, UoiConfig(grouping=name)), nn.Module(), packed)
    times = race(actions, rounds)
    for name, ms in times.items():
        print(f"{name:<10}{ms:6.1f} ms {ms / times['request']:6.1%}")


@torch.no_grad()
def paper(images: Path, rounds: int = 3) -> None:
    """The ResNet-101 models at 512x512, against the same weights in eager PyTorch.

    The weights are untrained, which changes no time. `images` are for int8's ranges.
    """
    pixels = np.resize(read(COFFEE).pixels, (500, 500, 3))
    for name, preset in (("Light", "ctdet_coco_resdcn101_light"), ("Base", "ctdet_coco_resdcn101")):
        torch.manual_seed(0)
        network = HoughNet(presets()[preset].card.model_copy(update={"sizes": (512,), "size": 512}))
        nn.init.normal_(network.eval().last.presence.voting.evidence.weight, std=0.1)
        actions: Actions = {}
        with TemporaryDirectory() as scratch:
            save_checkpoint(network, folder := Path(scratch))
            photos = list(photos_in(images, network.card))[:4]
            save_calibration(calibrate_backbone(network.backbone, photos), folder)
            for precision in ("fp32", "int8"):
                bundle = export(folder, folder / precision, precision, lambda _: None)
                actions[precision] = partial(Detector(bundle.folder, "cpu"), pixels)
                actions[precision]()  # reads the rest of the bundle while it is there
        actions["eager"] = partial(_eager(network), torch.zeros(1, 512, 512, 3, dtype=torch.uint8))
        times = race(actions, rounds)
        print(name, *(f"{k} {ms:.0f} ms ({times['eager'] / ms:.1f}x)" for k, ms in times.items()))


def _eager(network: HoughNet) -> Callable[[Tensor], object]:
    """With torchvision's deformable convolution, as the authors' would be."""

    def deform(layer: DeformableConv, x: Tensor) -> Tensor:
        offset, mask = layer.conv_offset_mask(x).split([18, 9], dim=1)
        return deform_conv2d(x, offset, layer.weight, layer.bias, padding=1, mask=mask.sigmoid())

    for layer in network.modules():
        if isinstance(layer, DeformableConv):
            layer.forward = partial(deform, layer)
    head = network.last.presence
    vote = as_in_the_paper(head.voting)

    def run(images: Tensor) -> object:
        features = network.backbone(images)[-1].contiguous()
        votes = vote(F.pad(F.relu(head.hidden(features)), (0, 0, 0, 0, 0, 1), value=1))
        return find_peaks(votes, head.prior, network.last.boxes(features), DETECTIONS)

    return run
