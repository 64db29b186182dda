"""`houghnet train`: one part after another. It may be interrupted anywhere, and repeated."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save
from torch import nn

from houghnet.models.card import Card
from houghnet.models.checkpoint import load_checkpoint
from houghnet.models.files import write_atomically
from houghnet.models.network import HoughNet
from houghnet.training.features import LiveFeatures
from houghnet.training.finishing import finish
from houghnet.training.history import History
from houghnet.training.recipe import SIZES
from houghnet.training.reduction import fit_reduction
from houghnet.training.stages.base import Source
from houghnet.training.stages.boxes import BoxStage
from houghnet.training.stages.end_to_end import EndToEndStage, Whole
from houghnet.training.stages.keypoints import KeypointStage
from houghnet.training.stages.masks import MaskStage
from houghnet.training.stages.temporal import TemporalStage, make_pairs
from houghnet.training.transfer import transfer
from houghnet.training.validation import validate
from houghnet.training.workshop import Workshop

VALIDATIONS = 5
REDUCTION_IMAGES = 128


def train(shop: Workshop) -> None:
    recipe, network = shop.recipe, _network(shop)
    last = _train_boxes(shop, network)
    source = shop.source(network)
    if network.masks:
        masks = MaskStage(network.masks, shop.epoch, source, recipe.masks.dropout)
        shop.fit("masks", masks, recipe.masks)
    if network.keypoints and (skeleton := network.card.skeleton):
        dropout = recipe.keypoints.dropout
        poses = KeypointStage(network.keypoints, shop.epoch, source, dropout, skeleton=skeleton)
        shop.fit("keypoints", poses, recipe.keypoints)
    if network.temporal:
        network.temporal.imitate(network.dense.voting)
        pairs = make_pairs(shop.views(0), recipe.temporal_pairs, recipe.seed)
        source = shop.source(network, [view for view, _ in pairs])
        shop.fit("temporal", TemporalStage(network, pairs, source), recipe.temporal)
    if shop.accelerator.is_main_process:
        finish(shop, network, source, last)
    shop.accelerator.end_training()


def _network(shop: Workshop) -> HoughNet:
    recipe = shop.recipe
    card = Card(
        name=recipe.name,
        description=recipe.description,
        architecture=recipe.architecture,
        categories=shop.train.categories,
        skeleton=shop.train.skeleton if recipe.architecture.keypoints else None,
        sizes=tuple(sorted({*SIZES, recipe.size})),
        size=recipe.size,
    )
    torch.manual_seed(recipe.seed)
    network = (
        HoughNet(card).eval().to(shop.accelerator.device).to(memory_format=torch.channels_last)
    )
    if shop.init:
        known = transfer(load_checkpoint(shop.init), network, shop.views(0))
        shop.say(f"Starting from {shop.init}, which knows {len(known)} of the classes")
        for name, alike in known.items():
            if name.casefold() != alike.casefold():
                shop.say(f"{name} starts from {alike}, which it resembles")
        return network
    file = shop.folder.state / "reduction.safetensors"
    with shop.accelerator.main_process_first():
        if not file.exists():
            fit_reduction(network.trunk, shop.rendered(REDUCTION_IMAGES, "Fitting the reduction"))
            _save_weights(network.trunk, file, "reduce")
    network.trunk.load_state_dict(network.trunk.state_dict() | load_file(file))
    return network


def _train_boxes(shop: Workshop, network: HoughNet) -> dict[str, torch.Tensor]:
    """Leave the weights that validate best in the network, and return the last ones."""
    recipe, best_file = shop.recipe, shop.folder.state / "best.safetensors"
    learner: nn.Module = network.dense
    if recipe.architecture.tuned_trunk:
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
    )

    def judge(epoch: int, history: History) -> dict[str, float]:
        if (recipe.boxes.epochs - epoch - 1) % max(1, recipe.boxes.epochs // VALIDATIONS):
            return {}
        ap = validate(network, shop.val, source, fused=False).overall["ap"] or 0
        earlier = [v for e, v in history.curves.get("box AP", {}).items() if int(e) < epoch]
        if ap >= max(earlier, default=0):
            _save_weights(learner, best_file)
        shop.say(f"Epoch {epoch + 1} of {recipe.boxes.epochs}: box AP {ap:.3f}")
        return {"box AP": ap}

    shop.fit("boxes", stage, recipe.boxes, judge)
    last = {key: value.clone() for key, value in network.state_dict().items()}
    shop.accelerator.wait_for_everyone()
    learner.load_state_dict(load_file(best_file))
    network.trunk.requires_grad_(False)
    return {key: value for key, value in last.items() if key.startswith(("trunk.", "dense."))}


def _save_weights(module: nn.Module, file: Path, prefix: str = "") -> None:
    weights = {
        k: v.cpu().contiguous() for k, v in module.state_dict().items() if k.startswith(prefix)
    }
    write_atomically(file, save(weights))
