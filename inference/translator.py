"""Label maps in, photos out."""

from pathlib import Path

import numpy as np
from PIL import Image

from houghnet.inference.preprocess.geometry import Resize, resize
from houghnet.inference.preprocess.images import ImageLike, read
from houghnet.inference.replies import ModelName
from houghnet.inference.runtime.cache import open_bundle
from houghnet.inference.runtime.devices import choose_device, open_runtime
from houghnet.inference.runtime.reference import check_reference
from houghnet.models.errors import ModelError
from houghnet.models.spec.names import Device


class Translator:
    """A pix2pix or CycleGAN model, ready to run.

    >>> Translator("runs/facades")("labels.png").save("photo.png")
    """

    def __init__(self, model: str | Path, device: Device = "auto") -> None:
        bundle = open_bundle(model, "fp32")
        self.card = bundle.card
        if self.card.tasks:
            raise ModelError(f"{self.card.name} is a detector, and makes no photos")
        self.name = ModelName(name=self.card.name, version=bundle.manifest.version)
        sessions = open_runtime(bundle, choose_device(device)).sessions
        check_reference(bundle, sessions)
        self._generate = sessions[bundle.main]

    def __call__(self, labels: ImageLike) -> Image.Image:
        """The photo has the label map's shape, and the model's `size` as its long side."""
        photo = read(labels, self.card.size)
        plan = Resize.plan(photo.width, photo.height, self.card.size)
        picture = self._generate({"images": plan.apply(photo.pixels)[None]})["picture"][0]
        pixels = np.rint((picture[: plan.content[1], : plan.content[0]] + 1) * 127.5)
        scale = self.card.size / max(plan.original)
        width, height = (max(1, round(side * scale)) for side in plan.original)
        return Image.fromarray(resize(pixels.astype(np.uint8), width, height))
