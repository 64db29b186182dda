"""After the heads have trained: fusion, thresholds, calibration and the checkpoints."""

import shutil
from collections.abc import Iterable

import torch
from safetensors.torch import save

from houghnet.inference.bundle import CALIBRATION
from houghnet.inference.images import read
from houghnet.models.card import TRAINING_IMAGES, Card, find_card
from houghnet.models.checkpoint import save_checkpoint
from houghnet.models.files import write_atomically
from houghnet.models.network import HoughNet
from houghnet.training.calibration import calibrate
from houghnet.training.data.fingerprints import fingerprint, read_table, to_table
from houghnet.training.run import LAST, UNFUSED_CARD
from houghnet.training.stages.base import Source
from houghnet.training.stages.boxes import objects_in
from houghnet.training.stages.fusion import fit_fusion
from houghnet.training.validation import dense_outputs, validate
from houghnet.training.views import View
from houghnet.training.workshop import Workshop

CALIBRATION_IMAGES = 32


def finish(
    shop: Workshop, network: HoughNet, source: Source, last: dict[str, torch.Tensor]
) -> None:
    """`network` holds the best weights, and `last` what the last checkpoint has in their place."""
    if network.fusion:
        views = [View(sample, network.card.size) for sample in shop.val.samples]
        outputs = shop.progress.track(
            dense_outputs(network, views, source), len(views), description="Fusion"
        )
        with torch.no_grad():
            candidates = [network.candidates(*own) for own in outputs]
        objects = [objects_in(view, network.card.categories) for view in views]
        fit_fusion(network.fusion, list(zip(candidates, objects, strict=True)))
    threshold = validate(network, shop.val, source, fused=True).best_threshold()
    network.card = network.card.model_copy(update={"threshold": threshold})
    shop.say(f"The best F1 on the validation split is at a threshold of {threshold}")

    out = shop.folder.folder
    if network.fusion:
        write_atomically(out / UNFUSED_CARD, _unfused(shop, network, source).to_bytes())
    calibration = calibrate(network.trunk, shop.rendered(CALIBRATION_IMAGES, "Calibrating"))
    write_atomically(out / CALIBRATION, save(calibration))
    write_atomically(out / TRAINING_IMAGES, to_table(_seen_images(shop)))
    save_checkpoint(network, out)
    network.load_state_dict(network.state_dict() | last)
    save_checkpoint(network, out / LAST)
    shutil.rmtree(shop.folder.cache, ignore_errors=True)


def _unfused(shop: Workshop, network: HoughNet, source: Source) -> Card:
    """The same weights are also a model of votes alone, with a threshold of its own."""
    card = network.card
    changes = {
        "name": card.name.removesuffix("-hybrid") + "-votes",
        "architecture": card.architecture.model_copy(update={"fusion": False}),
        "threshold": validate(network, shop.val, source, fused=False).best_threshold(),
    }
    return card.model_copy(update=changes)


def _seen_images(shop: Workshop) -> Iterable[tuple[str, ...]]:
    """The initial model's images too, as what it learnt from them carries over."""
    if shop.init:
        yield from read_table(find_card(shop.init).with_name(TRAINING_IMAGES))
    rows = [("train", s) for s in shop.train.samples] + [("val", s) for s in shop.val.samples]
    for split, sample in shop.progress.track(rows, description="Fingerprinting"):
        yield fingerprint(read(sample.path, 128).pixels), split, str(sample.id)
