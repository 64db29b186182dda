"""Model-labelled masks for the objects that have only a box, from SAM 2 (Ravi et al., 2024)."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import batched, groupby, islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from houghnet.inference.preprocess.geometry import resize
from houghnet.inference.threads import threaded_map
from houghnet.models.ops.layers import Normalise
from houghnet.models.ops.roi_align import roi_align
from houghnet.training.augment.bank import MASK_SIDE
from houghnet.training.augment.views import read_sample
from houghnet.training.data.dataset import Sample

SIDES = {"cpu": 512, "cuda": 1024}
"""SAM 2 learnt at 1024. A CPU gives it a quarter of those pixels, to save time."""
BATCH_SIZES, BOXES_A_BATCH = {"cpu": 1, "cuda": 16}, 256


@torch.inference_mode()
def label_masks(
    samples: Sequence[Sample], model: str, device: torch.device
) -> Iterator[tuple[str, NDArray[np.uint8]]]:
    """The items of `ModelMasks`, prompted by each object's box."""
    from transformers import Sam2Config, Sam2Model  # which takes seconds to import

    side = SIDES[device.type]
    config: Any = Sam2Config.from_pretrained(model)
    config.prompt_encoder_config.image_size = side
    config.vision_config.backbone_feature_sizes = [[side // stride] * 2 for stride in (4, 8, 16)]
    sam = Sam2Model.from_pretrained(model, config=config).to(device).eval()
    normalise = Normalise((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)).to(device)
    samples, most = sorted(samples, key=_box_count), BATCH_SIZES[device.type]
    inputs = threaded_map(partial(_stretched, side=side), samples, 2 * most)
    for count, alike in groupby(samples, _box_count):
        for batch in batched(alike, min(most, -(-BOXES_A_BATCH // count)), strict=False):
            columns = zip(*islice(inputs, len(batch)), strict=True)
            images, boxes = (torch.stack(column).to(device) for column in columns)
            logits = sam(normalise(images), input_boxes=boxes, multimask_output=False).pred_masks
            with torch.autocast(device.type, enabled=False):
                masks = roi_align(logits.float(), boxes[:, :, None], 4, (MASK_SIDE, MASK_SIDE))
            packed = np.packbits((masks[:, :, 0, 0] > 0).cpu(), axis=-1)
            yield from zip((str(sample.id) for sample in batch), packed, strict=True)


def _box_count(sample: Sample) -> int:
    return len(sample.instances)


def _stretched(sample: Sample, side: int) -> tuple[Tensor, Tensor]:
    """The image as a square, as SAM 2 takes it, and its boxes [N, 4]."""
    scale = side / torch.tensor([sample.width, sample.height]).tile(2)
    boxes = torch.tensor([instance.box for instance in sample.instances]) * scale
    return torch.tensor(resize(read_sample(sample, side), side, side)), boxes
