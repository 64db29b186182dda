"""The families that train in one piece: the paper's networks, the hosts and the generators."""

import numpy as np
import torch
from PIL import Image

from houghnet.models.checkpoint import load_checkpoint, save_checkpoint
from houghnet.models.families.generators import GeneratorNet
from houghnet.models.families.houghnet import HoughNet
from houghnet.models.families.uoi_hosts.network import HostNet
from houghnet.models.network import Tensors
from houghnet.training.augment.views import View
from houghnet.training.calibration import IMAGES, calibrate_backbone, save_calibration
from houghnet.training.engine.selection import fit_best
from houghnet.training.evaluation.metrics import Scores
from houghnet.training.evaluation.validation import validate
from houghnet.training.finishing import publish
from houghnet.training.tasks.generators import PairStage, halves
from houghnet.training.tasks.hosts import HostLearner
from houghnet.training.tasks.houghnet import PaperLearner
from houghnet.training.tasks.labels import WholeStage
from houghnet.training.trainer import Trainer
from houghnet.training.transfer import transfer_whole

SHOWN_PAIRS = 8


def train_detector(trainer: Trainer, network: HoughNet | HostNet) -> None:
    if trainer.init:
        transfer_whole(load_checkpoint(trainer.init), network)
    elif trainer.recipe.pretrained:
        network.backbone.load_pretrained()

    def detect(view: View) -> Tensors:
        return network(torch.from_numpy(view.render())[None].to(trainer.accelerator.device))

    def scores() -> Scores:
        return validate(network.card, trainer.val, detect)

    learner = (
        PaperLearner(network, trainer.recipe.objective)
        if isinstance(network, HoughNet)
        else HostLearner(network)
    )
    stage = WholeStage(learner, network.card, trainer.epoch)
    last = fit_best(trainer, "whole", stage, trainer.recipe.whole, network, scores)
    if trainer.accelerator.is_main_process:
        if network.backbone.quantisable:
            images = trainer.rendered(IMAGES, "Calibrating")
            save_calibration(calibrate_backbone(network.backbone, images), trainer.folder.folder)
        publish(trainer, network, scores(), last)


def train_generator(trainer: Trainer, network: GeneratorNet) -> None:
    if trainer.init:
        transfer_whole(load_checkpoint(trainer.init), network)
    trainer.fit("whole", PairStage(network, trainer.train.samples), trainer.recipe.whole)
    if not trainer.accelerator.is_main_process:
        return
    save_checkpoint(network, trainer.folder.folder)
    columns = []
    for sample in trainer.val.samples[:SHOWN_PAIRS]:
        labels, photo = halves(sample, network.card.size)
        with torch.no_grad():
            made = network(torch.from_numpy(labels)[None].to(trainer.accelerator.device))["picture"]
        columns.append(np.vstack([labels, (127.5 * (made[0] + 1)).byte().cpu().numpy(), photo]))
    (report := trainer.folder.folder / "report").mkdir(exist_ok=True)
    Image.fromarray(np.hstack(columns)).save(report / "samples.jpg", quality=92)
