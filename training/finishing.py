"""After the stages: the rescorer, the threshold, the ranges for INT8, and the checkpoints."""

from collections.abc import Iterable

import numpy as np
import torch
from accelerate.utils import send_to_device
from PIL import Image

from houghnet.inference.preprocess.images import read
from houghnet.models.checkpoint import save_checkpoint
from houghnet.models.families.detr import DetrNet
from houghnet.models.families.generators import GeneratorNet
from houghnet.models.families.houghnet import HoughNet
from houghnet.models.families.uoi_hosts.network import HostNet
from houghnet.models.files import write_atomically
from houghnet.models.network import Network
from houghnet.models.spec.card import TRAINING_IMAGES, find_card
from houghnet.training import background
from houghnet.training.augment.views import View
from houghnet.training.calibration import (
    IMAGES,
    calibrate_backbone,
    calibrate_detr,
    save_calibration,
)
from houghnet.training.data.fingerprints import fingerprint, read_table, to_table
from houghnet.training.engine.run import LAST
from houghnet.training.evaluation.validation import as_input, validate
from houghnet.training.rescoring import fit_rescorer
from houghnet.training.tasks.generators import halves
from houghnet.training.tasks.views import objects_in
from houghnet.training.trainer import Trainer, save_tensors

SHOWN_PAIRS = 8


def finish(trainer: Trainer, network: Network) -> None:
    """`network` holds the best weights."""
    out = trainer.run.folder
    if isinstance(network, GeneratorNet):
        save_checkpoint(network, out)
        _draw_samples(trainer, network)
        return
    if isinstance(network, DetrNet):
        _fit_rescorer(trainer, network)
        save_calibration(calibrate_detr(network, trainer.rendered(IMAGES, "Calibrating")), out)
        if trainer.recipe.keep_background:
            views = trainer.views(background.IMAGES, "Sampling the background")
            save_tensors(background.sample_background(network, views), out / background.BACKGROUND)
    elif isinstance(network, HoughNet | HostNet) and network.backbone.quantisable:
        images = trainer.rendered(IMAGES, "Calibrating")
        save_calibration(calibrate_backbone(network.backbone, images), out)
    threshold = validate(network, trainer.val, network).best_threshold()
    network.card = network.card.model_copy(update={"threshold": threshold})
    trainer.say(f"The best F1 on the validation split is at a threshold of {threshold}")
    write_atomically(out / TRAINING_IMAGES, to_table(dict.fromkeys(_seen_images(trainer))))
    save_checkpoint(network, out)
    network.load_state_dict(network.state_dict() | trainer.last)
    save_checkpoint(network, out / LAST)


def _fit_rescorer(trainer: Trainer, network: DetrNet) -> None:
    """On the CPU: the network is tiny, and matching goes image by image."""
    if not (rescorer := network.rescorer):
        return
    images = []
    for sample in trainer.progress.track(trainer.val.samples, description="Fitting the rescorer"):
        view = View(sample, network.card.size)
        with torch.no_grad():
            found = network.candidates(*network.dense_maps(as_input(network, [view.render()])))
        images.append((send_to_device(found, "cpu"), objects_in(view, network.card.categories)))
    fit_rescorer(rescorer.cpu().requires_grad_(True), images)
    rescorer.to(trainer.accelerator.device)


def _seen_images(trainer: Trainer) -> Iterable[tuple[str, ...]]:
    """The initial model's images too, as what it learnt from them carries over."""
    if trainer.init:
        yield from read_table(find_card(trainer.init).with_name(TRAINING_IMAGES))
    rows = [("train", s) for s in trainer.train.samples] + [("val", s) for s in trainer.val.samples]
    for split, sample in trainer.progress.track(rows, description="Fingerprinting"):
        yield fingerprint(read(sample.path, 128).pixels), split, str(sample.id)


@torch.no_grad()
def _draw_samples(trainer: Trainer, network: GeneratorNet) -> None:
    columns = []
    for sample in trainer.val.samples[:SHOWN_PAIRS]:
        labels, photo = halves(sample, network.card.size)
        made = network(as_input(network, [labels]))["picture"]
        columns.append(np.vstack([labels, (127.5 * (made[0] + 1)).byte().cpu().numpy(), photo]))
    (report := trainer.run.folder / "report").mkdir(exist_ok=True)
    Image.fromarray(np.hstack(columns)).save(report / "samples.jpg", quality=92)
