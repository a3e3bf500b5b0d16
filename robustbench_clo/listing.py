"""`available` lists the names that the options take. It imports only what a list needs, since torch is slow to load."""

import ast
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from robustbench_clo.core.errors import unknown_name
from robustbench_clo.measures.names import MEASURES
from robustbench_clo.models.zoo_entries import ENTRIES
lazy from robustbench_clo.data.catalog import CATALOG
lazy from robustbench_clo.models.architectures import SUMMARIES
lazy from robustbench_clo.models.counterparts import summaries
lazy from robustbench_clo.models.pretrained import pretrained_names


def available(kind: Literal["attacks", "defenses", "models", "zoo", "datasets", "measures"]) -> dict[str, str]:
    """List the attacks, defenses, models, zoo entries, data sets or measures that can be chosen by name.

    Args:
        kind: What to list.

    Returns:
        Each name with a one-line description, which is empty for most of timm's models.

    Example:
        >>> "npixel" in available("attacks")
        True
    """
    if kind == "models":
        described = SUMMARIES | summaries()
        return described | {name: "" for name in pretrained_names() if name not in described}
    if kind == "zoo":
        return {f"zoo:{name}": entry.summary for name, entry in ENTRIES.items()}
    if kind == "measures":
        return dict(MEASURES)
    if kind == "datasets":
        return {name: entry.summary for name, entry in CATALOG.items()}
    if kind not in ("attacks", "defenses"):
        raise unknown_name("kind", kind, [], "Choose attacks, defenses, models, zoo, datasets or measures.")
    return {entry.name: _summary(entry.module) for entry in sorted(entry_points(group=f"robustbench_clo.{kind}"))}


def _summary(module: str) -> str:
    """Return the first line of a plugin module's docstring, without importing the module."""
    spec = find_spec(module)
    if spec is None or not str(spec.origin).endswith(".py"):
        return ""
    return (ast.get_docstring(ast.parse(Path(str(spec.origin)).read_bytes())) or "").partition("\n")[0]
