"""Train a stage, and keep the weights that validate best."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save
from torch import nn

from houghnet.models.files import write_atomically
from houghnet.models.network import Network, Tensors
from houghnet.training.engine.history import History
from houghnet.training.engine.loop import Stage
from houghnet.training.evaluation.metrics import Scores
from houghnet.training.recipe import Schedule
from houghnet.training.trainer import Trainer

VALIDATIONS = 5


def fit_best(
    trainer: Trainer,
    name: str,
    stage: Stage[Any],
    schedule: Schedule,
    network: Network,
    validate: Callable[[], Scores],
) -> Tensors:
    """`stage` trains a part of `network`. Returns the last weights, where they are not the best."""
    best_file = trainer.folder.state / "best.safetensors"

    def judge(epoch: int, history: History) -> dict[str, float]:
        if (schedule.epochs - epoch - 1) % max(1, schedule.epochs // VALIDATIONS):
            return {}
        ap = validate().overall["ap"] or 0
        earlier = [v for e, v in history.curves.get("box AP", {}).items() if int(e) < epoch]
        if ap >= max(earlier, default=0):
            save_weights(stage.network, best_file)
        trainer.say(f"Epoch {epoch + 1} of {schedule.epochs}: box AP {ap:.3f}")
        return {"box AP": ap}

    if not schedule.epochs:
        return {}
    trainer.fit(name, stage, schedule, judge)
    frozen = {key for key, value in network.named_parameters() if not value.requires_grad}
    last = {key: value.clone() for key, value in network.state_dict().items() if key not in frozen}
    trainer.accelerator.wait_for_everyone()
    stage.network.load_state_dict(load_file(best_file))
    best = network.state_dict()
    return {key: value for key, value in last.items() if not value.equal(best[key])}


def save_weights(module: nn.Module, file: Path, prefix: str = "") -> None:
    weights = module.state_dict().items()
    own = {key: value.cpu().contiguous() for key, value in weights if key.startswith(prefix)}
    write_atomically(file, save(own))
