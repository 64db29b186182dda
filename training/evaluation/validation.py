"""Box AP of a network that is still in torch, to choose checkpoints and the threshold."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from torch import Tensor

from houghnet.inference.forward_pass import ForwardPass
from houghnet.inference.preprocess.images import Pixels
from houghnet.inference.replies import Detection
from houghnet.inference.result import to_detection
from houghnet.inference.threads import threaded_map
from houghnet.models.network import Network, Tensors
from houghnet.models.ops.decoding import Detections
from houghnet.training.augment.views import View
from houghnet.training.data.dataset import Dataset, Sample
from houghnet.training.evaluation.metrics import Scores, score

BATCH_SIZE = {"cpu": 1, "cuda": 16}
Detect = Callable[[Tensor], Tensors]
"""Images to the main graph's outputs."""


def as_input(network: Network, images: Sequence[Pixels]) -> Tensor:
    return torch.from_numpy(np.stack(images)).to(next(network.parameters()).device)


@torch.no_grad()
def detect_all(
    network: Network, samples: Sequence[Sample], detect: Detect
) -> dict[int, list[Detection]]:
    """By sample id."""
    card, shapes, found = network.card, defaultdict(list), {}
    for sample in samples:
        view = View(sample, card.size)
        shapes[view.fit.canvas].append(view)
    size = BATCH_SIZE[next(network.parameters()).device.type]
    for views in shapes.values():
        for batch in (views[start : start + size] for start in range(0, len(views), size)):
            outputs = detect(as_input(network, list(threaded_map(View.render, batch, size))))
            arrays = {key: outputs[key].cpu().numpy() for key in Detections._fields}
            for row, view in enumerate(batch):
                rows = ForwardPass(view.fit, {k: v[row : row + 1] for k, v in arrays.items()})
                limits = view.sample.width, view.sample.height
                found[view.sample.id] = [
                    to_detection("", raw, card, limits) for raw in rows.detections(0)
                ]
    return found


def validate(
    network: Network, data: Dataset, detect: Detect, accelerator: Accelerator | None = None
) -> Scores:
    """With an `accelerator`, every process must call this, and each detects in its share."""
    if accelerator is None:
        return score(data, detect_all(network, data.samples, detect), "boxes")
    share = data.samples[accelerator.process_index :: accelerator.num_processes]
    found = gather_object(list(detect_all(network, share, detect).items()))
    return score(data, dict(found), "boxes")
