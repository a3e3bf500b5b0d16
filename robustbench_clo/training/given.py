"""A run that starts from a trained model, which keeps its classes, its preprocessing and its own defenses."""

import copy
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from robustbench_clo.chains import Chain, Stored, listed, stored
from robustbench_clo.data.framing import Framing, choose_framing
from robustbench_clo.data.labels import Vocabulary, map_labels
from robustbench_clo.data.source import Source
from robustbench_clo.engine import Engine
from robustbench_clo.errors import CloBenchError, explained
from robustbench_clo.files import key_of
from robustbench_clo.models import load_model, name_of
from robustbench_clo.models.defended import Defended, core_of, defend, refuse_upscaled_cut
from robustbench_clo.models.folder import is_model_folder, is_unfinished, read_config
from robustbench_clo.models.identity import code_digest, fixed_images, weights_digest
from robustbench_clo.models.modes import takes_channels_last
from robustbench_clo.models.pretrained import ELSEWHERE, GOOGLENET, Headless, has_weights
from robustbench_clo.models.wrappers import Described, resizing, training_images
from robustbench_clo.partitions import Size
from robustbench_clo.recipe import locate
from robustbench_clo.state import state_digest
from robustbench_clo.team import current_team
from robustbench_clo.training.data import Classes
from robustbench_clo.training.model import CROP, Design, design_for
from robustbench_clo.usercode import names_file


@dataclass(frozen=True)
class Given:
    network: nn.Module
    defenses: Chain
    """The new ones."""
    framing: Framing
    classes: Classes
    size: Size
    """Of the input for which the network is built."""
    architecture: str
    small_stem: bool
    own_network: bool
    """True if only the user's code can build it."""
    digests: tuple[str, ...]
    label_map: dict[str, int] | str | None
    channels_last: bool
    pretrained: bool = True

    @property
    def trained_on(self) -> frozenset[int]:
        return training_images(self.network)

    def described(self) -> dict[str, Any]:
        """Its part of the model folder's config."""
        return {
            "architecture": self.architecture,
            "small_stem": self.small_stem,
            "defense": self._all_defenses,
            "network_size": self.size,
            "own_network": self.own_network,
            "label_map": self.label_map,
        }

    def start(self, images: Tensor) -> Described:
        network = self.network
        if isinstance(network, Described) and not self.own_network and not self.defenses:
            return network.train()
        crop = network.preprocessing if isinstance(network, Described) else self.framing.crop or CROP
        inner = network if self.own_network else core_of(network)
        defended = defend(self.defenses, inner, self.framing.size, self.framing.upscale)
        preprocessing = crop | {"input_size": [3, *self.framing.size]}
        model = Defended(defended, self._all_defenses, self.architecture, preprocessing, self.classes.names)
        model.trained_on = self.trained_on
        return model.train()

    @property
    def _all_defenses(self) -> Stored:
        earlier = self.network.defense if isinstance(self.network, Described) and not self.own_network else None
        return stored(listed(self.defenses.spelt_out) + listed(earlier))


def is_trained(model: Any) -> bool:
    """Whether only a model with weights can be meant, and no architecture."""
    if not isinstance(model, str | os.PathLike):
        return True
    name = str(model)
    is_folder = "/" in name or is_model_folder(name) or is_unfinished(name)
    return is_folder or names_file(name) or name.startswith(ELSEWHERE) or name == GOOGLENET


def design_of(
    model: Any,
    pretrained: bool,
    size: int | None,
    source: Source,
    defenses: Chain,
    label_map: dict[str, int] | str | None,
) -> Given | Design:
    given = _given(model, pretrained, size, source, defenses, label_map)
    return given or design_for(model, pretrained, size, source, defenses)


def _given(
    model: Any,
    pretrained: bool,
    size: int | None,
    source: Source,
    defenses: Chain,
    label_map: dict[str, int] | str | None,
) -> Given | None:
    """None if the run builds its own network. timm's weights keep their head for a defense, if it suits the data."""
    from_timm = not is_trained(model)
    published = from_timm and (pretrained or "." in model) and has_weights(model)
    if from_timm and not (published and (label_map or defenses.needs_training)):
        if label_map:
            raise CloBenchError("--label-map is for a trained --model. A new network takes the data set's classes.")
        return None
    config = read_config(Path(model)) if is_model_folder(model) else None
    if config and config.own_network:
        raise CloBenchError(
            f"{model} was trained around {config.architecture}, and holds no code. Train that model with all the "
            "defenses at once, or in Python give `load_model(model, folder)`."
        )
    label_map = label_map or (config.label_map if config else None)
    try:
        network = load_model(model, size=size)
    except Headless:
        if label_map or not from_timm:
            raise
        return None
    if not isinstance(model, str | os.PathLike):
        with explained("The model cannot be copied, and training would change it"):
            network = copy.deepcopy(network)
    declared = getattr(network, "class_names", None)
    if from_timm and not label_map and not _knows(declared, source):
        return None

    if config and size:
        raise CloBenchError(f"{model} is built for one input size. Leave out --size.")
    framing = choose_framing(source, network.preprocessing if isinstance(network, Described) else None, size)
    if size:
        refuse_upscaled_cut(defenses, framing)
    if config and config.defense and (framing.upscale or defenses.slices):
        height, width = config.preprocessing["input_size"][1:]
        raise CloBenchError(f"The defense inside {model} needs whole images of {height}×{width}.")
    whole = resizing(network, framing.upscale).cpu().eval()
    engine, images = Engine(whole, torch.device("cpu"), 2), fixed_images(framing.size)
    outputs = engine.logits(images[:1]).shape[1]
    state = current_team().gather(state_digest(network, lambda: engine.logits(images[1:])))[0]
    frozen = [name for name, parameter in network.named_parameters() if not parameter.requires_grad]

    def indices(source: Source, labels: set[int]) -> dict[int, int]:
        return map_labels(source, labels, Vocabulary.of(network, outputs), label_map)

    vocabulary = Vocabulary.of(network, outputs)
    map_labels(source, set(map(source.label, range(source.size))), vocabulary, label_map)
    names = [str(declared[index]) if declared else vocabulary.name_of(index) for index in range(outputs)]
    own_network = not (config or from_timm)
    return Given(
        network,
        defenses,
        framing,
        Classes(names, indices, indices),
        (config.network_size if config else None) or framing.upscale or framing.size,
        config.architecture if config else name_of(network, locate(model)),
        bool(config and config.small_stem),
        own_network,
        (weights_digest(network), code_digest(network, locate(model)), key_of(state, frozen)),
        label_map,
        takes_channels_last(copy.deepcopy(whole).to(memory_format=torch.channels_last), framing.size),
    )


def _knows(declared: list[str] | None, source: Source) -> bool:
    if not declared or not source.class_names:
        return False
    vocabulary = Vocabulary(declared, len(declared))
    return all(vocabulary.find(name) is not None for name in source.class_names)
