"""The network that a run starts from, suited to its images."""

from dataclasses import dataclass
from typing import Any

import timm
import torch
from torch import Tensor

from robustbench_clo.data.framing import Framing, choose_framing, small_size
from robustbench_clo.data.source import Source
from robustbench_clo.edits import to_unit
from robustbench_clo.errors import CloBenchError
from robustbench_clo.models.architectures import OWN, Whiten, build, require_trainable
from robustbench_clo.models.pretrained import with_tag
from robustbench_clo.models.wrappers import Normalized

SMALL_STEM_UP_TO = 64
OWN_SIZE_FOR_PHOTOS = 64
CROP = {"interpolation": "bicubic", "crop_pct": 0.875, "crop_mode": "center"}


@dataclass(frozen=True)
class Design:
    architecture: str
    pretrained: bool
    size: tuple[int, int]
    """Of the network's input."""
    small_stem: bool
    published: dict[str, Any]
    """timm's data settings for this architecture or these weights."""

    @property
    def preprocessing(self) -> dict[str, Any]:
        crop = {key: self.published[key] if self.pretrained else CROP[key] for key in CROP}
        return {"input_size": [3, *self.size], **crop}

    def framing(self, source: Source) -> Framing:
        return choose_framing(source, self.preprocessing, None)

    def start(self, class_names: list[str], images: Tensor) -> Normalized:
        """From scratch, the normalisation is that of the training images."""
        network = build(self.architecture, len(class_names), self.size, self.small_stem, self.pretrained)
        sample = to_unit(images[:: max(1, images[:, 0].numel() // 2**21)])
        statistics = {"mean": sample.mean((0, 2, 3)).tolist(), "std": sample.std((0, 2, 3)).clamp(min=0.01).tolist()}
        if self.pretrained:
            statistics = {key: list(self.published[key]) for key in statistics}
        model = Normalized(network, self.architecture, self.preprocessing | statistics, class_names)
        for layer in network.modules():
            if isinstance(layer, Whiten):
                layer.fit((sample - model.mean) / model.std)
        return model


def design_for(name: str, pretrained: bool, size: int | None, source: Source) -> Design:
    """Pretrained weights keep their input size. From scratch, small images keep theirs, if the network can take it."""
    require_trainable(name)
    pretrained = pretrained or "." in name
    if pretrained and (name in OWN or not timm.is_model_pretrained(name)):
        raise CloBenchError(f"There are no pretrained weights for {name}. Leave out --pretrained.")
    config = None if name in OWN else timm.get_pretrained_cfg(name)
    published = config.to_dict() if config else {"input_size": (3, OWN_SIZE_FOR_PHOTOS, OWN_SIZE_FOR_PHOTOS)}
    name = with_tag(name, published) if pretrained else name
    sizes: list[Any] = [(size, size)] if size else [tuple(published["input_size"][1:])]
    if not size and not pretrained and (own := small_size(source)):
        sizes.insert(0, own)
    for each in sizes:
        small = not pretrained and name not in OWN and max(each) <= SMALL_STEM_UP_TO
        for small_stem in (True, False)[not small :]:
            design = Design(name, pretrained, each, small_stem, published)
            design.framing(source)  # refuses a size past the limits
            if _runs(design):
                return design
    raise CloBenchError(f"{name} cannot take images of {sizes[-1][0]}×{sizes[-1][1]}. Give a larger --size.")


def _runs(design: Design) -> bool:
    try:
        with torch.no_grad():
            network = build(design.architecture, 2, design.size, design.small_stem).eval()
            return bool(network(torch.zeros(1, 3, *design.size)).shape == (1, 2))
    except (CloBenchError, RuntimeError, AssertionError):
        return False
