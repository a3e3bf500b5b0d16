"""Words for a row's settings, which the terminal, the tables and the pages share."""

from robustbench_clo.records.scores import Row

RULE_TEXTS = {"random": "a random wrong class of each image", "runner-up": "the runner-up class of each image"}


def share(value: float) -> str:
    """A whole percentage, which says 0% or 100% only where that is exact."""
    digits = next((digits for digits in range(4) if 0 < round(100 * value, digits) < 100), 0)
    return f"{value:.{digits}%}"


def budget_text(row: Row) -> str:
    return f"{row.side}×{row.side} patch" if row.side else f"{row.budget} pixel{'s' * (row.budget != 1)}"


def region_text(row: Row) -> str:
    return f"within a region of {100 * row.region:.3g}% of the image" if row.region else ""


def target_text(row: Row) -> str:
    return "" if row.target is None else f"aimed at {RULE_TEXTS.get(str(row.target), f'class {row.target}')}"


def attack_text(row: Row) -> str:
    """The attack with all that limits it, as in `npixel (adaptive), aimed at class 3`."""
    setting = f"transferred from {row.source}" if row.source else row.setting
    return ", ".join(filter(None, (f"{row.attack} ({setting})", target_text(row), region_text(row))))
