"""Tells which format a model has, from the text of `--model`."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from robustbench_clo.core.errors import CloBenchError
from robustbench_clo.models.architectures import BUILT_IN
from robustbench_clo.models.folder import ModelConfig, is_model_folder, is_unfinished, read_config
from robustbench_clo.plugins.usercode import names_file

GOOGLENET = "googlenet"
HUB_PREFIXES = "hf-hub:", "hf_hub:", "local-dir:"
"""The prefixes of models that timm loads from a repository or a folder."""

type Format = Literal["object", "folder", "factory", "hub", "googlenet", "built-in", "timm"]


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
    def location(self) -> str | None:
        """The name with any path made absolute, or None for an object."""
        if self.name.startswith("local-dir:"):
            return f"local-dir:{Path(self.name.removeprefix('local-dir:')).expanduser().resolve()}"
        is_path = self.format in ("folder", "factory")
        return str(Path(self.name).expanduser().absolute()) if is_path else self.name or None

    @property
    def config(self) -> ModelConfig | None:
        """The config of a model folder, or None for another format."""
        return read_config(Path(self.name)) if self.format == "folder" else None

    def absolute(self) -> ModelSpec:
        return replace(self, name=self.location or "")


def _format_of(name: str) -> Format:
    if is_model_folder(name):
        return "folder"
    if is_unfinished(name):
        raise CloBenchError(f"The training of {name} is unfinished. Run its `clo-bench train` command again.")
    if names_file(name):
        return "factory"
    if name.startswith(HUB_PREFIXES):
        return "hub"
    if "/" in name and ":" not in name:
        raise CloBenchError(f"{name} is not a model folder. Give one that `clo-bench train` wrote, or a timm name.")
    return named_format(name)


def named_format(name: str) -> Format:
    """The format of a name that is not a path."""
    return "googlenet" if name == GOOGLENET else "built-in" if name in BUILT_IN else "timm"
