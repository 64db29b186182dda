"""Our heads on DETR-R50: the family of the shipped models."""

from collections.abc import Sequence

from torch import Tensor, nn

from houghnet.models.backbones.trunk import LEVELS, QUERIES, DetrTrunk, Features
from houghnet.models.heads.dense import DenseHead, DenseMaps
from houghnet.models.heads.fusion import Fusion
from houghnet.models.heads.keypoints import BottomUpKeypoints, JointHead, RegionKeypoints
from houghnet.models.heads.masks import PrototypeMasks, RegionMasks
from houghnet.models.heads.pyramid import PyramidHead
from houghnet.models.heads.rescorer import Candidates, Rescorer
from houghnet.models.heads.second_stage import SecondStage, SecondStageOutput
from houghnet.models.heads.single_level import SingleLevelHead
from houghnet.models.heads.temporal import TemporalHead
from houghnet.models.network import Network, Tensors, Voters
from houghnet.models.ops.boxes import take
from houghnet.models.ops.decoding import DETECTIONS
from houghnet.models.spec.architectures import DetrArchitecture
from houghnet.models.spec.card import Card
from houghnet.models.uoi import ranked


class DetrNet(Network):
    """Holds the parts, which export composes into graphs."""

    def __init__(self, card: Card) -> None:
        super().__init__(card)
        assert isinstance(card.architecture, DetrArchitecture)
        self.config = config = card.architecture
        self.trunk = DetrTrunk(queries=config.fusion, adapter_rank=config.adapter_rank)
        channels, classes = self.trunk.channels, len(card.categories)
        pyramid = config.head == "pyramid"
        self.dense: DenseHead = (
            PyramidHead(channels, config, classes)
            if pyramid
            else SingleLevelHead(channels, config.width, classes, config.field)
        )
        self.fusion: Fusion | None = None
        self.uoi: SecondStage | None = None
        self.temporal: TemporalHead | None = None
        self.masks: nn.Module | None = None
        self.keypoints: JointHead | None = None
        if config.fusion:
            self.fusion = Fusion([category.id for category in card.categories], pyramid=pyramid)
        if config.uoi:
            self.uoi = SecondStage(config.uoi, channels, config.width, classes)
        if config.temporal:
            self.temporal = TemporalHead(config.width, classes, 1 if pyramid else 3)
        if config.masks:
            self.masks = (RegionMasks if config.masks == "region" else PrototypeMasks)(channels)
        if config.keypoints and card.skeleton:
            head = RegionKeypoints if config.keypoints == "region" else BottomUpKeypoints
            self.keypoints = head(channels, len(card.skeleton.joints))

    def forward(self, images: Tensor) -> Tensors:
        features, maps = self.dense_maps(images)
        outputs = self.postprocess(features, maps) | self._by_level("hidden", maps.hidden)
        outputs |= {"presence": self.dense.presence(maps)}
        outputs |= {"dense_boxes": maps.boxes, "objectness": maps.objectness}
        if self.masks or self.keypoints:
            outputs |= {level: features[level] for level in LEVELS}
        if self.temporal:
            outputs |= {"dense_votes": maps.votes}
        return outputs | {name: features[name] for name in (*QUERIES, "memory") if self.fusion}

    def dense_maps(self, images: Tensor) -> tuple[Features, DenseMaps]:
        features = self.trunk(images)
        return features, self.dense(*(features[level] for level in LEVELS))

    def revote(self, inputs: Tensors) -> Tensors:
        """Decode one image's outputs again, with votes from other frames' hidden features."""
        assert self.temporal is not None
        hidden, auxiliary = (
            [inputs[name + level] for level in self.config.levels]
            for name in ("hidden", "auxiliary")
        )
        motion, votes = self.temporal(hidden, auxiliary)
        votes = inputs["dense_votes"] + votes
        maps = DenseMaps(hidden, votes, inputs["objectness"], inputs["dense_boxes"])
        outputs = self.postprocess(inputs, maps) | self._by_level("motion", motion)
        return outputs | {"presence": self.dense.presence(maps)}

    def voters(self) -> dict[str, Voters]:
        gain = self.rescorer.gain.item() if self.rescorer else 1.0
        voters = {"spatial": Voters(self.dense.voting, gain, prior=self.dense.prior)}
        if self.temporal:
            voters["temporal"] = Voters(self.temporal.voting, gain)
        if self.keypoints:
            voters["joints"] = Voters(self.keypoints.voting)
        return voters

    @property
    def rescorer(self) -> Rescorer | None:
        return self.uoi.arbiter if self.uoi else self.fusion

    def postprocess(self, features: Features, maps: DenseMaps) -> Tensors:
        """The detections, by whichever of the fusion and the second stage this model has.

        The fusion adds `queries` and `query_weights` [B, K]: a detection's prior holds its query's
        log-odds for its label, times that weight.
        """
        if self.uoi:
            output = self.run_second_stage(features, maps)
            return ranked(self.uoi.merger.config, output.merged, self.uoi.arbiter(output.weigh()))
        if self.fusion is None:
            return self.dense.decode(maps, DETECTIONS)._asdict()
        candidates = self.candidates(features, maps)
        assert candidates.queries is not None
        fused = self.fusion(candidates)
        best = fused.ranking(DETECTIONS)
        return fused.rows(best)._asdict() | {
            "queries": take(candidates.queries, best),
            # Not a constant: ONNX Runtime cannot capture a graph that has one as an output.
            "query_weights": self.fusion.deference * (best >= 0),
        }

    def candidates(self, features: Features, maps: DenseMaps) -> Candidates:
        """What the `rescorer` decides on."""
        if self.fusion:
            return self.fusion.candidates(self.dense, maps, *(features[name] for name in QUERIES))
        return self.run_second_stage(features, maps).weigh()

    def run_second_stage(self, features: Features, maps: DenseMaps) -> SecondStageOutput:
        assert self.uoi is not None
        levels, proposals = (features[k] for k in LEVELS), self.dense.propose(maps, DETECTIONS)
        return self.uoi(*levels, maps.hidden[self.dense.strides.index(16)], proposals, DETECTIONS)

    def _by_level(self, name: str, maps: Sequence[Tensor]) -> Tensors:
        return {name + level: x for level, x in zip(self.config.levels, maps, strict=True)}
