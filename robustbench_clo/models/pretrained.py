"""timm and torchvision classifiers, with trained weights or not at all."""

from pathlib import Path
from typing import Any

from torch.serialization import MAGIC_NUMBER
lazy import timm
lazy import torchvision
lazy from timm.data import infer_imagenet_subset, resolve_model_data_config

from robustbench_clo.data.labels import imagenet_info
from robustbench_clo.errors import CloBenchError, explained, unknown_name
from robustbench_clo.models.wrappers import Normalized

GOOGLENET = "googlenet"
ELSEWHERE = ("hf-hub:", "hf_hub:", "local-dir:")
OFFLINE_FIX = "Check the name and the network, or load local weights with --checkpoint."


def pretrained_names() -> list[str]:
    return [GOOGLENET, *timm.list_pretrained()]


def has_weights(name: str) -> bool:
    return timm.is_model_pretrained(name)


def load_pretrained(name: str) -> Normalized:
    if name == GOOGLENET:
        return _googlenet()
    if not name.startswith(ELSEWHERE):
        require_architecture(name)
        if not has_weights(name):
            raise CloBenchError(f"timm has no trained weights for {name}. Give yours with --checkpoint.")
    with explained(f"The weights of {name} could not be loaded", OFFLINE_FIX):
        network: Any = timm.create_model(name, pretrained=True)
    if network.num_classes < 2:
        raise CloBenchError(f"{name} has no classifier head, only features. Choose a fine-tuned tag.")
    config = network.pretrained_cfg
    subset = infer_imagenet_subset(network)
    class_names = config.get("label_names") or (imagenet_info(subset).label_names() if subset else None)
    if isinstance(class_names, dict):
        class_names = [class_names.get(str(index), str(index)) for index in range(network.num_classes)]
    return Normalized(network, with_tag(name, config), resolve_model_data_config(network), class_names)


def with_tag(name: str, config: dict[str, Any]) -> str:
    """Which of an architecture's weights a bare name stands for may change between releases of timm."""
    return name if "." in name or ":" in name or not config.get("tag") else f"{name}.{config['tag']}"


def load_checkpoint(name: str, checkpoint: Path, size: int | None) -> Normalized:
    """The architecture with the checkpoint's head size. Every weight must come from the file."""
    require_architecture(name)
    if not checkpoint.is_file():
        raise CloBenchError(f"There is no checkpoint {checkpoint}.")
    _refuse_retired_format(checkpoint)
    with explained(f"{checkpoint} cannot be read", "Give a .safetensors file, or a state dict from torch.save."):
        weights = timm.models.load_state_dict(str(checkpoint), weights_only=True)
    with explained(f"{checkpoint} does not fit {name}", "Name the architecture and --size that it was trained with."):
        config: Any = timm.get_pretrained_cfg(name)
        head = config.classifier if isinstance(config.classifier, str) else config.classifier[0]
        network = timm.create_model(
            name, num_classes=len(weights[f"{head}.weight"]), img_size=size if config.fixed_input_size else None
        )
        network.load_state_dict(weights)
    return Normalized(network, f"{name} ({checkpoint.name})", resolve_model_data_config(network), None)


def _refuse_retired_format(checkpoint: Path) -> None:
    with explained(f"{checkpoint} cannot be read"), checkpoint.open("rb") as file:
        start = file.read(32)
    if MAGIC_NUMBER.to_bytes(10, "little") in start:
        raise CloBenchError(
            f"{checkpoint} has the format from before torch 1.6, which torch can only read by running code in it. "
            "If you trust the file, save it again with "
            "torch.save(torch.load(OLD, map_location='cpu', weights_only=False), NEW)."
        )


def require_architecture(name: str) -> None:
    known = timm.list_pretrained() if "." in name else timm.list_models()
    if name not in known:
        hint = "Give a timm name or file.py:factory. See `clo-bench list models`."
        raise unknown_name("model", name, [GOOGLENET, *known], hint)


def _googlenet() -> Normalized:
    weights = torchvision.models.GoogLeNet_Weights.IMAGENET1K_V1
    with explained("The weights of googlenet could not be loaded", "Check the network."):
        network = torchvision.models.googlenet(weights=weights)
    preset = weights.transforms()
    preprocessing = {
        "input_size": (3, preset.crop_size[0], preset.crop_size[0]),
        "interpolation": preset.interpolation.value,
        "crop_pct": preset.crop_size[0] / preset.resize_size[0],
        "mean": preset.mean,
        "std": preset.std,
    }
    return Normalized(network, GOOGLENET, preprocessing, imagenet_info().label_names())
