"""Chooses what the figures show: for each scenario (images and kind of threat), a curve for each top classifier."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from robustbench_clo.records.scores import Row
from robustbench_clo.reports.ranking import BoardRow, grouped, scenario_titles
from robustbench_clo.reports.results import Result

MAX_FIGURE_SETS, MAX_CLASSIFIERS = 8, 10


@dataclass(frozen=True)
class Curve:
    name: str
    results: list[Result]
    """One result for each budget, from the smallest up."""
    rows: list[Row]
    """The best known accuracies at these budgets."""
    focus: Result
    """The result for figures of a single budget. It is the nearest to the budget that most classifiers share."""

    def class_name(self, label: int) -> str:
        return self.focus.manifest.class_names.get(label, f"class {label}")


@dataclass(frozen=True)
class FigureSet:
    title: str
    curves: list[Curve]
    left_out: int
    """How many further classifiers the figures have no room for."""


def figure_sets(board_rows: Sequence[BoardRow]) -> list[FigureSet]:
    """One set for each scenario, in the order of the tables, so that the ranked ones come first."""
    board_row_of = {board_row.result: board_row for board_row in board_rows}
    titles, found = scenario_titles(list(board_row_of)), []

    def order(curve: Curve) -> tuple[bool, int, int]:
        rank = board_row_of[curve.focus].rank
        return not rank, -curve.focus.row.queries, rank or -_robust(curve.focus)

    for results in grouped(board_row_of, lambda result: result.scenario)[:MAX_FIGURE_SETS]:
        by_budget = grouped(sorted(results, key=lambda result: result.pixels), lambda result: result.pixels)
        common = max(reversed(by_budget), key=lambda group: len({result.classifier for result in group}))[0].pixels
        by_classifier = grouped(results, lambda result: result.classifier)
        curves = sorted((_curve(own, board_row_of, common) for own in by_classifier), key=order)
        if len({curve.focus.row.queries for curve in curves}) > 1:
            curves = [replace(curve, name=f"{curve.focus.row.queries:,} passes: {curve.name}") for curve in curves]
        threat = "pixels" if results[0].row.threat == "pixels" else "a patch"
        title = f"{titles[results[0].scenario]}, against {threat}"
        found.append(FigureSet(title, curves[:MAX_CLASSIFIERS], max(0, len(curves) - MAX_CLASSIFIERS)))
    return found


def _curve(own: list[Result], board_row_of: dict[Result, BoardRow], focus_pixels: int) -> Curve:
    """One classifier's results under its strongest attack, which may have been run one budget at a time."""
    strongest = min(own, key=lambda each: (not board_row_of[each].rank, each.row.setting, -each.row.queries))
    alike = sorted((each for each in own if _attack_of(each) == _attack_of(strongest)), key=lambda each: each.pixels)
    results = [min(equals, key=_robust) for equals in grouped(alike, lambda each: each.pixels)]
    remark = "" if board_row_of[strongest].rank else f" ({strongest.row.attack}, not ranked)"
    focus = min(results, key=lambda each: abs(each.pixels - focus_pixels))
    rows = [board_row_of[each].known.row for each in results]
    return Curve(board_row_of[strongest].name + remark, results, rows, focus)


def _attack_of(result: Result) -> object:
    row = result.row
    return result.manifest.identity.attack, row.queries, row.source, row.target


def _robust(result: Result) -> int:
    return result.row.n_robust
