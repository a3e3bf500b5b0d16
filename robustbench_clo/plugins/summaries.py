"""Reads each installed plugin's one-line summary without importing it, since most plugins import torch."""

import ast
from functools import cache
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path
from typing import Literal


@cache
def summaries(kind: Literal["attacks", "defenses"]) -> dict[str, str]:
    """The first line of each plugin module's docstring."""
    return {entry.name: _summary(entry.module) for entry in sorted(entry_points(group=f"robustbench_clo.{kind}"))}


def _summary(module: str) -> str:
    spec = find_spec(module)
    if spec is None or not str(spec.origin).endswith(".py"):
        return ""
    return (ast.get_docstring(ast.parse(Path(str(spec.origin)).read_bytes())) or "").partition("\n")[0]
