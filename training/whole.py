"""The families that train in one piece: the paper's networks, the hosts and the generators."""

import numpy as np
import torch
from PIL import Image

from houghnet.models.base import Tensors
from houghnet.models.checkpoint import load_checkpoint, save_checkpoint
from houghnet.models.generators import GeneratorNet
from houghnet.models.hosts.network import HostNet
from houghnet.models.paper import PaperNet
from houghnet.training.calibration import IMAGES, calibrate_backbone, save_calibration
from houghnet.training.finishing import publish
from houghnet.training.learners.generators import PairStage, halves
from houghnet.training.learners.hosts import HostLearner
from houghnet.training.learners.labels import WholeStage
from houghnet.training.learners.paper import PaperLearner
from houghnet.training.metrics import Scores
from houghnet.training.selection import fit_best
from houghnet.training.transfer import transfer_whole
from houghnet.training.validation import validate
from houghnet.training.views import View
from houghnet.training.workshop import Workshop

SHOWN_PAIRS = 8


def train_detector(shop: Workshop, network: PaperNet | HostNet) -> None:
    if shop.init:
        transfer_whole(load_checkpoint(shop.init), network)
    elif shop.recipe.pretrained:
        network.backbone.load_pretrained()

    def detect(view: View) -> Tensors:
        return network(torch.from_numpy(view.render())[None].to(shop.accelerator.device))

    def scores() -> Scores:
        return validate(network.card, shop.val, detect)

    learner = (
        PaperLearner(network, shop.recipe.objective)
        if isinstance(network, PaperNet)
        else HostLearner(network)
    )
    stage = WholeStage(learner, network.card, shop.epoch)
    last = fit_best(shop, "whole", stage, shop.recipe.whole, network, scores)
    if shop.accelerator.is_main_process:
        if network.backbone.quantisable:
            images = shop.rendered(IMAGES, "Calibrating")
            save_calibration(calibrate_backbone(network.backbone, images), shop.folder.folder)
        publish(shop, network, scores(), last)


def train_generator(shop: Workshop, network: GeneratorNet) -> None:
    if shop.init:
        transfer_whole(load_checkpoint(shop.init), network)
    shop.fit("whole", PairStage(network, shop.train.samples), shop.recipe.whole)
    if not shop.accelerator.is_main_process:
        return
    save_checkpoint(network, shop.folder.folder)
    columns = []
    for sample in shop.val.samples[:SHOWN_PAIRS]:
        labels, photo = halves(sample, network.card.size)
        with torch.no_grad():
            made = network(torch.from_numpy(labels)[None].to(shop.accelerator.device))["picture"]
        columns.append(np.vstack([labels, (127.5 * (made[0] + 1)).byte().cpu().numpy(), photo]))
    (report := shop.folder.folder / "report").mkdir(exist_ok=True)
    Image.fromarray(np.hstack(columns)).save(report / "samples.jpg", quality=92)
