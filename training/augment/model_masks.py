"""Model-labelled masks for the objects that have only a box, from SAM (Kirillov et al., 2023)."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from houghnet.inference.preprocess.geometry import PADDING, resize
from houghnet.inference.threads import threaded_map
from houghnet.models.ops.layers import Normalise
from houghnet.models.ops.roi_align import roi_align
from houghnet.training.augment.bank import MASK_SIDE
from houghnet.training.augment.views import read_sample
from houghnet.training.data.dataset import Sample

SIDE, BATCH_SIZE = 1024, 8
SMALL = 340
"""Four images that are no longer than this share a canvas."""


@torch.inference_mode()
def label_masks(
    samples: Sequence[Sample], model: str, device: torch.device
) -> Iterator[tuple[str, NDArray[np.uint8]]]:
    """The items of `ModelMasks`, prompted by each object's box."""
    from transformers import SamModel  # which takes seconds to import

    sam = SamModel.from_pretrained(model).to(device).eval()
    normalise = Normalise((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)).to(device)
    small = [s for s in samples if max(s.width, s.height) <= SMALL]
    groups = [small[start : start + 4] for start in range(0, len(small), 4)]
    groups += [[s] for s in samples if max(s.width, s.height) > SMALL]
    batches = [groups[start : start + BATCH_SIZE] for start in range(0, len(groups), BATCH_SIZE)]
    for batch, (canvases, prompts) in zip(batches, threaded_map(_draw, batches, 4), strict=True):
        with torch.autocast(device.type, torch.bfloat16):
            embeddings = sam.get_image_embeddings(normalise(canvases.to(device))).float()
        for group, embedding, boxes in zip(batch, embeddings, prompts, strict=True):
            boxes = boxes.to(device)
            logits = sam(
                image_embeddings=embedding[None], input_boxes=boxes[None], multimask_output=False
            ).pred_masks[0]
            masks = roi_align(logits, boxes[:, None], 4, (MASK_SIDE, MASK_SIDE))[:, 0, 0] > 0
            bits = np.packbits(masks.cpu(), axis=-1)
            ends = np.cumsum([len(sample.instances) for sample in group])
            yield from zip((str(s.id) for s in group), np.split(bits, ends), strict=False)


def _draw(groups: Sequence[Sequence[Sample]]) -> tuple[Tensor, list[Tensor]]:
    """A canvas for each group, and its boxes [N, 4]."""
    canvases, prompts = np.full((len(groups), SIDE, SIDE, 3), PADDING, np.uint8), []
    for canvas, group in zip(canvases, groups, strict=True):
        boxes, side = [], SIDE if len(group) == 1 else SIDE // 2
        for place, sample in enumerate(group):
            scale, x, y = (
                side / max(sample.width, sample.height),
                place % 2 * side,
                place // 2 * side,
            )
            width, height = (max(1, round(n * scale)) for n in (sample.width, sample.height))
            canvas[y : y + height, x : x + width] = resize(read_sample(sample, side), width, height)
            boxes += [np.multiply(i.box, scale) + np.tile((x, y), 2) for i in sample.instances]
        prompts.append(torch.tensor(np.array(boxes), dtype=torch.float32))
    return torch.from_numpy(canvases), prompts
