"""Loads timm and torchvision classifiers with trained weights. It never falls back to random ones."""

import re
from typing import Any

from torch import nn
lazy import timm
lazy from timm.data import infer_imagenet_subset, resolve_data_config, resolve_model_data_config

from robustbench_clo.core.errors import CloBenchError, explained, unknown_name
from robustbench_clo.data.labels import imagenet_info
from robustbench_clo.models.from_torchvision import load_torchvision, torchvision_names
from robustbench_clo.models.spec import GOOGLENET, HF_HUB, HUB_PREFIXES, TORCHVISION, TRANSFORMERS, ZOO
from robustbench_clo.models.wrappers import Described, Normalized

EMBEDDING_WIDTHS = 384, 512, 640, 768, 1024, 1152, 1280
"""Common sizes of an image-text model's embedding."""


class Headless(CloBenchError):
    """The weights have no classifier head, and give only features."""


def pretrained_names() -> list[str]:
    return [GOOGLENET, *timm.list_pretrained(), *torchvision_names()]


def is_published(name: str) -> bool:
    """Whether the name looks like that of public weights, which anyone can fetch."""
    if name.startswith((TORCHVISION, TRANSFORMERS, ZOO)):
        return " " not in name and not name.startswith(f"{TRANSFORMERS}/")
    return name == GOOGLENET or name.startswith(HF_HUB) or (" " not in name and timm.is_model(name))


def has_weights(name: str) -> bool:
    return timm.is_model_pretrained(name)


def load_pretrained(name: str, size: int | None = None) -> Normalized:
    """Load published weights that have a classifier head. A network with a fixed input size is built for `size`."""
    model = load_backbone(name, size)
    network: Any = model.network
    # The image encoder of an image-text model ends in a projection, whose width timm reports as `num_classes`.
    may_embed = model.class_names is None and getattr(network, "num_classes", 0) in EMBEDDING_WIDTHS
    if name != GOOGLENET and (network.num_classes < 2 or (may_embed and _is_from_timm_or_clip(name, network))):
        raise Headless(f"{name} has no classifier head, only features. Choose a fine-tuned tag.")
    return model


def _is_from_timm_or_clip(name: str, network: Any) -> bool:
    """Other weights may come from a classifier whose number of classes happens to be an embedding's width."""
    origin = f"{name} {network.pretrained_cfg.get('architecture')}"
    return not name.startswith(HUB_PREFIXES) or bool(re.search(":timm/|clip|pe_core", origin, re.IGNORECASE))


def load_backbone(name: str, size: int | None = None) -> Normalized:
    """Load published weights, with or without a classifier head."""
    if name == GOOGLENET:
        return load_torchvision(TORCHVISION + GOOGLENET, GOOGLENET)
    if not name.startswith(HUB_PREFIXES):
        require_architecture(name)
        if not has_weights(name):
            raise CloBenchError(f"timm has no trained weights for {name}. Give yours with --checkpoint.")
    fix = "Check the name and your connection, or load local weights with --checkpoint."
    with explained(f"The weights of {name} could not be loaded", fix):
        network: Any = timm.create_model(name, pretrained=True)
    config, preprocessing = network.pretrained_cfg, resolve_model_data_config(network)
    if size and config.get("fixed_input_size") and tuple(preprocessing["input_size"][1:]) != (size, size):
        with explained(f"{name} cannot be built for --size {size}"):
            network = timm.create_model(name, pretrained=True, img_size=size)
        preprocessing["input_size"] = 3, size, size
    subset = infer_imagenet_subset(network)
    class_names = config.get("label_names") or (imagenet_info(subset).label_names() if subset else None)
    if isinstance(class_names, dict):
        class_names = [class_names.get(str(index), str(index)) for index in range(network.num_classes)]
    model = Normalized(network, with_tag(name, config), preprocessing, class_names)
    model.class_descriptions = config.get("label_descriptions")
    return model


def preprocessing_of(model: nn.Module, test_size: bool) -> dict[str, Any] | None:
    """The model's timm data config, or None if it has none.

    `test_size` selects the second size and crop that timm publishes for many weights, at which they score higher.
    """
    if not test_size:
        return model.preprocessing if isinstance(model, Described) else None
    if not isinstance(model, Normalized) or model.history or not hasattr(model.network, "pretrained_cfg"):
        raise CloBenchError("--test-size is for timm's models. For this model, give --size and --crop.")
    return dict(resolve_data_config(model=model.network, use_test_size=True))


def with_tag(name: str, config: dict[str, Any]) -> str:
    """Add the weights' tag to a bare architecture name, since timm's default weights may change between releases."""
    return name if "." in name or ":" in name or not config.get("tag") else f"{name}.{config['tag']}"


def require_architecture(name: str) -> None:
    """Refuse a name that timm does not know."""
    known = timm.list_pretrained() if "." in name else timm.list_models()
    if name not in known:
        hint = "Give a timm name, a model file or file.py:factory. See `clo-bench list models`."
        raise unknown_name("model", name, [GOOGLENET, *known], hint)
