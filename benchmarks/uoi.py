"""Union-over-Intersections against the classic second stage, and its failure in crowds."""

import random
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from benchmarks.common import load
from benchmarks.intervals import gain, resampled_ap
from benchmarks.video import labelled_frames
from houghnet.inference.forward_pass import ForwardPass
from houghnet.inference.preprocess.geometry import Resize, iou
from houghnet.inference.result import to_detection
from houghnet.models.backbones.trunk import LEVELS
from houghnet.models.checkpoint import load_checkpoint
from houghnet.models.families.detr import DetrNet
from houghnet.models.heads.dense import DenseMaps
from houghnet.models.ops.boxes import sizes
from houghnet.models.ops.decoding import Detections, fast_nms
from houghnet.models.spec.architectures import DetrArchitecture, UoiConfig
from houghnet.models.uoi import weakened
from houghnet.training.augment.views import View, draw_view
from houghnet.training.data.dataset import Sample
from houghnet.training.engine.loop import fit
from houghnet.training.evaluation.metrics import score
from houghnet.training.evaluation.validation import detect_all
from houghnet.training.features import CachedFeatures, LiveFeatures
from houghnet.training.recipe import Schedule
from houghnet.training.tasks.uoi import UoiStage
from houghnet.training.trainer import make_accelerator

TRIALS = {
    "uoi": (UoiConfig(), 0),
    "classic": (UoiConfig(method="classic"), 0),
    "uoi, poor proposals": (UoiConfig(), 0.2),
    "classic, poor proposals": (UoiConfig(method="classic"), 0.2),
    "uoi, top 1": (UoiConfig(top=1), 0),
    "uoi, top 10": (UoiConfig(top=10), 0),
}
"""Each one's merging, and how far its proposals' sides are moved, as a share of their size."""


class Spoiled(DetrNet):
    spread = 0.0

    def propose(self, maps: DenseMaps, count: int) -> Detections:
        good = super().propose(maps, count)
        chance = torch.Generator().manual_seed(int(good.cells.sum()))
        noise = torch.randn(good.boxes.shape, generator=chance).clamp(-2, 2) * self.spread
        return good._replace(boxes=good.boxes + noise * sizes(good.boxes).repeat(1, 1, 2))


def uoi(train: Path, val: Path, cache: Path, images: int = 1000, seeds: str = "0,1,2") -> None:
    """Each second stage learns for one epoch on the same proposals of coco-votes, for each seed.

    Only its boxes are judged: the scores stay those of the votes.
    """
    base, accelerator, data = load_checkpoint("coco-votes"), make_accelerator(), load(val)
    live = LiveFeatures(load_checkpoint("coco-hybrid").trunk, accelerator)
    source = CachedFeatures(live, cache)
    samples = random.Random(0).sample(load(train).samples, images)
    views = [draw_view(sample, 1, (512, 640, 800), 0) for sample in samples]
    for name, (merging, spread) in TRIALS.items():
        aps = []
        for seed in map(int, seeds.split(",")):
            torch.manual_seed(seed)
            network = Spoiled(
                base.card.model_copy(update={"architecture": DetrArchitecture(uoi=merging)})
            )
            network.dense, network.spread = base.dense.to(memory_format=torch.channels_last), spread
            with TemporaryDirectory() as folder:
                fit(
                    UoiStage(network, lambda _: views, source, 0.1),
                    Schedule(epochs=1, learning_rate=2e-3),
                    accelerator,
                    state_file=Path(folder) / "state",
                    seed=seed,
                    on_step=lambda *_: None,
                    on_epoch=lambda _: None,
                )

            def detect(view: View, network: DetrNet = network) -> dict[str, torch.Tensor]:
                features = source([view])
                with accelerator.autocast():
                    maps = network.dense(*(features[level] for level in LEVELS))
                    output = network.run_second_stage(features, maps)
                leaders = weakened(output.merged, output.leaders)
                return fast_nms(leaders._replace(boxes=output.merged.boxes))._asdict()

            aps.append(
                100 * score(data, detect_all(base.card, data, detect), "boxes").overall["ap"]
            )
        print(f"{name:<24}AP {np.mean(aps):.2f}, by seed:", *np.round(aps, 2), flush=True)


@torch.no_grad()
def crowd(clip: Path, truth: Path, every: int = 5) -> None:
    """coco-uoi on a clip with MOT labels, with the poster's grouping and with ours."""
    network = load_checkpoint("coco-uoi")
    photos, data = labelled_frames(clip, truth, network.card.size, 0, every)
    ours = network.uoi.merger.config
    plans = {
        "the poster's": UoiConfig(agreement=0),
        "with agreement": UoiConfig(agreement=ours.agreement),
        "as shipped": ours,
    }
    found, counts = defaultdict(dict), defaultdict(lambda: np.zeros(4, int))
    for sample in data.samples:
        fit_ = Resize.plan(sample.width, sample.height, network.card.size)
        features = network.trunk(torch.from_numpy(fit_.apply(photos[sample.id].pixels))[None])
        maps = network.dense(*(features[level] for level in LEVELS))
        for name, network.uoi.merger.config in plans.items():
            look = ForwardPass(
                fit_, {k: v.numpy() for k, v in network.postprocess(features, maps).items()}
            )
            people = [finding for finding in look.detections(0) if finding.label == 0]
            limits = sample.width, sample.height
            found[name][sample.id] = [to_detection("", f, network.card, limits) for f in people]
            rows = [f.row for f in people if f.score >= network.card.threshold]
            counts[name] += _mergers(sample, look, rows)
    aps = {name: resampled_ap(data, own) for name, own in found.items()}
    for name, (merged, shown, hits, crowded) in counts.items():
        print(
            f"{name:<16}AP {aps[name][0]:.2f}. {merged} of {shown} detections unite two people."
            f" {hits} of the {crowded} people who overlap another are found"
        )
    print("as shipped, less the poster's:", gain(aps["as shipped"], aps["the poster's"]))


def _mergers(sample: Sample, look: ForwardPass, rows: list[int]) -> list[int]:
    people = np.reshape([instance.box for instance in sample.instances], (-1, 4))
    merged = 0
    for row in rows:
        overlap = iou(look.resize.boxes_to_original(look.outputs["parts"][0, row]), people)
        merged += len(set(overlap.argmax(axis=1)[overlap.max(axis=1) > 0.3])) > 1
    crowded = people[(iou(people, people) > 0.2).sum(axis=1) > 1]
    boxes = look.resize.boxes_to_original(look.outputs["boxes"][0, rows])
    overlap, hits = iou(crowded, boxes), 0
    while overlap.max(initial=0) >= 0.5:
        person, box = np.unravel_index(overlap.argmax(), overlap.shape)
        overlap[person], overlap[:, box], hits = 0, 0, hits + 1
    return [merged, len(rows), hits, len(crowded)]
