"""Designs a network with a new head for a data set: its input size, its stem and its preprocessing."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
lazy import timm

from robustbench_clo.core.edits import to_unit
from robustbench_clo.core.errors import CloBenchError
from robustbench_clo.core.hooks import run_until
from robustbench_clo.core.types import Size
from robustbench_clo.data.framing import Framing, choose_framing, small_size
from robustbench_clo.data.image_set import ImageSet
from robustbench_clo.models.architectures import BUILT_IN, Whiten, build_network, require_trainable
from robustbench_clo.models.defended import refuse_upscaled_cut
from robustbench_clo.models.folder import assemble
from robustbench_clo.models.pretrained import has_weights, with_tag
from robustbench_clo.models.wrappers import Described
from robustbench_clo.plugins.chains import Chain, Stored
from robustbench_clo.training.data import Classes, classes_of

SMALL_STEM_UP_TO = 64
BUILT_IN_PHOTO_SIZE = 64
CROP = {"interpolation": "bicubic", "crop_pct": 0.875, "crop_mode": "center"}


@dataclass(frozen=True)
class NewNetwork:
    """The start of a run that builds its own network. The last five fields mirror those of `PretrainedStart`."""

    architecture: str
    pretrained: bool
    size: Size
    """The height and width of the network's input."""
    small_stem: bool
    published: dict[str, Any]
    """timm's data settings for this architecture or these weights."""
    framing: Framing
    defense: Stored
    classes: Classes
    digests: tuple[str, ...] = ()
    """This is empty, since the architecture's name identifies the network."""
    trained_on: frozenset[int] = frozenset()
    channels_last: bool = True
    own_network: bool = False
    label_map: None = None

    def build(self, images: Tensor) -> Described:
        """Build the model. It normalises as its pretrained weights expect, or else by these images' statistics."""
        class_names = self.classes.names
        network = build_network(self.architecture, len(class_names), self.size, self.small_stem, self.pretrained)
        sample = to_unit(images[:: max(1, images[:, 0].numel() // 2**21)])
        statistics = {"mean": sample.mean((0, 2, 3)).tolist(), "std": sample.std((0, 2, 3)).clamp(min=0.01).tolist()}
        if self.pretrained:
            statistics = {key: list(self.published[key]) for key in statistics}
        model = self.wrapped(network, class_names, statistics)
        for layer in model.modules():
            if isinstance(layer, Whiten):
                with torch.no_grad():
                    layer.fit(run_until(layer, partial(model.train(), sample), "input"))
        return model.train()

    def wrapped(self, network: nn.Module, class_names: list[str], statistics: dict[str, Any]) -> Described:
        """Wrap the network in its normalisation and its defenses."""
        # Behind a defense, any upscaling is part of the model.
        size = self.framing.size if self.defense else self.size
        preprocessing = _preprocessing(size, self.published, self.pretrained)
        return assemble(network, self.architecture, preprocessing | statistics, class_names, self.defense, self.size)


def new_network_for(name: str, pretrained: bool, size: int | None, image_set: ImageSet, defenses: Chain) -> NewNetwork:
    """Return the first candidate design that can run on images of its size."""
    require_trainable(name)
    pretrained = pretrained or "." in name
    if pretrained and not has_weights(name):
        raise CloBenchError(f"There are no pretrained weights for {name}. Leave out --pretrained.")
    refusal = None
    for candidate in _candidates(name, pretrained, size, image_set, defenses):
        with suppress(RuntimeError, AssertionError, ZeroDivisionError), torch.no_grad():
            try:
                network = build_network(candidate.architecture, 2, candidate.size, candidate.small_stem)
                model = candidate.wrapped(network, ["0", "1"], {"mean": [0] * 3, "std": [1] * 3}).eval()
                if model(torch.zeros(1, 3, *model.preprocessing["input_size"][1:])).shape == (1, 2):
                    return candidate
            except CloBenchError as error:
                refusal = refusal or error
    if defenses and refusal:
        raise refusal
    raise CloBenchError(f"{name} cannot take images of {candidate.size[0]}×{candidate.size[1]}. Give a larger --size.")


def _candidates(
    name: str, pretrained: bool, size: int | None, image_set: ImageSet, defenses: Chain
) -> Iterator[NewNetwork]:
    """Yield the designs to try, best first.

    Pretrained weights keep their input size. Small images keep their own size if the network trains from scratch, or if
    a defense slices them.
    """
    published = _published(name)
    name = with_tag(name, published) if pretrained else name
    slicing, classes = defenses.slices, classes_of(image_set)
    sizes: list[Any] = [(size, size)] if size else [tuple(published["input_size"][1:])]
    if not size and (slicing or not pretrained) and (own := small_size(image_set)):
        sizes = [own] if slicing else [own, *sizes]
    for each in sizes:
        framing = choose_framing(image_set, _preprocessing(each, published, pretrained), None)
        refuse_upscaled_cut(defenses, framing)
        each = defenses.sizes(framing.size)[-1] if slicing else each
        candidate = NewNetwork(name, pretrained, each, False, published, framing, defenses.spelt_out, classes)
        if not pretrained and name not in BUILT_IN and max(each) <= SMALL_STEM_UP_TO:
            yield replace(candidate, small_stem=True)
        yield candidate


def _published(name: str) -> dict[str, Any]:
    if name not in BUILT_IN and (config := timm.get_pretrained_cfg(name)):
        return dict(config.to_dict())
    return {"input_size": (3, BUILT_IN_PHOTO_SIZE, BUILT_IN_PHOTO_SIZE)}


def _preprocessing(size: Size, published: dict[str, Any], pretrained: bool) -> dict[str, Any]:
    return {"input_size": [3, *size], **{key: published[key] if pretrained else CROP[key] for key in CROP}}
