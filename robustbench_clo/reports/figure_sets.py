"""Chooses what the figures show: for each scenario (images and kind of threat), a curve for each top model or arm."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from robustbench_clo.records.scores import Row
from robustbench_clo.reports.arms import mean_row
from robustbench_clo.reports.boards import Line, lines_of
from robustbench_clo.reports.ranking import BoardRow, grouped, scenario_titles
from robustbench_clo.reports.results import Result

MAX_FIGURE_SETS, MAX_CLASSIFIERS = 8, 10


@dataclass(frozen=True)
class Curve:
    name: str
    style: int
    """The number of its colour and marker."""
    results: list[Result]
    """One result for each budget, from the smallest up. For an arm, they are those of its first seed."""
    rows: list[Row]
    """The best known accuracies at these budgets, as means over an arm's seeds."""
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


def styles_of(board_rows: Sequence[BoardRow]) -> dict[str, int]:
    """Number the arms by name, so that each has one colour whatever its rank, the budget and the threat."""
    return {arm: number for number, arm in enumerate(sorted({board_row.arm for board_row in board_rows}))}


def scenarios_of(board_rows: Sequence[BoardRow]) -> dict[str, list[BoardRow]]:
    """The rows of each scenario under its title, in the order of the tables, so that the ranked ones come first."""
    titles, found = scenario_titles([each.result for each in board_rows]), {}
    for group in grouped(board_rows, lambda each: each.result.scenario):
        result = group[0].result
        found[f"{titles[result.scenario]}, against {'a patch' if result.row.side else 'pixels'}"] = group
    return found


def figure_sets(board_rows: Sequence[BoardRow]) -> list[FigureSet]:
    styles, found = styles_of(board_rows), []
    for title, group in list(scenarios_of(board_rows).items())[:MAX_FIGURE_SETS]:
        lines = sorted(lines_of(group), key=_pixels)
        common = _pixels(max(reversed(grouped(lines, _pixels)), key=lambda at: len({line[0].arm for line in at}))[0])
        ranked = {line[0].arm for line in lines if line[0].rank}
        faced = Counter(attack for attack, _ in {(_attack_of(line), line[0].arm) for line in lines})
        curves = {own[0][0].arm: _curve(own, styles, common, faced) for own in grouped(lines, lambda line: line[0].arm)}
        best = sorted(curves, key=lambda arm: (arm not in ranked, -_focus_accuracy(curves[arm])))[:MAX_CLASSIFIERS]
        shown = [curves[arm] for arm in best]
        if len({curve.focus.row.queries for curve in shown}) > 1:
            shown = [replace(curve, name=f"{curve.focus.row.queries:,} passes: {curve.name}") for curve in shown]
        found.append(FigureSet(title, shown, len(curves) - len(shown)))
    return found


def _curve(own: list[list[BoardRow]], styles: dict[str, int], focus_pixels: int, faced: Counter[object]) -> Curve:
    """One arm under one attack, which may have been run one budget at a time.

    That is a ranked attack if there is one, and then the one that most arms faced, so that curves can be compared.
    """

    def preference(line: Line) -> tuple[bool, str, int, int]:
        return not line[0].rank, line[0].result.row.setting, -faced[_attack_of(line)], -line[0].result.row.queries

    chosen = min(own, key=preference)
    alike = grouped((line for line in own if _attack_of(line) == _attack_of(chosen)), _pixels)
    points = [min(equals, key=lambda line: (-len(line), line[0].result.row.n_robust)) for equals in alike]
    results, first = [min(line, key=lambda each: each.name).result for line in points], chosen[0]
    rows = [mean_row([each.known.row for each in line]) for line in points]
    remark = "" if first.rank else f" ({first.result.row.attack}, not ranked)"
    focus = min(results, key=lambda each: abs(each.pixels - focus_pixels))
    return Curve(first.arm + remark, styles[first.arm], results, rows, focus)


def _attack_of(line: Line) -> object:
    row = line[0].result.row
    return line[0].result.manifest.identity.attack.name, row.queries, row.source is None, row.target


def _pixels(line: Line) -> int:
    return line[0].result.pixels


def _focus_accuracy(curve: Curve) -> float:
    return curve.rows[curve.results.index(curve.focus)].attack_acc
