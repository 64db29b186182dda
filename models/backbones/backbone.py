"""From pixels to maps, through the body and the neck that an architecture names."""

from typing import Any

import timm
import torch
from timm.layers.format import Format
from torch import Tensor, nn

from houghnet.models.architectures import HostArchitecture, PaperArchitecture
from houghnet.models.backbones.hourglass import Hourglass
from houghnet.models.backbones.necks import AggregationNeck, UpsamplingNeck
from houghnet.models.errors import ModelError
from houghnet.models.layers import Normalise

HOURGLASS = "hourglass104"
Plan = PaperArchitecture | HostArchitecture


class Backbone(nn.Module):
    """RGB uint8 images [B, H, W, 3] to a list of maps with `channels`.

    A host gets strides 8, 16 and 32. The paper's heads get stride 4, once for each hourglass.
    """

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self.plan = plan
        self.normalise = Normalise(plan.mean, plan.std)
        self.body: nn.Module
        self.neck: nn.Module = nn.Identity()
        if isinstance(plan, HostArchitecture):
            self.body, self.channels = _timm_body(plan.backbone, 8, 16, 32)
        elif plan.backbone == HOURGLASS:
            self.body, self.channels = Hourglass(), [256, 256]
        elif plan.backbone.partition(".")[0] == "dla34":
            self.body, widths = _timm_body(plan.backbone, 4, 8, 16, 32)
            self.neck, self.channels = AggregationNeck(widths), [64]
        else:
            self.body, (width,) = _timm_body(plan.backbone, 32)
            self.neck, self.channels = UpsamplingNeck(width, plan.deformable), [64]

    @property
    def quantisable(self) -> bool:
        """Depthwise convolutions and smooth activations lose too much when rounded afterwards."""
        return self.plan.backbone.startswith(("resnet1", "resnet3", "resnet5", HOURGLASS))

    def load_pretrained(self) -> None:
        """ImageNet weights from timm's hub. There are none for the hourglass."""
        if self.plan.backbone == HOURGLASS:
            return
        try:
            trained = timm.create_model(self.plan.backbone, pretrained=True, features_only=True)
        except (OSError, RuntimeError) as error:
            raise ModelError(
                f"the weights of {self.plan.backbone} cannot be fetched ({error}):"
                " set pretrained = false to start without them"
            ) from None
        weights = trained.state_dict()
        self.body.load_state_dict({key: weights[key] for key in self.body.state_dict()})

    def forward(self, images: Tensor) -> list[Tensor]:
        pixels = images.float()[..., [2, 1, 0]] if self.plan.bgr else images
        return self.maps(self.normalise(pixels))

    def maps(self, normalised: Tensor) -> list[Tensor]:
        maps = self.body(normalised)
        if getattr(self.body, "output_fmt", None) == Format.NHWC:
            maps = [level.permute(0, 3, 1, 2) for level in maps]
        return list(self.neck(maps))


def _timm_body(name: str, *strides: int) -> tuple[nn.Module, list[int]]:
    if not timm.is_model(name):
        raise ModelError(f"timm has no model called {name}")
    config = timm.get_pretrained_cfg(name)
    if config and config.fixed_input_size:
        raise ModelError(f"{name} takes inputs of one size only, so it cannot be a backbone")
    with torch.device("meta"):
        body: Any = timm.create_model(name, features_only=True)
    levels = {level["reduction"]: i for i, level in enumerate(body.feature_info.info)}
    if missing := set(strides) - levels.keys():
        raise ModelError(f"{name} has no map at stride {min(missing)}, so it cannot be a backbone")
    body = timm.create_model(name, features_only=True, out_indices=[levels[s] for s in strides])
    return body, body.feature_info.channels()
