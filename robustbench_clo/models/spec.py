"""Tells which format a model has, from the text of `--model`."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from robustbench_clo.core.errors import CloBenchError
from robustbench_clo.models.architectures import BUILT_IN
from robustbench_clo.models.folder import CONFIG, ModelConfig, is_model_folder, is_unfinished, read_config
from robustbench_clo.models.from_hub import hub_folder
from robustbench_clo.models.zoo import zoo_folder
from robustbench_clo.plugins.usercode import names_file

GOOGLENET = "googlenet"
HF_HUB = "hf-hub:", "hf_hub:"
HUB_PREFIXES = *HF_HUB, "local-dir:"
"""The prefixes of models that timm loads from a repository or a folder."""

TORCHVISION, TRANSFORMERS, ZOO = "torchvision:", "transformers:", "zoo:"

type Format = Literal[
    "object",
    "folder",
    "zoo",
    "factory",
    "onnx",
    "pt2",
    "hub",
    "torchvision",
    "transformers",
    "googlenet",
    "built-in",
    "timm",
]


@dataclass(frozen=True)
class ModelSpec:
    """A model as the user named it, with the format that the name stands for."""

    format: Format
    name: str = ""
    """The name as the user wrote it. It is empty for a Python object."""
    given: Any = None
    """The Python object, if the user gave one."""

    @classmethod
    def parse(cls, model: Any) -> ModelSpec:
        if not isinstance(model, str | os.PathLike):
            return model if isinstance(model, cls) else cls("object", given=model)
        return cls(_format_of(str(model)), str(model))

    @property
    def is_architecture(self) -> bool:
        """Whether `train` can build it from scratch. The other formats always come with weights."""
        return self.format in ("built-in", "timm")

    @property
    def runs_code(self) -> bool:
        """Whether loading it can run code from its file, so that only the user may name it."""
        return self.format in ("factory", "pt2")

    @property
    def location(self) -> str | None:
        """The name with any path made absolute, or None for an object."""
        if self.name.startswith("local-dir:"):
            return f"local-dir:{Path(self.name.removeprefix('local-dir:')).expanduser().resolve()}"
        if self.format == "transformers":
            folder = Path(self.name.removeprefix(TRANSFORMERS)).expanduser()
            return f"{TRANSFORMERS}{folder.absolute()}" if folder.is_dir() else self.name
        is_path = self.format in ("folder", "factory", "onnx", "pt2")
        return str(Path(self.name).expanduser().absolute()) if is_path else self.name or None

    @cached_property
    def folder(self) -> Path | None:
        """The model folder that the name stands for, if any. One on the hub is downloaded."""
        if self.format == "zoo":
            return zoo_folder(self.name.removeprefix(ZOO))
        if self.format == "hub" and self.name.startswith(HF_HUB):
            return hub_folder(self.name)
        return Path(self.name).expanduser() if self.format == "folder" else None

    @property
    def config(self) -> ModelConfig | None:
        """The config of a model folder, or None for another format."""
        return read_config(self.folder) if self.folder else None

    def absolute(self) -> ModelSpec:
        return replace(self, name=self.location or "")


def _format_of(name: str) -> Format:
    if name.startswith(TRANSFORMERS):
        return "transformers"
    if name.startswith(ZOO):
        return "zoo"
    if is_model_folder(name):
        return "transformers" if _is_from_transformers(Path(name).expanduser()) else "folder"
    if is_unfinished(name):
        raise CloBenchError(f"The training of {name} is unfinished. Run its `clo-bench train` command again.")
    if names_file(name):
        return "factory"
    if name.startswith(HUB_PREFIXES):
        return "hub"
    if name.startswith(TORCHVISION):
        return "torchvision"
    if (suffix := Path(name).suffix.lower()) in (".onnx", ".pt2"):
        return "onnx" if suffix == ".onnx" else "pt2"
    if suffix in (".pt", ".pth", ".ckpt", ".safetensors", ".bin"):
        raise CloBenchError(
            f"If {name} holds only weights, give it as --checkpoint, and its architecture as --model. If it holds a "
            "whole pickled model, load it in a function and give --model file.py:function."
        )
    if "/" in name and ":" not in name:
        raise CloBenchError(
            f"{name} is not a model folder. Give one that `clo-bench train` wrote, a timm name, or for a "
            "repository on the hub transformers:owner/name or hf-hub:owner/name."
        )
    return named_format(name)


def _is_from_transformers(folder: Path) -> bool:
    with suppress(OSError, TypeError, ValueError):  # reading it as a model folder explains the damage
        return "model_type" in json.loads((folder / CONFIG).read_bytes())
    return False


def named_format(name: str) -> Format:
    """The format of a name that is not a path."""
    return "googlenet" if name == GOOGLENET else "built-in" if name in BUILT_IN else "timm"
