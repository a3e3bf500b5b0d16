"""What `evaluate` returns: the rows of all models, as objects, DataFrames, tables and a figure."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
lazy import pandas as pd
lazy from matplotlib.figure import Figure

from robustbench_clo.core.errors import CloBenchError, unknown_name
from robustbench_clo.evaluation.report import ModelReport
from robustbench_clo.records.manifest import Manifest
from robustbench_clo.records.record import Record
from robustbench_clo.records.scores import Row
from robustbench_clo.records.success import SuccessCurve, success_curve
from robustbench_clo.reports.latex import as_latex
from robustbench_clo.reports.model_table import LEGEND, csv_rows, flat, model_table, unlike
from robustbench_clo.reports.tables import Table, as_csv, as_frame, as_markdown, for_notebook
lazy from robustbench_clo.plotting.curves import success_figure
lazy from robustbench_clo.reports.api import Leaderboard

TABLE_FORMATS = ".csv", ".md", ".tex"
type MaybeLeaderboard = Leaderboard | None
"""A dataclass evaluates its annotations, which would import the plotting libraries. An alias is left alone."""


@dataclass(frozen=True, repr=False)
class Report:
    """The result of `evaluate`. A notebook shows it as a table of models by budgets."""

    models: list[ModelReport]
    leaderboard: MaybeLeaderboard = None
    """With `board`, that board with these results on it. `models` then has an entry for each threat."""

    @cached_property
    def rows(self) -> list[Row]:
        """For each model, the scores of each attack at each budget, and then its worst case over several attacks."""
        return [row for model in self.models for row in model.rows]

    @cached_property
    def notes(self) -> list[str]:
        """Sentences that say what the scores do and do not show. Those on only some models start with their names."""
        notes = []
        for note in dict.fromkeys(note for model in self.models for note in model.notes):
            names = dict.fromkeys(model.name for model in self.models if note in model.notes)
            notes.append(
                note if len(names) == len({model.name for model in self.models}) else f"{', '.join(names)}: {note}"
            )
        return [*notes, *unlike(self.models)]

    @property
    def manifests(self) -> list[Manifest]:
        return [manifest for model in self.models for manifest in model.manifests]

    @property
    def table(self) -> Table:
        """The table of models by budgets."""
        return model_table(self.models)

    def records(self, attack: str | None = None, model: str | None = None) -> Iterator[Record]:
        """Read an attack's records, one for each image and budget.

        Args:
            attack: The attack's name as the rows give it, or "worst-case". The default is the first attack.
            model: The model's name as the rows give it, which is needed if there are several.

        Returns:
            An iterator over the records.

        Example:
            >>> broken = [record.index for record in report.records() if record.broken]
        """
        first, *others = self._named(model)
        if others and self.leaderboard:
            raise CloBenchError("This report has several runs. Choose one of its `models`, or use records_frame().")
        if others:
            raise CloBenchError(f"This report has several models. Name one, as in records(model={first.name!r}).")
        return first.records(attack)

    def to_frame(self) -> pd.DataFrame:
        """Give the rows as a DataFrame.

        Returns:
            A column for each field of a row, with each interval as `*_low` and `*_high`.

        Example:
            >>> report.to_frame().pivot(index=["model", "attack"], columns="budget", values="attack_acc")
        """
        return as_frame(map(flat, self.rows))

    def records_frame(self, attack: str | None = None, model: str | None = None) -> pd.DataFrame:
        """Give the records as a DataFrame, with the predicted classes in place of the scores.

        Args:
            attack: One attack's name, or "worst-case". The default is all attacks that were run.
            model: One model's name. The default is all models.

        Returns:
            One row for each model, attack, image and budget.

        Example:
            >>> report.records_frame().query("broken").groupby("label").size()
        """
        return as_frame(
            {"model": each.name, "attack": name} | _flat_record(record)
            for each in self._named(model)
            for name, records in ([(attack, each.records(attack))] if attack else each.all_records())
            for record in records
        )

    def success_frame(self) -> pd.DataFrame:
        """Give the attack success rate against the passes spent on each image.

        Returns:
            The columns `model`, `attack`, `budget`, `queries`, `success_rate` and `converged`, with a row wherever
            the rate rises, and at 0 and the last pass. The rate at 0 is what the run's smaller budgets broke.

        Example:
            >>> report.success_frame().query("queries <= 100").groupby("budget").success_rate.max()
        """
        return as_frame(
            {"model": row.model, "attack": row.attack, "budget": row.budget}
            | {"queries": queries, "success_rate": rate, "converged": row.converged}
            for row, curve in self._curves()
            for queries, rate in zip(*curve, strict=True)
        )

    def success_figure(self) -> Figure:
        """Plot `success_frame()`, with a curve for each model, attack and budget.

        Returns:
            A matplotlib figure.

        Example:
            >>> report.success_figure().savefig("success.pdf")
        """
        return success_figure(list(self._curves()))

    def table_as(self, ending: str) -> bytes:
        """The content of a `--table` file with this ending."""
        if ending == ".csv":
            return as_csv(csv_rows(self.models))
        return {".md": as_markdown, ".tex": as_latex}[ending]([self.table], [LEGEND, *self.notes])

    def _curves(self) -> Iterator[tuple[Row, SuccessCurve]]:
        for model in self.models:
            for manifest, rows in zip(model.manifests, model.by_attack, strict=False):  # the worst case has no passes
                found_at = np.concatenate([unit.found_at for unit in model.store.arrays(manifest)], 1)
                yield from ((row, success_curve(row, each)) for row, each in zip(rows, found_at, strict=True))

    def _named(self, name: str | None) -> list[ModelReport]:
        if found := [model for model in self.models if name in (None, model.name)]:
            return found
        names = [model.name for model in self.models]
        raise unknown_name("model", str(name), names, f"This report has {', '.join(names)}.")

    def __repr__(self) -> str:
        return f"Report(rows={self.rows!r}, notes={self.notes!r})"

    def _repr_html_(self) -> str:
        return for_notebook([self.table], [LEGEND, *self.notes])


def _flat_record(record: Record) -> dict[str, Any]:
    """The scores are left out, since a thousand of them for each record would fill the memory."""
    columns = {name: value for name, value in vars(record).items() if not name.endswith("_scores")}
    return columns | {
        "budget": int(record.budget) if record.budget.isdecimal() else record.budget,  # as in the rows, for joins
        "clean_prediction": int(record.clean_scores.argmax()),
        "attacked_prediction": int(record.attacked_scores.argmax()),
        "clean_correct": record.clean_correct,
        "robust": record.robust,
        "broken": record.broken,
        "pixels": len(record.positions),
    }
