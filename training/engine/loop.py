"""The one training loop: deterministic, resumable, and the same on any number of processes."""

import io
import math
import random
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.utils import send_to_device
from timm.optim.muon import Muon
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from houghnet.inference.threads import threaded_map
from houghnet.models.errors import DataError
from houghnet.models.files import write_atomically
from houghnet.training.losses.dense import Losses
from houghnet.training.recipe import Schedule

Item = TypeVar("Item")
SAVE_EVERY_SECONDS = 60
GPU_LOADERS = 8
TRUNK_RATE, BACKBONE_RATE = 0.02, 0.25


class Stage(ABC, Generic[Item]):
    """One network and what it learns from."""

    network: nn.Module
    leaves_out = False
    """Whether a step may leave some of the network's parameters unused."""

    @abstractmethod
    def items(self, epoch: int) -> Sequence[Item]: ...

    @abstractmethod
    def count(self, item: Item) -> int:
        """The labelled things in an item. Losses are divided by the batch's total."""

    @abstractmethod
    def load(self, items: Sequence[Item], seeds: Sequence[int]) -> tuple[Sequence[Tensor], Any]:
        """The network's inputs and the targets. All chance must come from each item's seed."""

    @abstractmethod
    def losses(self, outputs: Any, targets: Any) -> Losses:
        """Sums over the batch."""

    def shape(self, item: Item) -> Hashable:
        """Only items of one shape share a batch."""
        return None


def plan_epoch(
    stage: Stage[Item], epoch: int, size: int, seed: int
) -> list[list[tuple[Item, int]]]:
    """Shuffled batches of (item, its seed)."""
    rng = random.Random(f"{seed} {epoch}")
    items = list(stage.items(epoch))
    rng.shuffle(items)
    groups = defaultdict(list)
    for item in items:
        groups[stage.shape(item)].append((item, rng.getrandbits(63)))
    batches = [group[i : i + size] for group in groups.values() for i in range(0, len(group), size)]
    rng.shuffle(batches)
    return batches


def rate(schedule: Schedule, epoch: int, progress: float) -> float:
    """In steps, or else a short warm-up, a plateau, then a straight line to zero."""
    if schedule.drops:
        return schedule.learning_rate / 10 ** sum(epoch >= drop for drop in schedule.drops)
    return schedule.learning_rate * min(progress / 0.03, 1, (1 - progress) / 0.6)


def fit(
    stage: Stage[Item],
    schedule: Schedule,
    accelerator: Accelerator,
    *,
    state_file: Path,
    seed: int,
    on_step: Callable[[int, int, dict[str, float]], None],
    on_epoch: Callable[[int], None],
) -> None:
    """Train, from `state_file` if it exists, and leave the averaged weights in the network.

    `on_step` gets the step, the total and the losses. During `on_epoch` the network holds the
    averaged weights.
    """
    network = stage.network.to(accelerator.device).to(memory_format=torch.channels_last)
    averaged = deepcopy(network).eval()
    optimizer = _optimizer(network, schedule)
    step = 0
    if state_file.exists():
        state = torch.load(state_file, map_location=accelerator.device, weights_only=True)
        network.load_state_dict(state["network"])
        averaged.load_state_dict(state["averaged"])
        optimizer.load_state_dict(state["optimizer"])
        step = state["step"]

    def save() -> None:
        # Batch norms keep running means of their own, which the averaged weights take as they are.
        averaged.load_state_dict(network.state_dict() | dict(averaged.named_parameters()))
        parts: dict[str, Any] = {"network": network, "averaged": averaged, "optimizer": optimizer}
        buffer = io.BytesIO()
        torch.save(
            {name: part.state_dict() for name, part in parts.items()} | {"step": step}, buffer
        )
        if accelerator.is_main_process:
            write_atomically(state_file, buffer.getvalue())

    def config(epoch: int) -> list[list[tuple[Item, int]]]:
        return plan_epoch(stage, epoch, schedule.batch_size, seed)

    lengths = [len(config(epoch)) for epoch in range(schedule.epochs)]
    total, saved_at = sum(lengths), time.monotonic()
    load = partial(_load, stage, accelerator)
    loaders = 1 if accelerator.device.type == "cpu" else GPU_LOADERS
    accelerator.ddp_handler = DistributedDataParallelKwargs(find_unused_parameters=stage.leaves_out)
    parallel = accelerator.prepare_model(network.train())
    for epoch in range(schedule.epochs):
        first = sum(lengths[:epoch])
        if step >= first + lengths[epoch]:
            continue
        for inputs, targets, weight in threaded_map(load, config(epoch)[step - first :], loaders):
            if time.monotonic() - saved_at > SAVE_EVERY_SECONDS:
                save()
                saved_at = time.monotonic()
            for group in optimizer.param_groups:
                group["lr"] = group["scale"] * rate(schedule, epoch, (step + 0.5) / total)
            losses = stage.losses(parallel(*inputs), targets)
            accelerator.backward(weight * sum(losses.values()))
            if not math.isfinite(nn.utils.clip_grad_norm_(network.parameters(), 5.0)):
                raise DataError(f"the loss diverged at step {step}: lower learning_rate")
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            average = get_ema_multi_avg_fn(1 - 1 / (1 + 0.05 * step))  # over the last twentieth
            average(list(averaged.parameters()), list(network.parameters()), None)
            on_step(step, total, {name: weight * loss.item() for name, loss in losses.items()})
        _swap(network, averaged)
        network.eval()
        on_epoch(epoch)
        network.train()
        _swap(network, averaged)
        save()
    accelerator.unwrap_model(parallel, keep_fp32_wrapper=False)
    network.load_state_dict(averaged.state_dict())
    network.eval()


