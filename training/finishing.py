"""After the heads have trained: the arbiter, thresholds, calibration and the checkpoints."""

import shutil
from collections.abc import Iterable

import torch

from houghnet.inference.images import read
from houghnet.models.arbiter import Candidates
from houghnet.models.base import Network, Tensors
from houghnet.models.card import TRAINING_IMAGES, Card, find_card
from houghnet.models.checkpoint import save_checkpoint
from houghnet.models.files import write_atomically
from houghnet.models.network import HoughNet
from houghnet.training.calibration import IMAGES, calibrate_detr, save_calibration
from houghnet.training.data.fingerprints import fingerprint, read_table, to_table
from houghnet.training.metrics import Scores
from houghnet.training.run import LAST, UNFUSED_CARD
from houghnet.training.stages.arbiter import fit_arbiter
from houghnet.training.stages.base import Source
from houghnet.training.stages.boxes import objects_in
from houghnet.training.targets import Objects
from houghnet.training.validation import dense_outputs, validate_dense
from houghnet.training.views import View
from houghnet.training.workshop import Workshop


def finish(shop: Workshop, network: HoughNet, source: Source, last: Tensors) -> None:
    out = shop.folder.folder
    if network.arbiter:
        samples = shop.progress.track(shop.val.samples, description="Arbitrating")
        views = (View(sample, network.card.size) for sample in samples)
        fit_arbiter(network.arbiter, [_candidates(network, view, source) for view in views])
    if network.fusion:
        write_atomically(out / UNFUSED_CARD, _unfused(shop, network, source).to_bytes())
    save_calibration(calibrate_detr(network, shop.rendered(IMAGES, "Calibrating")), out)
    publish(shop, network, validate_dense(network, shop.val, source, alone=False), last)
    shutil.rmtree(shop.folder.cache, ignore_errors=True)


def publish(shop: Workshop, network: Network, scores: Scores, last: Tensors) -> None:
    """`network` holds the best weights, and `last` what the last checkpoint has in their place."""
    out, threshold = shop.folder.folder, scores.best_threshold()
    network.card = network.card.model_copy(update={"threshold": threshold})
    shop.say(f"The best F1 on the validation split is at a threshold of {threshold}")
    write_atomically(out / TRAINING_IMAGES, to_table(dict.fromkeys(_seen_images(shop))))
    save_checkpoint(network, out)
    network.load_state_dict(network.state_dict() | last)
    save_checkpoint(network, out / LAST)


@torch.no_grad()
def _candidates(network: HoughNet, view: View, source: Source) -> tuple[Candidates, Objects]:
    candidates = network.candidates(*dense_outputs(network, view, source))
    return candidates, objects_in(view, network.card.categories)


def _unfused(shop: Workshop, network: HoughNet, source: Source) -> Card:
    """The same weights are also a model of votes alone, with a threshold of its own."""
    card = network.card
    changes = {
        "name": card.name.removesuffix("-hybrid") + "-votes",
        "architecture": card.architecture.model_copy(update={"fusion": False}),
        "threshold": validate_dense(network, shop.val, source, alone=True).best_threshold(),
    }
    return card.model_copy(update=changes)


def _seen_images(shop: Workshop) -> Iterable[tuple[str, ...]]:
    """The initial model's images too, as what it learnt from them carries over."""
    if shop.init:
        yield from read_table(find_card(shop.init).with_name(TRAINING_IMAGES))
    rows = [("train", s) for s in shop.train.samples] + [("val", s) for s in shop.val.samples]
    for split, sample in shop.progress.track(rows, description="Fingerprinting"):
        yield fingerprint(read(sample.path, 128).pixels), split, str(sample.id)
