"""Loads a model of any format as a classifier."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import nn

from robustbench_clo.core.errors import CloBenchError, explained
from robustbench_clo.core.types import PathLike, Size
from robustbench_clo.models.adapting import adapted
from robustbench_clo.models.exports import load_export
from robustbench_clo.models.extras import require_extra
from robustbench_clo.models.fine_tuned import load_checkpoint
from robustbench_clo.models.folder import is_model_folder, load_folder, read_config
from robustbench_clo.models.foreign import as_module
from robustbench_clo.models.from_torchvision import load_torchvision, published_weights
from robustbench_clo.models.from_transformers import load_transformers
from robustbench_clo.models.functions import Called
from robustbench_clo.models.modes import in_eval_mode
from robustbench_clo.models.normalisation import normalised, parse_normalisation
from robustbench_clo.models.pretrained import load_pretrained, require_architecture
from robustbench_clo.models.spec import GOOGLENET, TORCHVISION, TRANSFORMERS, ZOO, ModelSpec
from robustbench_clo.models.wrappers import Described, Normalisation, Standardized
from robustbench_clo.models.zoo import zoo_folder
from robustbench_clo.plugins.usercode import file_of, load_object


def load_model(
    name: Any, checkpoint: PathLike | None = None, size: int | None = None, *, mean: Any = None, std: Any = None
) -> nn.Module:
    """Load a classifier, which maps RGB images in [0, 1] to logits and does its own normalisation.

    Args:
        name: A timm name, `googlenet`, `hf-hub:REPO`, `local-dir:PATH`, `torchvision:NAME`, `transformers:REPO`,
            `zoo:NAME`, `file.onnx`, `file.pt2`, a folder from `train` or transformers, or `file.py:factory`. It may
            also be a module, a function, an exported program, foolbox's `PyTorchModel` or ART's `PyTorchClassifier`.
        checkpoint: A file of weights for a timm or torchvision architecture, or a folder that `train` wrote around
            this model.
        size: The input side to build for, if the architecture has a fixed one, as a vision transformer has, or if an
            export leaves it open.
        mean: What to subtract from the images, as one number or three. It replaces the model's own.
        std: What to divide them by after that.

    Returns:
        The classifier, in eval mode unless it was given as an object.

    Example:
        >>> import torch
        >>> model = load_model("resnet18")
        >>> model(torch.rand(1, 3, 224, 224)).shape
        torch.Size([1, 1000])
    """
    return open_model(ModelSpec.parse(name), checkpoint, size, parse_normalisation(mean, std))


def open_model(
    spec: ModelSpec,
    checkpoint: PathLike | None,
    size: int | None,
    normalisation: Normalisation | None = None,
    size_of_data: Size | None = None,
    reads_normalisation: bool = True,
) -> nn.Module:
    """Load a model. An export that leaves its input size open is built for `size`, or else for that of the data."""
    open_size = (size, size) if size else size_of_data
    weights = Path(checkpoint).expanduser() if checkpoint else None
    if weights and is_model_folder(weights):
        return normalised(_trained_around(spec, weights), normalisation)
    _refuse_untrained(spec)
    if weights is None:
        return normalised(_with_own_weights(spec, size, open_size), normalisation)
    if spec.format == "factory":
        raise CloBenchError("A factory loads its own weights. Its --checkpoint can only be a folder from `train`.")
    if spec.format not in ("timm", "torchvision", "googlenet"):
        raise CloBenchError("A checkpoint needs the name of a timm or torchvision architecture as the model.")
    name = TORCHVISION + GOOGLENET if spec.format == "googlenet" else spec.name
    model = load_checkpoint(name, weights, size, reads_normalisation and not normalisation)
    return normalised(model.eval(), normalisation)


def _with_own_weights(spec: ModelSpec, size: int | None, open_size: Size | None) -> nn.Module:
    def module_of(given: Any) -> nn.Module:
        is_export = isinstance(given, torch.export.ExportedProgram)
        return load_export(given, open_size).eval() if is_export else as_module(given)

    match spec.format:
        case "object":
            return module_of(spec.given)
        case "factory":
            factory = load_object(spec.name)
            with explained(f"The factory {spec.name} failed"):
                model = factory if isinstance(factory, nn.Module) else factory()
            return in_eval_mode(module_of(model))
        case "folder" | "zoo" | "hub" if spec.folder:
            return load_folder(spec.folder, tag=None if spec.format == "folder" else spec.name).eval()
        case "onnx" | "pt2":
            return load_export(_model_file(spec), open_size).eval()
        case "torchvision":
            return load_torchvision(spec.name).eval()
        case "transformers":
            place = spec.name.removeprefix(TRANSFORMERS)
            folder = Path(place).expanduser()
            found = (str(folder), folder.resolve().name) if folder.is_dir() else (place, spec.name)
            return load_transformers(*found).eval()
    return load_pretrained(spec.name, size).eval()


def _trained_around(spec: ModelSpec, folder: Path) -> nn.Module:
    """Load a model folder that `train` wrote around the user's network."""
    config = read_config(folder)
    built_for = config.network_size
    sides = built_for or tuple(config.preprocessing["input_size"][1:])
    square = built_for[0] if built_for and built_for[0] == built_for[1] else None
    network = open_model(spec, None, square, size_of_data=sides)
    return load_folder(folder, adapted(copy.deepcopy(network), sides)).eval()


def _model_file(spec: ModelSpec) -> Path:
    if not (file := Path(spec.name).expanduser()).is_file():
        raise CloBenchError(f"There is no file {file}.")
    return file


def require_model(spec: ModelSpec) -> None:
    """Refuse a model that `load_model` would refuse, as far as that shows without loading anything."""
    _refuse_untrained(spec)
    if spec.format in ("onnx", "transformers"):
        require_extra(spec.format, spec.name)
    if spec.format in ("onnx", "pt2"):
        _model_file(spec)
    elif spec.format == "factory":
        file_of(spec.name)
    elif spec.format == "timm":
        require_architecture(spec.name)
    elif spec.format == "torchvision":
        published_weights(spec.name)
    elif spec.format == "zoo":
        zoo_folder(spec.name.removeprefix(ZOO))


def _refuse_untrained(spec: ModelSpec) -> None:
    if spec.format == "built-in":
        raise CloBenchError(f"{spec.name} has no trained weights. Run `clo-bench train`, and give the model's folder.")


def name_of(network: nn.Module, spec: ModelSpec) -> str:
    """The name under which tables show the model."""
    if isinstance(network, Described):
        return network.tag
    given = network.network if isinstance(network, Standardized) else network
    own_name = getattr(given.function, "__name__", "function") if isinstance(given, Called) else type(given).__name__
    return Path(spec.name).name or own_name
