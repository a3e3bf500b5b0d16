"""Loads torchvision's classifiers, with their published weights or with a checkpoint."""

from typing import Any

lazy import torchvision

from robustbench_clo.core.errors import explained, unknown_name
from robustbench_clo.data.labels import imagenet_info
from robustbench_clo.models.spec import TORCHVISION
from robustbench_clo.models.wrappers import Normalized, Preprocessing


def torchvision_names() -> list[str]:
    return [TORCHVISION + name for name in torchvision.models.list_models(torchvision.models)]


def published_weights(name: str) -> tuple[str, Any]:
    """The architecture and the weights that `torchvision:NAME` or `torchvision:NAME.WEIGHTS` stands for."""
    architecture, _, version = name.removeprefix(TORCHVISION).lower().partition(".")
    if TORCHVISION + architecture not in torchvision_names():
        raise unknown_name("model", name, torchvision_names())
    versions = torchvision.models.get_model_weights(architecture).__members__
    if (version := version.upper() or "DEFAULT") not in versions:
        raise unknown_name("weights", version, versions, f"{architecture} has {', '.join(versions)}.")
    return architecture, versions[version]


def load_torchvision(name: str, tag: str | None = None) -> Normalized:
    """Load published weights. The tag names their version, since the default may change between releases."""
    architecture, weights = published_weights(name)
    with explained(f"The weights of {tag or name} could not be loaded", "Check your connection."):
        network = torchvision.models.get_model(architecture, weights=weights)
    tag = tag or f"{TORCHVISION}{architecture}.{weights.name}"
    return Normalized(network, tag, preprocessing_for(weights), imagenet_info().label_names())


def preprocessing_for(weights: Any) -> Preprocessing:
    preset = weights.transforms()
    return {
        "input_size": (3, preset.crop_size[0], preset.crop_size[0]),
        "interpolation": preset.interpolation.value,
        "crop_pct": preset.crop_size[0] / preset.resize_size[0],
        "mean": preset.mean,
        "std": preset.std,
    }
