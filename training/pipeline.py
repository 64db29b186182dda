"""`houghnet train`: one part after another. It may be interrupted anywhere, and repeated."""

import torch
from safetensors.torch import load_file
from torch import nn

from houghnet.models.base import Tensors
from houghnet.models.card import Card
from houghnet.models.checkpoint import load_checkpoint
from houghnet.models.errors import DataError
from houghnet.models.families import build
from houghnet.models.generators import GeneratorNet
from houghnet.models.hosts.network import HostNet
from houghnet.models.network import HoughNet
from houghnet.models.paper import PaperNet
from houghnet.training.features import LiveFeatures
from houghnet.training.finishing import finish
from houghnet.training.recipe import SIZES
from houghnet.training.reduction import fit_reduction
from houghnet.training.selection import fit_best, save_weights
from houghnet.training.stages.base import Source
from houghnet.training.stages.boxes import BoxStage
from houghnet.training.stages.end_to_end import EndToEndStage, Whole
from houghnet.training.stages.keypoints import KeypointStage
from houghnet.training.stages.masks import MaskStage
from houghnet.training.stages.temporal import TemporalStage, make_pairs
from houghnet.training.stages.uoi import UoiStage
from houghnet.training.transfer import transfer
from houghnet.training.validation import validate_dense
from houghnet.training.whole import train_detector, train_generator
from houghnet.training.workshop import Workshop

REDUCTION_IMAGES = 128


def train(shop: Workshop) -> None:
    recipe, plan = shop.recipe, shop.recipe.architecture
    card = Card(
        name=recipe.name,
        description=recipe.description,
        architecture=plan,
        categories=shop.train.categories,
        skeleton=shop.train.skeleton if "keypoints" in plan.tasks else None,
        sizes=tuple(sorted({*(SIZES if plan.family == "detr" else recipe.sizes), recipe.size})),
        size=recipe.size,
    )
    torch.manual_seed(recipe.seed)
    network = build(card).eval().to(shop.accelerator.device).to(memory_format=torch.channels_last)
    match network:
        case HoughNet():
            _train_on_detr(shop, network)
        case PaperNet() | HostNet():
            train_detector(shop, network)
        case GeneratorNet():
            train_generator(shop, network)
    shop.accelerator.end_training()


def _train_on_detr(shop: Workshop, network: HoughNet) -> None:
    recipe = shop.recipe
    _start(shop, network)
    last = _train_boxes(shop, network)
    source = shop.source(network)
    if network.uoi:
        shop.fit("uoi", UoiStage(network, shop.epoch, source, recipe.uoi.dropout), recipe.uoi)
    if network.masks:
        masks = MaskStage(network.masks, shop.epoch, source, recipe.masks.dropout)
        shop.fit("masks", masks, recipe.masks)
    if network.keypoints and (skeleton := network.card.skeleton):
        dropout = recipe.keypoints.dropout
        poses = KeypointStage(network.keypoints, shop.epoch, source, dropout, skeleton=skeleton)
        shop.fit("keypoints", poses, recipe.keypoints)
    if network.temporal:
        network.temporal.imitate(network.dense.voting)
        pairs = make_pairs(shop.epoch(0), recipe.temporal_pairs, recipe.seed)
        source = shop.source(network, [view for view, _ in pairs])
        shop.fit("temporal", TemporalStage(network, pairs, source), recipe.temporal)
    if shop.accelerator.is_main_process:
        finish(shop, network, source, last)


def _start(shop: Workshop, network: HoughNet) -> None:
    if shop.init:
        initial = load_checkpoint(shop.init)
        assert isinstance(initial, HoughNet)
        known = transfer(initial, network, shop.views(0))
        if not shop.recipe.boxes.epochs and len(known) < len(network.card.categories):
            raise DataError(f"boxes.epochs is 0, but {shop.init} does not know every class")
        shop.say(f"Starting from {shop.init}, which knows {len(known)} of the classes")
        for name, alike in known.items():
            if name.casefold() != alike.casefold():
                shop.say(f"{name} starts from {alike}, which it resembles")
        return
    file = shop.folder.state / "reduction.safetensors"
    with shop.accelerator.main_process_first():
        if not file.exists():
            fit_reduction(network.trunk, shop.rendered(REDUCTION_IMAGES, "Fitting the reduction"))
            save_weights(network.trunk, file, "reduce")
    network.trunk.load_state_dict(network.trunk.state_dict() | load_file(file))


def _train_boxes(shop: Workshop, network: HoughNet) -> Tensors:
    recipe = shop.recipe
    learner: nn.Module = network.dense
    if network.plan.tuned_trunk:
        learner = Whole(network.trunk.unfreeze(), network.dense)
        kind: type[BoxStage] = EndToEndStage
        source: Source = LiveFeatures(network.trunk, shop.accelerator)
    else:
        kind, source = BoxStage, shop.source(network)
    stage = kind(
        learner,
        shop.epoch,
        source,
        recipe.boxes.dropout,
        whole=network,
        objective=recipe.objective,
        voter_dropout=recipe.voter_dropout,
    )
    last = fit_best(
        shop,
        "boxes",
        stage,
        recipe.boxes,
        network,
        lambda: validate_dense(network, shop.val, source, alone=True),
    )
    network.trunk.requires_grad_(False)
    return last
