"""Chooses what the figures show: for each set of images and threat, one evaluation of each leading classifier."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from robustbench_clo.records.scores import Row
from robustbench_clo.reports.ranking import BoardRow, grouped, task_titles
from robustbench_clo.reports.results import Result

MAX_FIGURE_SETS, MAX_CLASSIFIERS = 8, 10


@dataclass(frozen=True)
class Curve:
    name: str
    results: list[Result]
    """By budget."""
    rows: list[Row]
    """Their best known figures."""
    focus: Result
    """At the largest budget that most classifiers share."""

    def class_name(self, label: int) -> str:
        return self.focus.manifest.class_names.get(label, f"class {label}")


@dataclass(frozen=True)
class FigureSet:
    title: str
    curves: list[Curve]
    left_out: int


def figure_sets(places: Sequence[BoardRow]) -> list[FigureSet]:
    """In the order of the tables, so the ranked come first."""
    place_of = {place.result: place for place in places}
    titles, found = task_titles(list(place_of)), []
    for task in grouped(place_of, lambda result: result.task)[:MAX_FIGURE_SETS]:
        by_budget = grouped(sorted(task, key=lambda result: result.pixels), lambda result: result.pixels)
        common = max(reversed(by_budget), key=lambda results: len({result.classifier for result in results}))[0].pixels
        curves = []
        for own in grouped(task, lambda result: result.classifier):
            # Its strongest kind of evaluation. One attack may have been run a budget at a time.
            strongest = min(own, key=lambda each: (not place_of[each].rank, each.row.setting, -each.row.queries))
            alike = sorted((each for each in own if _kind(each) == _kind(strongest)), key=lambda each: each.pixels)
            results = [min(equals, key=_robust) for equals in grouped(alike, lambda each: each.pixels)]
            name = place_of[strongest].name + (
                "" if place_of[strongest].rank else f" ({strongest.row.attack}, not ranked)"
            )
            rows = [place_of[each].known.row for each in results]
            curves.append(Curve(name, results, rows, min(results, key=lambda each: abs(each.pixels - common))))
        curves.sort(
            key=lambda each: (
                not place_of[each.focus].rank,
                -each.focus.row.queries,
                place_of[each.focus].rank or -_robust(each.focus),
            )
        )
        if len({curve.focus.row.queries for curve in curves}) > 1:
            curves = [replace(curve, name=f"{curve.focus.row.queries:,} passes: {curve.name}") for curve in curves]
        threat = "pixels" if task[0].row.threat == "pixels" else "a patch"
        title = f"{titles[task[0].task]}, against {threat}"
        found.append(FigureSet(title, curves[:MAX_CLASSIFIERS], max(0, len(curves) - MAX_CLASSIFIERS)))
    return found


def _kind(result: Result) -> object:
    row = result.row
    return result.manifest.identity.attack, row.queries, row.source, row.target


def _robust(result: Result) -> int:
    return result.row.n_robust
