"""The page's tables of models by budgets: one for the ranked rows of a scenario, and one for the others."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from robustbench_clo.records.publishing import portable_plugin
from robustbench_clo.records.wording import attack_text, budget_text
from robustbench_clo.reports.arms import mean_row
from robustbench_clo.reports.boards import Line, accuracy_cells, mean_rows, share_cell
from robustbench_clo.reports.ranking import grouped
from robustbench_clo.reports.tables import Cell, Table, number


def short_titles(boards: Sequence[Sequence[Line]]) -> list[str]:
    """Name each board by its budget, and by its effort too if another board has the same budget."""
    firsts = [board[0][0] for board in boards]
    budgets = [budget_text(first.result.row) for first in firsts]
    return [
        budget if budgets.count(budget) == 1 else first.board[first.board.rindex(f"{budget}, ") :]
        for budget, first in zip(budgets, firsts, strict=True)
    ]


def is_further_search(board: Sequence[Line], boards: Sequence[Sequence[Line]]) -> bool:
    """Whether a larger board has the same budget and all of its models, and so shows their best known accuracy."""

    def entries(lines: Sequence[Line]) -> set[tuple[str, int]]:
        return {(line[0].arm, line[0].result.pixels) for line in lines}

    return any(entries(board) < entries(other) for other in boards)


def overview(boards: Sequence[Sequence[Line]]) -> Table:
    """The best known accuracy of each model on each board, with the certified one below it."""
    titles, models = short_titles(boards), dict[str, dict[str, Cell]]()
    for title, board in zip(titles, boards, strict=True):
        for line in board:
            cells = accuracy_cells(*mean_rows(line))
            start = {"model": Cell(line[0].arm), "clean": cells["clean"]} | dict.fromkeys(titles, Cell(""))
            proven = f"certified {cells['certified'].text}" if cells["certified"].text else ""
            models.setdefault(line[0].arm, start)[title] = replace(cells["best known"], aside=proven)

    def order(cells: dict[str, Cell]) -> tuple[int, float]:
        values = [value for title in usual if (value := cells[title].value) is not None]
        return -len(values), -fmean(values or [0])

    most = max(map(len, boards))
    usual = [title for title, board in zip(titles, boards, strict=True) if 2 * len(board) > most]
    return Table.of(
        "", [each | {"clean": replace(each["clean"], aside="")} for each in sorted(models.values(), key=order)]
    )


def unranked(lines: Sequence[Line]) -> Table:
    """A line for each model and attack, with the accuracy that this attack left at each budget."""
    budgets = [budget_text(line[0].result.row) for line in sorted(lines, key=lambda line: line[0].result.pixels)]
    rows = []
    for run in grouped(lines, lambda line: (line[0].arm, _attack(line), line[0].result.row.queries, line[0].reason)):
        first = run[0][0]
        cells = {"model": Cell(first.arm), "attack": Cell(_attack(run[0])), "passes": number(first.result.row.queries)}
        cells |= {"clean": accuracy_cells(*mean_rows(run[0]))["clean"]} | dict.fromkeys(budgets, Cell(""))
        for row in (mean_row([each.result.row for each in line]) for line in reversed(run)):
            cells[budget_text(row)] = share_cell(row, "attack_acc", row.converged)
        rows.append(cells | {"why not": Cell(first.reason)})
    return Table.of("", rows)


def _attack(line: Line) -> str:
    return portable_plugin(attack_text(line[0].result.row))
