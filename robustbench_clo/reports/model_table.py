"""The table of models by budgets, which `evaluate` prints for several models and writes for `--table`."""

from collections.abc import Iterator, Sequence
from typing import Any

from robustbench_clo.evaluation.report import ModelReport
from robustbench_clo.records.scores import Row
from robustbench_clo.records.wording import attack_text, budget_text
from robustbench_clo.reports.tables import Cell, Table, percentage, with_interval

LEGEND = (
    "Accuracy in percent, with 95% Wilson intervals. Attacks bound robust accuracy from above, and certificates from "
    "below. ≤ marks a search that had not converged."
)
SETTINGS = "model", "defense", "dataset", "attack", "attack_version", "setting", "source", "target", "region", "queries"
SHARES = "attack_acc", "certified_acc", "success_rate", "target_success"


def model_table(models: Sequence[ModelReport]) -> Table:
    """A line for each model and attack. What all lines share goes in the title, and the rest gets a column."""
    lines = [(model, rows) for model in models for rows in model.by_attack]
    settings = [_settings(model, rows[0]) for model, rows in lines]
    shared = {name: text for name, text in settings[0].items() if all(each[name] == text for each in settings)}
    table = []
    for (model, rows), own in zip(lines, settings, strict=True):
        first = rows[0]
        cells = {"model": Cell(" + ".join(filter(None, (first.model, first.defense))))}
        cells |= {name: Cell(text) for name, text in own.items() if name not in shared}
        cells |= {"clean": percentage(first.clean_acc, first.clean_acc_ci)}
        attacked = {
            _heading(row): percentage(row.attack_acc, row.attack_acc_ci, "≤" * (not row.converged)) for row in rows
        }
        table.append(cells | attacked)
        if first.certified_acc is not None and rows == model.by_attack[-1]:
            proven = {_heading(row): percentage(row.certified_acc, row.certified_acc_ci) for row in rows}
            table.append({"model": Cell(f"{cells['model']}, certified")} | proven)
    return Table.of(", ".join(shared.values()) or "Accuracy", table)


def _settings(model: ModelReport, row: Row) -> dict[str, str]:
    height, width = model.manifests[0].framing.size
    return {
        "data": row.dataset + ", own classes only" * row.restricted_classes,
        "images": f"{row.n:,} images of {height}×{width}",
        "attack": attack_text(row),
        "effort": f"{row.queries:,} passes",
    }


def _heading(row: Row) -> str:
    """A share of the image keeps that name, since it may give each model another side."""
    return f"{row.budget} patch" if str(row.budget).endswith("%") else budget_text(row)


def unlike(models: Sequence[ModelReport]) -> Iterator[str]:
    """Say where the models' figures cannot be compared as they stand."""
    manifests = [model.manifests[0] for model in models]
    if len({tuple(sorted(each.image_keys)) for each in manifests}) > 1:
        yield "The models were scored on different images, so their figures cannot be compared directly."
    if len({each.framing.size for each in manifests}) > 1:
        yield "The models were attacked at different image sizes, where one budget means different things. See --size."
    if len(models) > 1 and manifests[0].setup.normalisation:
        yield "--mean and --std were applied to every model."


def csv_rows(models: Sequence[ModelReport]) -> list[dict[str, Any]]:
    """The same lines with numbers as numbers. A budget's columns end in it, as `attack_acc_4` does."""
    lines = []
    for rows in (rows for model in models for rows in model.by_attack):
        first = rows[0]
        line = {name: getattr(first, name) for name in (*SETTINGS, "n")}
        line |= with_interval("clean_acc", first.clean_acc, first.clean_acc_ci)
        for row in rows:
            for share in (share for share in SHARES if getattr(row, share) is not None):
                line |= with_interval(f"{share}_{row.budget}", getattr(row, share), getattr(row, f"{share}_ci"))
            line |= {f"{name}_{row.budget}": getattr(row, name) for name in ("median_pixels", "converged")}
        lines.append(line | {"flags": " ".join(dict.fromkeys(flag for row in rows for flag in row.flags))})
    return lines


def flat(row: Row) -> dict[str, Any]:
    """A row with one number or text in each column."""
    values, columns = vars(row), dict[str, Any]()
    for name, value in values.items():
        if f"{name}_ci" in values:
            columns |= with_interval(name, value, values[f"{name}_ci"])
        elif not name.endswith("_ci"):
            columns[name] = value
    return columns | {"flags": " ".join(row.flags)}