def _load(
    stage: Stage[Item], accelerator: Accelerator, batch: list[tuple[Item, int]]
) -> tuple[Sequence[Any], Any, float]:
    """This process's share of a batch: inputs, targets, and the weight of its summed losses."""
    share = batch[accelerator.process_index :: accelerator.num_processes]
    # Processes average their gradients. One with no share must still take part, at no weight.
    things = max(sum(stage.count(item) for item, _ in batch), len(batch))
    weight = bool(share) * accelerator.num_processes / things
    items, seeds = zip(*(share or batch[:1]), strict=True)
    inputs, targets = send_to_device(stage.load(items, seeds), accelerator.device)
    return inputs, targets, weight


@torch.no_grad()
def _swap(a: nn.Module, b: nn.Module) -> None:
    for ours, theirs in zip(a.parameters(), b.parameters(), strict=True):
        kept = ours.clone()
        ours.copy_(theirs)
        theirs.copy_(kept)


def _optimizer(network: nn.Module, schedule: Schedule) -> torch.optim.Optimizer:
    if schedule.optimiser == "muon":
        return Muon(_groups(network, schedule), nesterov=True, normalize_spatial=False)
    learning = [parameter for parameter in network.parameters() if parameter.requires_grad]
    group = {"params": learning, "scale": 1, "weight_decay": schedule.weight_decay}
    return torch.optim.AdamW([group], betas=(schedule.momentum, 0.999))


def _groups(network: nn.Module, schedule: Schedule) -> list[dict[str, Any]]:
    """Muon for matrices, and its AdamW for the rest. `scale` multiplies the learning rate."""
    inner, vectors, groups = [], [], []
    for name, parameter in network.named_parameters():
        if not parameter.requires_grad:
            continue
        if name.startswith("trunk."):
            groups.append({"params": [parameter], "use_fallback": True, "scale": TRUNK_RATE})
        elif "backbone.body." in name:
            groups.append({"params": [parameter], "use_fallback": True, "scale": BACKBONE_RATE})
        elif parameter.dim() < 2:
            vectors.append(parameter)
        elif len(parameter) >= 16:
            inner.append(parameter)
        else:  # Adam moves all of an output's weights at once, so a wide one needs small steps
            scale = min(1, 64 / parameter[0].numel()) if len(parameter) > 1 else 1
            groups.append({"params": [parameter], "use_fallback": True, "scale": scale})
    return [
        {"params": inner, "weight_decay": schedule.weight_decay, "scale": 1},
        {"params": vectors, "use_fallback": True, "scale": 1},
        *groups,
    ]
