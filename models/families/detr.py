"""Our heads on DETR-R50: the family of the shipped models."""

from torch import Tensor, nn

from houghnet.models.backbones.trunk import LEVELS, QUERIES, DetrTrunk, Features
from houghnet.models.heads.dense import DenseHead, DenseMaps
from houghnet.models.heads.fusion import PEAKS, Fusion
from houghnet.models.heads.keypoints import BottomUpKeypoints, JointHead, RegionKeypoints
from houghnet.models.heads.masks import PrototypeMasks, RegionMasks
from houghnet.models.heads.rescorer import Candidates, Rescorer
from houghnet.models.heads.second_stage import SecondStage, SecondStageOutput
from houghnet.models.heads.temporal import TemporalHead
from houghnet.models.network import Network, Tensors, Voters
from houghnet.models.ops.boxes import iou, take
from houghnet.models.ops.decoding import DETECTIONS, Detections, box_voting, fast_nms, find_peaks
from houghnet.models.spec.architectures import DetrArchitecture
from houghnet.models.spec.card import Card
from houghnet.models.uoi import ranked


class DetrNet(Network):
    """Holds the parts. They train one at a time, and export composes them into graphs."""

    def __init__(self, card: Card) -> None:
        super().__init__(card)
        assert isinstance(card.architecture, DetrArchitecture)
        self.config = config = card.architecture
        self.trunk = DetrTrunk(queries=config.fusion)
        channels, classes = self.trunk.channels, len(card.categories)
        self.dense = DenseHead(channels, config.width, classes, config.field)
        self.fusion = Fusion([c.id for c in card.categories]) if config.fusion else None
        self.uoi: SecondStage | None = None
        if config.uoi:
            self.uoi = SecondStage(config.uoi, channels, config.width, classes)
        self.temporal = TemporalHead(config.width, classes) if config.temporal else None
        self.masks: nn.Module | None = None
        self.keypoints: JointHead | None = None
        if config.masks:
            self.masks = (RegionMasks if config.masks == "region" else PrototypeMasks)(channels)
        if config.keypoints and card.skeleton:
            head = RegionKeypoints if config.keypoints == "region" else BottomUpKeypoints
            self.keypoints = head(channels, len(card.skeleton.joints))

    def forward(self, images: Tensor) -> Tensors:
        features = self.trunk(images)
        maps: DenseMaps = self.dense(*(features[level] for level in LEVELS))
        outputs = self.postprocess(features, maps)
        outputs |= {"hidden": maps.hidden, "presence": self.presence(maps.votes)}
        if self.masks or self.keypoints:
            outputs |= {level: features[level] for level in LEVELS}
        if self.temporal:
            outputs |= {"dense_votes": maps.votes, "dense_boxes": maps.boxes}
            outputs |= {name: features[name] for name in QUERIES if self.fusion}
        return outputs

    def voters(self) -> dict[str, Voters]:
        gain = self.arbiter.gain.item() if self.arbiter else 1.0
        heads = {"spatial": (self.dense, gain), "temporal": (self.temporal, gain)}
        every = heads | {"joints": (self.keypoints, 1.0)}
        return {source: Voters(head.voting, own) for source, (head, own) in every.items() if head}

    def presence(self, votes: Tensor) -> Tensor:
        return self.dense.logits(votes).amax(dim=1)

    @property
    def arbiter(self) -> Rescorer | None:
        return self.uoi.arbiter if self.uoi else self.fusion

    def postprocess(self, features: Features, maps: DenseMaps) -> Tensors:
        """The detections, by whichever of the fusion and the second stage this model has."""
        if self.uoi:
            output = self.run_second_stage(features, maps)
            return ranked(self.uoi.merger.config, output.merged, self.uoi.arbiter(output.weigh()))
        queries = (features[name] for name in QUERIES if self.fusion)
        return self.detect(maps.votes, maps.boxes, *queries)._asdict()

    def detect(self, votes: Tensor, boxes: Tensor, *queries: Tensor) -> Detections:
        """Decode the dense votes and boxes, fused with the queries' logits and boxes if given."""
        if self.fusion is None or not queries:
            return self._peaks(votes, boxes, DETECTIONS)
        fused: Detections = self.fusion(self._with_queries(votes, boxes, *queries))
        return fused.best(DETECTIONS)

    def candidates(self, features: Features, maps: DenseMaps) -> Candidates:
        """What the `arbiter` decides on."""
        if self.uoi:
            return self.run_second_stage(features, maps).weigh()
        return self._with_queries(maps.votes, maps.boxes, *(features[name] for name in QUERIES))

    def propose(self, maps: DenseMaps, count: int) -> Detections:
        """The best peaks, and as many of the best other cells, which mostly lie beside one."""
        peaks = self._peaks(maps.votes, maps.boxes, count)
        others = find_peaks(maps.votes, self.dense.prior, maps.boxes, count, peaks=False)
        return peaks.joined(others).best()

    def run_second_stage(self, features: Features, maps: DenseMaps) -> SecondStageOutput:
        assert self.uoi is not None
        levels = (features[level] for level in LEVELS)
        return self.uoi(*levels, maps.hidden, self.propose(maps, DETECTIONS), DETECTIONS)

    def _with_queries(self, votes: Tensor, boxes: Tensor, *queries: Tensor) -> Candidates:
        assert self.fusion is not None
        query_logits, query_boxes = queries
        peaks = self._peaks(votes, boxes, PEAKS)
        return self.fusion.candidates(
            query_logits, query_boxes, votes, self.dense.prior, boxes, peaks
        )

    def _peaks(self, votes: Tensor, boxes: Tensor, count: int) -> Detections:
        peaks = find_peaks(votes, self.dense.prior, boxes, count * 3 // 2)
        peaks = fast_nms(peaks).best(count)
        logits = take(self.dense.logits(votes).flatten(2), peaks.labels)
        overlaps = iou(peaks.boxes[:, :, None], boxes[:, None])
        return peaks._replace(boxes=box_voting(peaks.boxes, overlaps, logits, boxes))
