"""The paper's shape of head on the DETR trunk: one map at stride 16, decoded by its peaks."""

from collections.abc import Sequence

from torch import Tensor, nn

from houghnet.models.heads.dense import DenseHead, DenseMaps, gather_votes
from houghnet.models.heads.extents import STRIDE, GeometryHead
from houghnet.models.ops.boxes import iou, take
from houghnet.models.ops.decoding import Detections, box_voting, fast_nms, find_peaks
from houghnet.models.ops.layers import Upsample, conv, residuals
from houghnet.models.vote_field import VoteField


class Neck(nn.Module):
    """Merges three levels into one map at stride 16."""

    def __init__(self, channels: tuple[int, int, int], width: int) -> None:
        super().__init__()
        deep = width * 3 // 2
        self.fine = nn.Conv2d(channels[0], width, 2, stride=2)
        self.middle = conv(channels[1], width, 1)
        self.coarse = nn.Sequential(
            conv(channels[2], deep, 1), residuals(deep, 1, 2, 1), Upsample(deep, width)
        )
        self.merge = residuals(width, 1, 1)

    def forward(self, stride8: Tensor, stride16: Tensor, stride32: Tensor) -> Tensor:
        return self.merge(self.fine(stride8) + self.middle(stride16) + self.coarse(stride32))


class SingleLevelHead(DenseHead):
    """It has no objectness term."""

    strides = (STRIDE,)

    def __init__(
        self, channels: tuple[int, int, int], width: int, classes: int, field: VoteField
    ) -> None:
        super().__init__(width, classes, field)
        self.neck = Neck(channels, width)
        self.hidden = nn.Sequential(conv(width, width), nn.GELU())
        self.geometry = GeometryHead(channels[2], width)

    def forward(
        self, stride8: Tensor, stride16: Tensor, stride32: Tensor, voters: Sequence[Tensor] = ()
    ) -> DenseMaps:
        merged = self.neck(stride8, stride16, stride32)
        hidden, boxes = [self.hidden(merged)], self.geometry(stride32, merged)
        votes = gather_votes(self.voting, hidden, voters)
        # Zeros that depend on the input, as a CUDA graph cannot have a constant output.
        return DenseMaps(hidden, votes, 0 * boxes[..., 0].detach(), boxes)

    def decode(self, maps: DenseMaps, count: int) -> Detections:
        peaks = fast_nms(self._peaks(maps, count * 3 // 2)).best(count)
        logits = take(self.logits(maps).mT, peaks.labels)
        overlaps = iou(peaks.boxes[:, :, None], maps.boxes[:, None])
        return peaks._replace(boxes=box_voting(peaks.boxes, overlaps, logits, maps.boxes))

    def propose(self, maps: DenseMaps, count: int) -> Detections:
        return self.decode(maps, count).joined(self._peaks(maps, count, peaks=False)).best()

    def _peaks(self, maps: DenseMaps, count: int, peaks: bool = True) -> Detections:
        votes = maps.votes.mT.unflatten(2, maps.hidden[0].shape[2:])
        return find_peaks(votes, self.prior, maps.boxes, count, peaks)
