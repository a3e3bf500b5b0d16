"""Loads a model of any format as a classifier."""

import copy
from pathlib import Path
from typing import Any

from torch import nn

from robustbench_clo.core.errors import CloBenchError, explained
from robustbench_clo.core.types import PathLike
from robustbench_clo.models.folder import is_model_folder, load_folder, read_config
from robustbench_clo.models.foreign import as_module
from robustbench_clo.models.modes import in_eval_mode
from robustbench_clo.models.pretrained import load_checkpoint, load_pretrained, require_architecture
from robustbench_clo.models.spec import ModelSpec
from robustbench_clo.models.wrappers import Described
from robustbench_clo.plugins.usercode import file_of, load_object


def load_model(name: Any, checkpoint: PathLike | None = None, size: int | None = None) -> nn.Module:
    """Load a classifier, which maps RGB images in [0, 1] to logits and does its own normalisation.

    Args:
        name: A timm name, `googlenet`, `hf-hub:REPO`, `local-dir:PATH`, a folder that `train` wrote, or
            `file.py:factory`. It may also be a module, foolbox's `PyTorchModel` or ART's `PyTorchClassifier`.
        checkpoint: A file of weights for a timm architecture, or a folder that `train` wrote around this model.
        size: The input side to build for, if the architecture has a fixed one, as a vision transformer has.

    Returns:
        The classifier, in eval mode unless it was given as an object.

    Example:
        >>> import torch
        >>> model = load_model("resnet18")
        >>> model(torch.rand(1, 3, 224, 224)).shape
        torch.Size([1, 1000])
    """
    spec, weights = ModelSpec.parse(name), Path(checkpoint).expanduser() if checkpoint else None
    if weights and is_model_folder(weights):
        built_for = read_config(weights).network_size
        network = load_model(spec, size=built_for[0] if built_for and built_for[0] == built_for[1] else None)
        return load_folder(weights, copy.deepcopy(network)).eval()
    _refuse_untrained(spec)
    match spec.format, weights:
        case "object", None:
            return as_module(spec.given)
        case "object", _:
            raise CloBenchError("A checkpoint needs the name of a timm architecture as the model.")
        case "folder", None:
            return load_folder(Path(spec.name).expanduser()).eval()
        case "factory", None:
            factory = load_object(spec.name)
            with explained(f"The factory {spec.name} failed"):
                model = factory if isinstance(factory, nn.Module) else factory()
            return in_eval_mode(as_module(model))
        case "factory", _:
            raise CloBenchError("A factory loads its own weights. Its --checkpoint can only be a folder from `train`.")
    return (load_checkpoint(spec.name, weights, size) if weights else load_pretrained(spec.name, size)).eval()


def require_model(spec: ModelSpec) -> None:
    """Refuse a model that `load_model` would refuse, as far as that shows without loading anything."""
    _refuse_untrained(spec)
    if spec.format == "factory":
        file_of(spec.name)
    elif spec.format == "timm":
        require_architecture(spec.name)


def _refuse_untrained(spec: ModelSpec) -> None:
    if spec.format == "built-in":
        raise CloBenchError(f"{spec.name} has no trained weights. Run `clo-bench train`, and give the model's folder.")


def name_of(network: nn.Module, spec: ModelSpec) -> str:
    """The name under which tables show the model."""
    return network.tag if isinstance(network, Described) else Path(spec.name).name or type(network).__name__
