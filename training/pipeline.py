"""`houghnet train`: one part after another. It may be interrupted anywhere, and repeated."""

import torch
from safetensors.torch import load_file
from torch import nn

from houghnet.models.checkpoint import load_checkpoint
from houghnet.models.errors import DataError
from houghnet.models.families.detr import DetrNet
from houghnet.models.families.generators import GeneratorNet
from houghnet.models.families.houghnet import HoughNet
from houghnet.models.families.registry import build
from houghnet.models.families.uoi_hosts.network import HostNet
from houghnet.models.network import Tensors
from houghnet.models.spec.card import Card
from houghnet.training.engine.selection import fit_best, save_weights
from houghnet.training.evaluation.validation import validate_dense
from houghnet.training.features import LiveFeatures
from houghnet.training.finishing import finish
from houghnet.training.recipe import SIZES
from houghnet.training.reduction import fit_reduction
from houghnet.training.tasks.base import Source
from houghnet.training.tasks.boxes import BoxStage
from houghnet.training.tasks.end_to_end import EndToEndStage, Whole
from houghnet.training.tasks.keypoints import KeypointStage
from houghnet.training.tasks.masks import MaskStage
from houghnet.training.tasks.temporal import TemporalStage, make_pairs
from houghnet.training.tasks.uoi import UoiStage
from houghnet.training.trainer import Trainer
from houghnet.training.transfer import transfer
from houghnet.training.whole import train_detector, train_generator

REDUCTION_IMAGES = 128


def train(trainer: Trainer) -> None:
    recipe, config = trainer.recipe, trainer.recipe.architecture
    card = Card(
        name=recipe.name,
        description=recipe.description,
        architecture=config,
        categories=trainer.train.categories,
        skeleton=trainer.train.skeleton if "keypoints" in config.tasks else None,
        sizes=tuple(sorted({*(SIZES if config.family == "detr" else recipe.sizes), recipe.size})),
        size=recipe.size,
    )
    torch.manual_seed(recipe.seed)
    network = (
        build(card).eval().to(trainer.accelerator.device).to(memory_format=torch.channels_last)
    )
    match network:
        case DetrNet():
            _train_on_detr(trainer, network)
        case HoughNet() | HostNet():
            train_detector(trainer, network)
        case GeneratorNet():
            train_generator(trainer, network)
    trainer.accelerator.end_training()


def _train_on_detr(trainer: Trainer, network: DetrNet) -> None:
    recipe = trainer.recipe
    _start(trainer, network)
    last = _train_boxes(trainer, network)
    source = trainer.source(network)
    if network.uoi:
        trainer.fit("uoi", UoiStage(network, trainer.epoch, source, recipe.uoi.dropout), recipe.uoi)
    if network.masks:
        masks = MaskStage(network.masks, trainer.epoch, source, recipe.masks.dropout)
        trainer.fit("masks", masks, recipe.masks)
    if network.keypoints and (skeleton := network.card.skeleton):
        dropout = recipe.keypoints.dropout
        poses = KeypointStage(network.keypoints, trainer.epoch, source, dropout, skeleton=skeleton)
        trainer.fit("keypoints", poses, recipe.keypoints)
    if network.temporal:
        network.temporal.imitate(network.dense.voting)
        pairs = make_pairs(trainer.epoch(0), recipe.temporal_pairs, recipe.seed)
        source = trainer.source(network, [view for view, _ in pairs])
        trainer.fit("temporal", TemporalStage(network, pairs, source), recipe.temporal)
    if trainer.accelerator.is_main_process:
        finish(trainer, network, source, last)


def _start(trainer: Trainer, network: DetrNet) -> None:
    if trainer.init:
        initial = load_checkpoint(trainer.init)
        assert isinstance(initial, DetrNet)
        known = transfer(initial, network, trainer.views(0))
        if not trainer.recipe.boxes.epochs and len(known) < len(network.card.categories):
            raise DataError(f"boxes.epochs is 0, but {trainer.init} does not know every class")
        trainer.say(f"Starting from {trainer.init}, which knows {len(known)} of the classes")
        for name, alike in known.items():
            if name.casefold() != alike.casefold():
                trainer.say(f"{name} starts from {alike}, which it resembles")
        return
    file = trainer.folder.state / "reduction.safetensors"
    with trainer.accelerator.main_process_first():
        if not file.exists():
            fit_reduction(
                network.trunk, trainer.rendered(REDUCTION_IMAGES, "Fitting the reduction")
            )
            save_weights(network.trunk, file, "reduce")
    network.trunk.load_state_dict(network.trunk.state_dict() | load_file(file))


def _train_boxes(trainer: Trainer, network: DetrNet) -> Tensors:
    recipe = trainer.recipe
    learner: nn.Module = network.dense
    if network.config.tuned_trunk:
        learner = Whole(network.trunk.unfreeze(), network.dense)
        kind: type[BoxStage] = EndToEndStage
        source: Source = LiveFeatures(network.trunk, trainer.accelerator)
    else:
        kind, source = BoxStage, trainer.source(network)
    stage = kind(
        learner,
        trainer.epoch,
        source,
        recipe.boxes.dropout,
        whole=network,
        objective=recipe.objective,
        voter_dropout=recipe.voter_dropout,
    )
    last = fit_best(
        trainer,
        "boxes",
        stage,
        recipe.boxes,
        network,
        lambda: validate_dense(network, trainer.val, source, alone=True),
    )
    network.trunk.requires_grad_(False)
    return last
