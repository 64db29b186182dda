"""From pixels to maps, through the body and the neck that an architecture names."""

from typing import Any

import timm
import torch
from timm.layers.format import Format
from torch import Tensor, nn

from houghnet.models.backbones.hourglass import Hourglass
from houghnet.models.backbones.necks import AggregationNeck, UpsamplingNeck
from houghnet.models.errors import ModelError
from houghnet.models.ops.layers import Normalise
from houghnet.models.spec.architectures import HostArchitecture, PaperArchitecture

HOURGLASS = "hourglass104"
Plan = PaperArchitecture | HostArchitecture


class Backbone(nn.Module):
    """RGB uint8 images [B, H, W, 3] to a list of maps with `channels`.

    A host gets strides 8, 16 and 32. The paper's heads get stride 4, once for each hourglass.
    """

    def __init__(self, config: Plan) -> None:
        super().__init__()
        self.config = config
        self.normalise = Normalise(config.mean, config.std)
        self.body: nn.Module
        self.neck: nn.Module = nn.Identity()
        if isinstance(config, HostArchitecture):
            self.body, self.channels = _timm_body(config.backbone, 8, 16, 32)
        elif config.backbone == HOURGLASS:
            self.body, self.channels = Hourglass(), [256, 256]
        elif config.backbone.partition(".")[0] == "dla34":
            self.body, widths = _timm_body(config.backbone, 4, 8, 16, 32)
            self.neck, self.channels = AggregationNeck(widths), [64]
        else:
            self.body, (width,) = _timm_body(config.backbone, 32)
            self.neck, self.channels = UpsamplingNeck(width, config.deformable), [64]

    @property
    def quantisable(self) -> bool:
        """Depthwise convolutions and smooth activations lose too much when rounded afterwards."""
        return self.config.backbone.startswith(("resnet1", "resnet3", "resnet5", HOURGLASS))

    def load_pretrained(self) -> None:
        """ImageNet weights from timm's hub. There are none for the hourglass."""
        if self.config.backbone == HOURGLASS:
            return
        try:
            trained = timm.create_model(self.config.backbone, pretrained=True, features_only=True)
        except (OSError, RuntimeError) as error:
            raise ModelError(
                f"the weights of {self.config.backbone} cannot be fetched ({error}):"
                " set pretrained = false to start without them"
            ) from None
        weights = trained.state_dict()
        self.body.load_state_dict({key: weights[key] for key in self.body.state_dict()})

    def forward(self, images: Tensor) -> list[Tensor]:
        pixels = images.float()[..., [2, 1, 0]] if self.config.bgr else images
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
