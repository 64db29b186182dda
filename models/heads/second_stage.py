"""A second stage on the dense branch's candidates: Union-over-Intersections, and a new score."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from houghnet.models.heads.box_refiner import BoxRefiner
from houghnet.models.heads.rescorer import Candidates, Rescorer
from houghnet.models.ops.boxes import area, around, centres, iou, shared_area, sizes
from houghnet.models.ops.decoding import Detections, rivals
from houghnet.models.ops.layers import Upsample, conv, residuals
from houghnet.models.ops.roi_align import roi_align
from houghnet.models.spec.architectures import UoiConfig
from houghnet.models.uoi import Merged, Merger, Proposals, weakened

WIDTH, CONTEXT, NAMING = 64, 256, 512
INITIAL_QUALITY = -6.0
FEATURES = 10


class SecondStageOutput(NamedTuple):
    proposals: Proposals
    merged: Merged
    leaders: Detections
    """A group has its leader's class, cell and voters."""
    quality: Tensor
    """[B, K, classes]: logits of how well each refined box fits an object of each class."""
    named: Tensor
    """[B, K + examples, 4]: the leaders' boxes, and then any examples."""
    names: Tensor
    """[B, K + examples, classes + 1]: logits of what those boxes hold, with nothing last."""

    def weigh(self) -> Candidates:
        """For the rescorer. Where the two stages' boxes agree, both are likely to be right."""
        leaders, refined = weakened(self.merged, self.leaders), self.merged.boxes
        boxes, labels = (leaders.boxes + refined) / 2, leaders.labels
        box, others = boxes[:, :, None], boxes[:, None]
        order = torch.arange(labels.shape[1], device=labels.device)
        scores, alike = leaders.logits.sigmoid()[:, None], labels[:, :, None] == labels[:, None]
        ahead, overlap = scores * (alike & (order < order[:, None])), iou(box, others)
        inside = shared_area(box, others) / (area(box) + 1e-6)
        names, members = self.names.softmax(dim=-1), self.merged.groups.members
        features = [
            self.quality.gather(2, labels[..., None])[..., 0] / 4,
            names.gather(2, labels[..., None])[..., 0].clamp(min=1e-4).log() / 4,
            names[..., -1],
            iou(leaders.boxes, refined),
            rivals(leaders._replace(boxes=boxes)),
            (overlap * ahead).amax(dim=2),
            (inside * ahead).amax(dim=2),
            (overlap * scores * ~alike).amax(dim=2),
            (sizes(refined).clamp(min=1) / 64).log().mean(dim=-1),
            (members != members[..., :1]).float().mean(dim=-1),
        ]
        return Candidates(leaders, refined, torch.stack(features, dim=-1))


class SecondStage(nn.Module):
    def __init__(
        self, config: UoiConfig, channels: tuple[int, int, int], hidden: int, classes: int
    ) -> None:
        super().__init__()
        self.coarse = conv(channels[2], CONTEXT, 1)
        self.coarse_up = Upsample(CONTEXT, WIDTH)
        self.middle = conv(channels[1] + hidden, WIDTH, 1)
        self.merge = residuals(WIDTH, 1)
        self.middle_up = Upsample(WIDTH, WIDTH)
        self.fine = conv(channels[0], WIDTH, 1)
        self.regress = BoxRefiner(WIDTH, 16, 6)
        self.merger = Merger(config, WIDTH, 8, 12)
        self.quality = nn.Sequential(
            nn.Linear(CONTEXT + 2 * WIDTH, CONTEXT), nn.GELU(), nn.Linear(CONTEXT, classes)
        )
        nn.init.constant_(self.quality.get_parameter("2.bias"), INITIAL_QUALITY)
        self.describe = nn.Sequential(nn.Linear(sum(channels[1:]) + 2, NAMING), nn.GELU())
        self.name, self.nothing = nn.Linear(NAMING, classes), nn.Linear(NAMING, 1)
        self.arbiter = Rescorer(FEATURES)

    def forward(
        self,
        stride8: Tensor,
        stride16: Tensor,
        stride32: Tensor,
        hidden: Tensor,
        candidates: Detections,
        count: int,
        examples: Tensor | None = None,
    ) -> SecondStageOutput:
        """In training, `examples` [B, M, 4] are named too: the candidates miss rare objects."""
        coarse = self.coarse(stride32)
        middle = self.middle(torch.cat([stride16, hidden.to(stride16)], dim=1))
        middle = self.merge(middle + self.coarse_up(coarse))
        regressed, _ = self.regress(middle, candidates.boxes)
        scores = candidates.logits.sigmoid()
        proposals = Proposals(candidates.boxes, regressed, scores, candidates.labels)
        merged: Merged = self.merger(self.middle_up(middle) + self.fine(stride8), proposals, count)
        context = _middles(coarse, merged.boxes.detach(), 32)
        quality = self.quality(torch.cat([context, merged.features.to(context)], dim=-1))

        leaders = candidates.rows(merged.leaders)
        named = leaders.boxes if examples is None else torch.cat([leaders.boxes, examples], dim=1)
        seen = [_middles(stride16, named, 16), _middles(stride32, named, 32)]
        seen = [F.layer_norm(own.float(), own.shape[-1:]) for own in seen]
        described = self.describe(torch.cat([*seen, (sizes(named).clamp(min=1) / 128).log()], -1))
        names = torch.cat([self.name(described), self.nothing(described)], dim=-1)
        return SecondStageOutput(proposals, merged, leaders, quality.float(), named, names.float())


def _middles(maps: Tensor, boxes: Tensor, stride: int) -> Tensor:
    """[B, N, C]: the maps' mean over the middle of each box."""
    return roi_align(maps, around(centres(boxes), sizes(boxes) / 2), stride, (1, 1)).flatten(2)
