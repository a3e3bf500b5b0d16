"""`available` lists the names that the options take. It imports only what a list needs, since torch is slow to load."""

from typing import Literal

from robustbench_clo.core.errors import unknown_name
from robustbench_clo.measures.names import MEASURES
from robustbench_clo.models.zoo_entries import ENTRIES
from robustbench_clo.plugins.summaries import summaries
lazy from robustbench_clo.data.catalog import CATALOG
lazy from robustbench_clo.models.architectures import SUMMARIES
lazy from robustbench_clo.models.counterparts import summaries as counterparts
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
        described = SUMMARIES | counterparts()
        return described | {name: "" for name in pretrained_names() if name not in described}
    if kind == "zoo":
        return {f"zoo:{name}": entry.summary for name, entry in ENTRIES.items()}
    if kind == "measures":
        return dict(MEASURES)
    if kind == "datasets":
        return {name: entry.summary for name, entry in CATALOG.items()}
    if kind not in ("attacks", "defenses"):
        raise unknown_name("kind", kind, [], "Choose attacks, defenses, models, zoo, datasets or measures.")
    return dict(summaries(kind))
