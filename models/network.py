"""The whole detector, as its card describes it."""

from torch import Tensor, nn

from houghnet.models.boxes import iou, take
from houghnet.models.card import Card
from houghnet.models.dense import DenseHead
from houghnet.models.fusion import PEAKS, Candidates, Fusion
from houghnet.models.keypoints import BottomUpKeypoints, JointHead, RegionKeypoints
from houghnet.models.masks import PrototypeMasks, RegionMasks
from houghnet.models.peaks import DETECTIONS, Detections, consensus, drop_duplicates, find_peaks
from houghnet.models.temporal import TemporalHead
from houghnet.models.trunk import DetrTrunk


class HoughNet(nn.Module):
    """Holds the parts. They train one at a time, and export composes them into graphs."""

    def __init__(self, card: Card) -> None:
        super().__init__()
        self.card = card
        plan, classes = card.architecture, len(card.categories)
        self.trunk = DetrTrunk(queries=plan.fusion)
        channels = self.trunk.channels
        self.dense = DenseHead(channels, plan.width, classes, plan.field)
        self.fusion = Fusion([c.id for c in card.categories]) if plan.fusion else None
        self.temporal = TemporalHead(plan.width, classes) if plan.temporal else None
        self.masks: nn.Module | None = None
        self.keypoints: JointHead | None = None
        if plan.masks:
            self.masks = (RegionMasks if plan.masks == "region" else PrototypeMasks)(channels)
        if plan.keypoints and card.skeleton:
            head = RegionKeypoints if plan.keypoints == "region" else BottomUpKeypoints
            self.keypoints = head(channels, len(card.skeleton.joints))

    def detect(self, votes: Tensor, boxes: Tensor, *queries: Tensor) -> Detections:
        """Decode the dense votes and boxes, fused with the queries' logits and boxes if given."""
        if self.fusion is None or not queries:
            return self._peaks(votes, boxes, DETECTIONS)
        fused: Detections = self.fusion(self.candidates(votes, boxes, *queries))
        return fused.best(DETECTIONS)

    def candidates(self, votes: Tensor, boxes: Tensor, *queries: Tensor) -> Candidates:
        assert self.fusion is not None
        query_logits, query_boxes = queries
        peaks = self._peaks(votes, boxes, PEAKS)
        return self.fusion.candidates(
            query_logits, query_boxes, votes, self.dense.prior, boxes, peaks
        )

    def _peaks(self, votes: Tensor, boxes: Tensor, count: int) -> Detections:
        peaks = find_peaks(votes, self.dense.prior, boxes, count * 3 // 2)
        peaks = drop_duplicates(peaks).best(count)
        logits = take(self.dense.logits(votes).flatten(2), peaks.labels)
        overlaps = iou(peaks.boxes[:, :, None], boxes[:, None])
        return peaks._replace(boxes=consensus(peaks.boxes, overlaps, logits, boxes))
