"""What the union adds to the second stage, and its failure in crowds."""

from collections import defaultdict
from itertools import product
from pathlib import Path

import numpy as np
import torch

from benchmarks.common import load
from benchmarks.quality.intervals import gain, resampled_ap
from benchmarks.quality.video import labelled_frames
from houghnet.inference.forward_pass import ForwardPass
from houghnet.inference.preprocess.geometry import Resize, iou
from houghnet.inference.result import to_detection
from houghnet.models.backbones.trunk import LEVELS
from houghnet.models.checkpoint import load_checkpoint
from houghnet.models.ops.boxes import area
from houghnet.models.ops.decoding import DETECTIONS
from houghnet.models.spec.architectures import UoiConfig
from houghnet.models.uoi import ranked
from houghnet.models.uoi import union as unite
from houghnet.training.augment.views import View
from houghnet.training.data.dataset import Sample
from houghnet.training.evaluation.validation import as_input
from houghnet.training.losses.uoi import match_targets
from houghnet.training.tasks.uoi import partial
from houghnet.training.tasks.views import objects_in


@torch.no_grad()
def union(data: Path, model: str = "coco-uoi") -> None:
    """One trained stage unites 1 or 5 intersections, of its own proposals or of parts of them.

    A part has each side moved inwards by up to a quarter of the box, and parts are grouped as on
    the poster. Only the stage's own boxes are judged then, with no blend of the leader's.
    """
    network = load_checkpoint(model).to("cuda" if torch.cuda.is_available() else "cpu")
    dataset, stage, shipped = load(data), network.uoi, network.config.uoi
    found, ratios = defaultdict(dict), defaultdict(list)
    for sample in dataset.samples:
        view = View(sample, network.card.size)
        features, maps = network.dense_maps(as_input(network, [view.render()]))
        whole, objects = (
            network.dense.propose(maps, DETECTIONS),
            objects_in(view, network.card.categories),
        )
        cuts = torch.rand(whole.boxes.shape, generator=torch.Generator().manual_seed(sample.id)) / 4
        proposals = {
            "whole": whole,
            "partial": whole._replace(boxes=partial(whole.boxes, cuts.to(whole.boxes))),
        }
        for kind, top in product(proposals, (1, 5)):
            grouping = shipped if kind == "whole" else UoiConfig(overlap=0.4)
            stage.merger.config = config = grouping.model_copy(update={"top": top})
            output = stage(
                *(features[k] for k in LEVELS),
                maps.hidden[network.dense.strides.index(16)],
                proposals[kind],
                DETECTIONS,
            )
            scored = stage.arbiter(output.weigh())
            scored = scored if kind == "whole" else scored._replace(boxes=output.merged.boxes)
            arrays = {k: v.cpu().numpy() for k, v in ranked(config, output.merged, scored).items()}
            found[kind, top][sample.id] = [
                to_detection("", raw, network.card, (sample.width, sample.height))
                for raw in ForwardPass(view.fit, arrays).detections(0)
            ]
            united = unite(output.merged.parts)[0].cpu()
            matched = match_targets(united, objects)
            sure = (matched.overlaps > 0.3) & (scored.logits[0].cpu() > 0)
            ratios[kind, top] += (area(united) / area(matched.boxes))[sure].tolist()
    aps = {trial: resampled_ap(dataset, detections) for trial, detections in found.items()}
    for (kind, top), ap in aps.items():
        print(
            f"{kind} proposals, top {top}: AP {ap[0]:.2f}, against top 1 {gain(ap, aps[kind, 1])}."
            f" The union has {np.median(ratios[kind, top]):.3f} of its object's area"
        )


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
        features, maps = network.dense_maps(
            as_input(network, [fit_.apply(photos[sample.id].pixels)])
        )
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
