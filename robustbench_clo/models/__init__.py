"""Classifiers: modules from RGB images in [0, 1] to logits."""

import copy
import os
from pathlib import Path
from typing import Any

from torch import nn

from robustbench_clo.errors import CloBenchError, explained
from robustbench_clo.models.architectures import OWN
from robustbench_clo.models.folder import is_model_folder, is_unfinished, load_folder, read_config
from robustbench_clo.models.foreign import as_module
from robustbench_clo.models.modes import in_eval_mode
from robustbench_clo.models.pretrained import (
    ELSEWHERE,
    GOOGLENET,
    load_checkpoint,
    load_pretrained,
    require_architecture,
)
from robustbench_clo.models.wrappers import Described
from robustbench_clo.usercode import file_of, load_object, names_file


def load_model(name: Any, checkpoint: str | os.PathLike[str] | None = None, size: int | None = None) -> nn.Module:
    """A classifier from a timm name, `googlenet`, a model folder, `file.py:factory` or a module.

    `checkpoint` is a file of weights for a timm architecture, or a folder that `train` wrote around this model.
    """
    if checkpoint and is_model_folder(checkpoint):
        built_for = read_config(Path(checkpoint)).network_size
        network = load_model(name, size=built_for[0] if built_for and built_for[0] == built_for[1] else None)
        return load_folder(Path(checkpoint).expanduser(), copy.deepcopy(network)).eval()
    if not isinstance(name, str | os.PathLike):
        if checkpoint:
            raise CloBenchError("A checkpoint needs the name of a timm architecture as the model.")
        return as_module(name)
    if is_model_folder(name) and not checkpoint:
        return load_folder(Path(name).expanduser()).eval()
    name = str(name)
    if is_unfinished(name):
        raise CloBenchError(f"The training of {name} is unfinished. Run its `clo-bench train` command again.")
    _refuse_untrained(name)
    if not names_file(name):
        return (
            load_checkpoint(name, Path(checkpoint).expanduser(), size) if checkpoint else load_pretrained(name, size)
        ).eval()
    if checkpoint:
        raise CloBenchError("A factory loads its own weights. Its --checkpoint can only be a folder from `train`.")
    factory = load_object(name)
    with explained(f"The factory {name} failed"):
        model = factory if isinstance(factory, nn.Module) else factory()
    return in_eval_mode(as_module(model))


def require_model(name: str) -> None:
    """Refuse a name that `load_model` would, as far as that shows without loading anything."""
    _refuse_untrained(name)
    if names_file(name):
        file_of(name)
    elif not (is_model_folder(name) or name == GOOGLENET or name.startswith(ELSEWHERE)):
        require_architecture(name)


def _refuse_untrained(name: str) -> None:
    if "/" in name and ":" not in name and not names_file(name) and not is_model_folder(name):
        raise CloBenchError(f"{name} is no model folder. Give one that `clo-bench train` wrote, or a timm name.")
    if name in OWN:
        raise CloBenchError(f"{name} has no trained weights. Train it with `clo-bench train`, and give its folder.")


def name_of(network: nn.Module, spec: str | None) -> str:
    return network.tag if isinstance(network, Described) else Path(spec).name if spec else type(network).__name__
