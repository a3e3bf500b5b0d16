"""How a task is set up, in a form that can be stored."""

import os
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from robustbench_clo.chains import Stored, listed, stored
from robustbench_clo.data.catalog import catalog_name
from robustbench_clo.models.folder import is_model_folder
from robustbench_clo.registry import is_file_plugin
from robustbench_clo.usercode import names_file


class Recipe(BaseModel, frozen=True):
    """How to set a task up. None stands where the Python API was handed an object."""

    model: str | None
    checkpoint: str | None = None
    defense: Stored = None
    dataset: str | None
    split: str | None = None
    size: int | None = None
    test_size: bool = False
    crop: float | None = None
    label_map: dict[str, int] | str | None = None
    restrict_classes: bool = False
    limit: int | None = None
    seed: int = 0
    keep_trained_on: bool = False
    selection: int = 1
    """The version of the rule by which `limit` chooses rows."""


def locate(spec: Any) -> str | None:
    """A model, defense or data set's name in a form that holds from any folder, or None for an object."""
    if not isinstance(spec, str | os.PathLike):
        return None
    if isinstance(spec, str) and spec.startswith("local-dir:"):
        return f"local-dir:{Path(spec.removeprefix('local-dir:')).expanduser().resolve()}"
    return str(Path(spec).expanduser().absolute()) if names_file(str(spec)) or is_model_folder(spec) else str(spec)


def locate_defenses(specs: Any) -> Stored:
    """None if one of them is an object."""
    if not all(isinstance(spec, str) for spec in listed(specs)):
        return None
    return stored([str(locate(spec)) if is_file_plugin(spec) else spec for spec in listed(specs)])


def locate_dataset(dataset: Any) -> str | None:
    if not isinstance(dataset, str | os.PathLike):
        return None
    path = Path(dataset).expanduser()
    return catalog_name(dataset) or str(path.resolve() if path.exists() else dataset)
