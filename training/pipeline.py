"""`houghnet train`: each family's stages. A run may be interrupted anywhere, and repeated."""

from functools import partial

import numpy as np
import torch
from safetensors.numpy import load_file as load_arrays
from safetensors.torch import load_file

from houghnet.models.checkpoint import load_checkpoint
from houghnet.models.errors import DataError
from houghnet.models.families.detr import DetrNet
from houghnet.models.families.generators import GeneratorNet
from houghnet.models.families.houghnet import HoughNet
from houghnet.models.families.registry import build
from houghnet.models.families.uoi_hosts.network import HostNet
from houghnet.models.spec.card import Card, find_card
from houghnet.training.augment.bank import ModelMasks
from houghnet.training.augment.model_masks import label_masks
from houghnet.training.background import BACKGROUND, Background
from houghnet.training.evaluation.validation import validate
from houghnet.training.finishing import finish
from houghnet.training.recipe import SIZES
from houghnet.training.reduction import fit_reduction
from houghnet.training.tasks.detection import DetectionTask
from houghnet.training.tasks.generators import GeneratorTask
from houghnet.training.tasks.hosts import HostTask
from houghnet.training.tasks.houghnet import HoughNetTask
from houghnet.training.tasks.mosaic import Shards
from houghnet.training.tasks.temporal import TemporalTask
from houghnet.training.tasks.uoi import UoiTask
from houghnet.training.trainer import Trainer, save_tensors
from houghnet.training.transfer import transfer, transfer_whole

REDUCTION_IMAGES = 128


def train(trainer: Trainer) -> None:
    recipe, config = trainer.recipe, trainer.recipe.architecture
    sizes = {recipe.size, *recipe.sizes}
    if config.family == "detr":
        sizes = {*SIZES, *(size for size in sizes if size <= recipe.size)}
    card = Card(
        name=recipe.name,
        description=recipe.description,
        architecture=config,
        categories=trainer.train.categories,
        skeleton=trainer.train.skeleton if "keypoints" in config.tasks else None,
        sizes=tuple(sorted(sizes)),
        size=recipe.size,
    )
    torch.manual_seed(recipe.seed)
    network = build(card).eval().to(trainer.accelerator.device)
    network.to(memory_format=torch.channels_last)
    if isinstance(network, DetrNet):
        _train_on_detr(trainer, network)
    else:
        assert isinstance(network, HoughNet | HostNet | GeneratorNet)
        _train_whole(trainer, network)
    # The other processes leave here, so none waits for the first against a collective's timeout.
    leads = trainer.accelerator.is_main_process
    trainer.accelerator.end_training()
    if leads:
        finish(trainer, network)
    network.cpu()
    torch.cuda.empty_cache()  # export and the report open a runtime of their own on the card


def _train_whole(trainer: Trainer, network: HoughNet | HostNet | GeneratorNet) -> None:
    if trainer.init:
        transfer_whole(load_checkpoint(trainer.init), network)
    elif trainer.recipe.pretrained and not isinstance(network, GeneratorNet):
        network.backbone.load_pretrained()
    inputs = trainer.train.samples, trainer.recipe, trainer.accelerator
    if isinstance(network, GeneratorNet):
        trainer.fit("whole", GeneratorTask(network, *inputs), trainer.recipe.whole)
        return
    task = (
        HoughNetTask(network, *inputs)
        if isinstance(network, HoughNet)
        else HostTask(network, *inputs)
    )
    scores = partial(validate, network, trainer.val, network, trainer.accelerator)
    trainer.fit("whole", task, trainer.recipe.whole, scores)


def _train_on_detr(trainer: Trainer, network: DetrNet) -> None:
    recipe, accelerator = trainer.recipe, trainer.accelerator
    background = None
    if trainer.init:
        background = _start_from(trainer.init, trainer, network)
    else:
        _start_afresh(trainer, network)
    shards = Shards(trainer.train.samples, network.card, _model_masks(trainer), accelerator.device)
    network.trunk.queries = bool(recipe.distillation) and network.config.frozen_trunk
    if (schedule := recipe.stages().get("boxes")) is not None:
        task = DetectionTask(network, shards, recipe, schedule, accelerator)
        task.background = background
        scores = partial(validate, network, trainer.val, task.detect, accelerator)
        trainer.fit("boxes", task.unfreeze(trunk=recipe.train_trunk), schedule, scores)
    network.trunk.queries = False  # the decoder teaches the later stages nothing
    if network.uoi and recipe.uoi.epochs:
        uoi = UoiTask(network, shards, recipe, recipe.uoi, accelerator)
        network.uoi.requires_grad_(True).arbiter.requires_grad_(False)
        trainer.fit("uoi", uoi, recipe.uoi)
    if network.temporal and recipe.temporal.epochs:
        temporal = TemporalTask(network, shards, recipe, recipe.temporal, accelerator)
        temporal.steps_per_epoch = -(-recipe.temporal_pairs // recipe.temporal.batch_size)
        network.temporal.requires_grad_(True).imitate(network.dense.voting)
        trainer.fit("temporal", temporal, recipe.temporal)
    network.trunk.queries = network.config.fusion


def _start_from(init: str, trainer: Trainer, network: DetrNet) -> Background | None:
    initial = load_checkpoint(init).to(trainer.accelerator.device)
    assert isinstance(initial, DetrNet)
    origins = transfer(initial, network, trainer.train.samples)
    if not trainer.recipe.boxes.epochs and None in origins:
        raise DataError(f"boxes.epochs is 0, but {init} does not know every class")
    trainer.say(
        f"Starting from {init}, which knows {len(origins) - origins.count(None)} of the classes"
    )
    for category, origin in zip(network.card.categories, origins, strict=True):
        alike = category.name if origin is None else initial.card.categories[origin].name
        if category.name.casefold() != alike.casefold():
            trainer.say(f"{category.name} starts from {alike}, which it resembles")
    file = find_card(init).with_name(BACKGROUND)
    return Background.read(file, origins, trainer.accelerator.device) if file.exists() else None


def _start_afresh(trainer: Trainer, network: DetrNet) -> None:
    file, trunk = trainer.run.state / "reduction.safetensors", network.trunk
    with trainer.accelerator.main_process_first():
        if not file.exists():
            fit_reduction(trunk, trainer.rendered(REDUCTION_IMAGES, "Fitting the reduction"))
            save_tensors({k: v for k, v in trunk.state_dict().items() if "reduce" in k}, file)
    trunk.load_state_dict(trunk.state_dict() | load_file(file))


def _model_masks(trainer: Trainer) -> ModelMasks:
    """Each process labels its share, once."""
    if not (model := trainer.recipe.mask_labeller):
        return {}
    accelerator, state = trainer.accelerator, trainer.run.state
    files = [
        state / f"masks-{i}-of-{accelerator.num_processes}"
        for i in range(accelerator.num_processes)
    ]
    if not (file := files[accelerator.process_index]).exists():
        wanted = [
            sample
            for sample in trainer.train.samples[accelerator.process_index :: len(files)]
            if any(instance.segmentation is None for instance in sample.instances)
        ]
        labelled = label_masks(wanted, model, accelerator.device)
        masks = trainer.progress.track(labelled, len(wanted), description="Labelling masks")
        with accelerator.autocast():
            save_tensors({key: torch.from_numpy(np.array(bits)) for key, bits in masks}, file)
    accelerator.wait_for_everyone()
    return {key: bits for file in files for key, bits in load_arrays(file).items()}
