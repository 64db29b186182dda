"""After the heads have trained: the arbiter, thresholds, calibration and the checkpoints."""

import shutil
from collections.abc import Iterable

import torch

from houghnet.inference.preprocess.images import read
from houghnet.models.checkpoint import save_checkpoint
from houghnet.models.families.detr import DetrNet
from houghnet.models.files import write_atomically
from houghnet.models.heads.rescorer import Candidates
from houghnet.models.network import Network, Tensors
from houghnet.models.spec.card import TRAINING_IMAGES, Card, find_card
from houghnet.training.augment.views import View
from houghnet.training.calibration import IMAGES, calibrate_detr, save_calibration
from houghnet.training.data.fingerprints import fingerprint, read_table, to_table
from houghnet.training.engine.run import LAST, UNFUSED_CARD
from houghnet.training.evaluation.metrics import Scores
from houghnet.training.evaluation.validation import dense_outputs, validate_dense
from houghnet.training.losses.targets import Objects
from houghnet.training.tasks.base import Source
from houghnet.training.tasks.boxes import objects_in
from houghnet.training.tasks.rescorer import fit_rescorer
from houghnet.training.trainer import Trainer


def finish(trainer: Trainer, network: DetrNet, source: Source, last: Tensors) -> None:
    out = trainer.folder.folder
    if network.arbiter:
        samples = trainer.progress.track(trainer.val.samples, description="Arbitrating")
        views = (View(sample, network.card.size) for sample in samples)
        fit_rescorer(network.arbiter, [_candidates(network, view, source) for view in views])
    if network.fusion:
        write_atomically(out / UNFUSED_CARD, _unfused(trainer, network, source).to_bytes())
    save_calibration(calibrate_detr(network, trainer.rendered(IMAGES, "Calibrating")), out)
    publish(trainer, network, validate_dense(network, trainer.val, source, alone=False), last)
    shutil.rmtree(trainer.folder.cache, ignore_errors=True)


def publish(trainer: Trainer, network: Network, scores: Scores, last: Tensors) -> None:
    """`network` holds the best weights, and `last` what the last checkpoint has in their place."""
    out, threshold = trainer.folder.folder, scores.best_threshold()
    network.card = network.card.model_copy(update={"threshold": threshold})
    trainer.say(f"The best F1 on the validation split is at a threshold of {threshold}")
    write_atomically(out / TRAINING_IMAGES, to_table(dict.fromkeys(_seen_images(trainer))))
    save_checkpoint(network, out)
    network.load_state_dict(network.state_dict() | last)
    save_checkpoint(network, out / LAST)


@torch.no_grad()
def _candidates(network: DetrNet, view: View, source: Source) -> tuple[Candidates, Objects]:
    candidates = network.candidates(*dense_outputs(network, view, source))
    return candidates, objects_in(view, network.card.categories)


def _unfused(trainer: Trainer, network: DetrNet, source: Source) -> Card:
    """The same weights are also a model of votes alone, with a threshold of its own."""
    card = network.card
    changes = {
        "name": card.name.removesuffix("-hybrid") + "-votes",
        "architecture": card.architecture.model_copy(update={"fusion": False}),
        "threshold": validate_dense(network, trainer.val, source, alone=True).best_threshold(),
    }
    return card.model_copy(update=changes)


def _seen_images(trainer: Trainer) -> Iterable[tuple[str, ...]]:
    """The initial model's images too, as what it learnt from them carries over."""
    if trainer.init:
        yield from read_table(find_card(trainer.init).with_name(TRAINING_IMAGES))
    rows = [("train", s) for s in trainer.train.samples] + [("val", s) for s in trainer.val.samples]
    for split, sample in trainer.progress.track(rows, description="Fingerprinting"):
        yield fingerprint(read(sample.path, 128).pixels), split, str(sample.id)
