"""Builds a timm or torchvision architecture to fit a checkpoint. Every weight must come from the file."""

from pathlib import Path
from statistics import fmean
from typing import Any

from torch import nn
lazy import timm
lazy import torchvision
lazy from timm.data import resolve_model_data_config

from robustbench_clo.core.errors import CloBenchError, explained
from robustbench_clo.models.checkpoints import Checkpoint, without_settings
from robustbench_clo.models.from_torchvision import preprocessing_for, published_weights
from robustbench_clo.models.normalisation import as_options, channel_values
from robustbench_clo.models.pretrained import require_architecture
from robustbench_clo.models.spec import TORCHVISION
from robustbench_clo.models.wrappers import Normalisation, Normalized, Preprocessing, ToGrey

FIX = "Name the architecture and --size that it was trained with."


def load_checkpoint(name: str, path: Path, size: int | None, reads_normalisation: bool) -> Normalized:
    """Load the architecture with the checkpoint's head and channels, and if asked with its normalisation."""
    is_timm = not name.startswith(TORCHVISION)
    if is_timm:
        require_architecture(name)
    checkpoint = Checkpoint.open(path)
    with explained(f"{path} does not fit {name}", FIX):
        first, head = _first_and_head(name)
        weights, notes = checkpoint.weights(name, first, head)
        classes, is_grey = len(weights[head]), weights[first].shape[1] == 1
        network, preprocessing = (_from_timm if is_timm else _from_torchvision)(name, classes, is_grey, size)
        network.load_state_dict(without_settings(weights, network.state_dict()))
    usual = Normalisation(preprocessing["mean"], preprocessing["std"])
    if is_grey:
        network = nn.Sequential(ToGrey(), network)
        usual = Normalisation((round(fmean(usual.mean), 4),), (round(fmean(usual.std), 4),))
    if stored := checkpoint.normalisation() if reads_normalisation else None:
        notes.append(f"The checkpoint's own normalisation was used: {as_options(stored)}.")
    model = Normalized(network, f"{name} ({path.name})", preprocessing | (stored or usual)._asdict(), None)
    model.notes, model.assumed = tuple(notes), Normalisation(*map(channel_values, stored or usual))
    return model


def _first_and_head(name: str) -> tuple[str, str]:
    """The names of the weights of the first convolution and of the layer that gives the logits."""
    if not name.startswith(TORCHVISION):
        config: Any = timm.get_pretrained_cfg(name)
        first, head = (each if isinstance(each, str) else each[0] for each in (config.first_conv, config.classifier))
    else:
        network = _from_torchvision(name, 2, False, None)[0]
        first, *_, head = (name for name, layer in network.named_modules() if isinstance(layer, nn.Conv2d | nn.Linear))
    return f"{first}.weight", f"{head}.weight"


def _from_timm(name: str, classes: int, is_grey: bool, size: int | None) -> tuple[nn.Module, Preprocessing]:
    config: Any = timm.get_pretrained_cfg(name)
    side, channels = size if config.fixed_input_size else None, 1 if is_grey else None
    network = timm.create_model(name, num_classes=classes, img_size=side, in_chans=channels)
    preprocessing = resolve_model_data_config(network)
    return network, preprocessing | {"input_size": (3, *preprocessing["input_size"][1:])}


def _from_torchvision(name: str, classes: int, is_grey: bool, size: int | None) -> tuple[nn.Module, Preprocessing]:
    architecture, published = published_weights(name)
    if architecture in ("googlenet", "inception_v3"):
        raise CloBenchError(
            f"A checkpoint does not show whether {architecture} was built with transform_input. "
            "Load it in a file.py:factory."
        )
    options = {"image_size": size} if size and architecture.startswith("vit") else {}
    network = torchvision.models.get_model(architecture, num_classes=classes, **options)
    if is_grey:
        first = next(layer for layer in network.modules() if isinstance(layer, nn.Conv2d))
        first.in_channels, first.weight = 1, nn.Parameter(first.weight[:, :1].clone())
    return network, preprocessing_for(published)
