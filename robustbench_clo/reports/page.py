"""The leaderboard as one self-contained HTML file, with a section for each scenario."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from robustbench_clo.core.files import key_of
from robustbench_clo.plotting.palette import character_of, color_of
from robustbench_clo.reports.boards import Line, cells_of, lines_of
from robustbench_clo.reports.caveats import caveats_of
from robustbench_clo.reports.commands import LABEL_MAP_FILE, join_command
from robustbench_clo.reports.details import details_of
from robustbench_clo.reports.figure_sets import Curve, FigureSet, scenarios_of, styles_of
from robustbench_clo.reports.figures import as_svg
from robustbench_clo.reports.gallery import examples
from robustbench_clo.reports.overview import is_further_search, overview, short_titles, unranked
from robustbench_clo.reports.panels import panels_of
from robustbench_clo.reports.ranking import BoardRow, grouped
from robustbench_clo.reports.rendering import render
from robustbench_clo.reports.tables import Cell, Table, as_csv, number

MAX_CLASSES = 1000
FIRST_COLUMNS = "rank", "model", "best known", "certified", "clean", "flags"
"""These come first, since a phone shows no more without scrolling."""


def as_html(
    board_rows: Sequence[BoardRow],
    figure_sets: Sequence[FigureSet],
    title: str,
    notes: Sequence[str],
    gallery: int,
    dataset: Any,
) -> bytes:
    """Render the page, with `gallery` attacked images for each classifier."""
    drawn = {each.title: _figures(each, gallery, dataset) for each in figure_sets}
    sections = [_section(name, rows) | drawn.get(name, {}) for name, rows in scenarios_of(board_rows).items()]
    return render(
        "leaderboard.html",
        title=title,
        notes=notes,
        sections=sections,
        csv=as_csv([each.flat for each in board_rows]),
        styles=styles_of(board_rows),
        color_of=color_of,
        character_of=character_of,
        label_map_file=LABEL_MAP_FILE,
    )


def _section(title: str, board_rows: Sequence[BoardRow]) -> dict[str, Any]:
    first, lines = board_rows[0].result, lines_of(board_rows)
    boards = grouped((line for line in lines if line[0].rank), lambda line: line[0].board_key)
    main = [board for board in boards if not is_further_search(board, boards)]
    boards = main + [board for board in boards if is_further_search(board, boards)]
    details = {own[0].arm: details_of(own) for own in grouped(board_rows, lambda each: each.arm)}
    own_caveats = (note for each in details.values() for seed in each.seeds for note in seed.description.caveats)
    others = [line for line in lines if not line[0].rank]
    keeper = max(grouped(board_rows, lambda each: each.result.store.root), key=len)[0].result
    return {
        "title": title,
        "threat": "A patch" if first.row.side else "Pixels",
        "caveats": list(dict.fromkeys([*own_caveats, *caveats_of(board_rows)])),
        "overview": overview(main) if len(main) > 1 else None,
        "boards": [
            {"id": board[0][0].board_key[:8], "name": name, "table": _board(board)}
            for name, board in zip(short_titles(boards), boards, strict=True)
        ],
        "start": max(boards, key=len)[0][0].board_key[:8] if boards else first.scenario[:8],
        "unranked": unranked(others) if others else None,
        "details": details,
        "ids": {arm: key_of(first.scenario, arm)[:8] for arm in details},
        "join": join_command(keeper.store, keeper.manifest) if boards and keeper.manifest.setup.by_content else "",
    }


def _board(lines: Sequence[Line]) -> Table:
    """Each p names the model that it compares with, since a reader may sort the rows."""
    rows = []
    for line in lines:
        cells = cells_of(line)
        cells["p"] = replace(cells["p"], aside=f"vs {line[0].p_against}" if line[0].p_against else "")
        rows.append({name: cells[name] for name in (*FIRST_COLUMNS, *cells) if name != "n"})
    return Table.of(lines[0][0].board, rows)


def _figures(figure_set: FigureSet, gallery: int, dataset: Any) -> dict[str, Any]:
    curves = figure_set.curves
    return {
        "figure_set": figure_set,
        "plots": [(panel, as_svg(panel)) for panel in panels_of(curves)],
        "classes": [(curve, _classes(curve)) for curve in curves],
        "galleries": [
            (curve, shown) for curve in curves if gallery and (shown := [*examples(curve, gallery, dataset)])
        ],
    }


def _classes(curve: Curve) -> Table:
    """A table of each class's scores, with the lowest F1 under attack first."""
    clean, attacked = curve.focus.clean.classes, curve.focus.attacked.classes
    pairs = sorted(zip(clean, attacked, strict=True), key=lambda pair: pair[1].f1)
    rows = []
    for pair in pairs[:MAX_CLASSES]:
        cells = {"class": Cell(curve.class_name(pair[0].label)), "n": number(pair[0].n)}
        for state, scores in zip(("clean", "attacked"), pair, strict=True):
            shares = {"precision": scores.precision, "recall": scores.recall, "F1": scores.f1}
            cells |= {f"{name}, {state}": number(100 * share, ".1f") for name, share in shares.items()}
        rows.append(cells)
    return Table.of("", rows)
