"""DETR's decoder as a teacher of classes (Hinton et al., 2015).

It learnt from all of COCO. A label tells the voters about one class, and the teacher's soft
distribution about all of them, so a rare class learns from every object that resembles it.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from houghnet.models.ops.boxes import iou, take
from houghnet.training.losses.aligned import per_process

CELLS = 256
TEMPERATURE, LEAST_IOU = 2.5, 0.5


def distillation_loss(
    logits: Tensor, boxes: Tensor, query_logits: Tensor, query_boxes: Tensor, columns: Tensor
) -> Tensor:
    """The best of the cells' logits [B, cells, classes] learn from the queries that see the same
    boxes. `columns` [classes] are the classes' COCO ids."""
    with torch.no_grad():
        scores, cells = logits.amax(dim=2).sigmoid().topk(min(CELLS, logits.shape[1]))
        overlaps = iou(take(boxes, cells)[:, :, None], query_boxes[:, None])
        objectness = 1 - query_logits.softmax(dim=-1)[:, None, :, -1]
        trust, queries = (overlaps * (overlaps > LEAST_IOU) * objectness).max(dim=2)
        weights = trust * scores.sqrt()
    ours, theirs = (
        F.log_softmax(x / TEMPERATURE, dim=-1)
        for x in (take(logits, cells), take(query_logits[..., columns], queries))
    )
    errors = F.kl_div(ours, theirs, reduction="none", log_target=True).sum(dim=-1)
    return TEMPERATURE**2 * (errors * weights).sum() / per_process(weights)
