"""The leaderboard's tables, and the columns that they show."""

from collections.abc import Sequence
from statistics import fmean

from robustbench_clo.records.scores import Row
from robustbench_clo.reports.arms import mean_row
from robustbench_clo.reports.ranking import BoardRow, grouped
from robustbench_clo.reports.tables import Cell, Table, number, percentage

NOT_RANKED = "Not ranked"
LEGEND = (
    "Percent, with 95% Wilson intervals. Attacks bound robust accuracy from above, and certificates from below. "
    "≤ marks a search that had not converged. Rows are ranked by the best known accuracy, which counts every "
    "stored edit that fits the threat; all passes are those of the searches behind it. δ is the accuracy that the "
    "row's own attack took, and β the share of the clean accuracy that it left. The seeds of an arm are averaged. "
    "p is McNemar's test against the next row. Rows are checked for contradictions, and are not replayed: "
    "`clo-bench verify` does that. Passes, convergence, latency and private names rest on their authors' word."
)

type Line = Sequence[BoardRow]
"""What one line of a table shows: a model's row, or the rows of an arm's seeds."""


def lines_of(board_rows: Sequence[BoardRow]) -> list[list[BoardRow]]:
    """Group the seeds of each arm that were attacked in the same way."""
    repeats: dict[object, int] = {}

    def key(board_row: BoardRow) -> object:
        result, row = board_row.result, board_row.result.row
        way = board_row.board_key or (
            result.scenario,
            row.budget,
            row.attack,
            row.queries,
            row.target,
            board_row.reason,
        )
        # Further runs of one model are no seeds, and get lines of their own.
        repeats[way, board_row.name] = repeat = repeats.get((way, board_row.name), 0) + 1
        return way, board_row.arm, repeat

    return grouped(board_rows, key)


def boards(board_rows: Sequence[BoardRow]) -> list[Table]:
    """One table for each board, and one for the rows that are not ranked."""
    by_board = grouped(lines_of(board_rows), lambda line: line[0].board_key)
    return [Table.of(lines[0][0].board or NOT_RANKED, list(map(cells_of, lines))) for lines in by_board]


def share_cell(row: Row, share: str, is_converged: bool = True, sign: str = "≤") -> Cell:
    return percentage(getattr(row, share), getattr(row, f"{share}_ci"), sign * (not is_converged))


def mean_rows(line: Line) -> tuple[Row, Row]:
    """The seeds' mean under the line's own attack, and under all known ones."""
    return mean_row([each.result.row for each in line]), mean_row([each.known.row for each in line])


def accuracy_cells(row: Row, best: Row) -> dict[str, Cell]:
    return {
        "clean": share_cell(row, "clean_acc"),
        "attacked": share_cell(row, "attack_acc", best.converged),
        "best known": share_cell(best, "attack_acc", best.converged),
        "certified": share_cell(best, "certified_acc"),
    }


def cells_of(line: Line) -> dict[str, Cell]:
    first = line[0]
    row, best = mean_rows(line)
    cells = {"rank": number(first.rank), "model": Cell(first.arm)}
    if not first.board:
        source = f" from {row.source}" if row.source else ""
        cells |= {
            "data": Cell(row.dataset),
            "region": Cell(f"{100 * row.region:.3g}% #{first.result.region[:4]}" if row.region else "", row.region),
            "budget": Cell(str(row.budget), first.result.pixels),
            "attack": Cell(row.attack + source),
            "passes": number(row.queries),
            "why not": Cell(first.reason),
        }
    accuracies = [100 * each.known.row.attack_acc for each in line]
    spread = f"({min(accuracies):.1f}–{max(accuracies):.1f})"
    latency = min(filter(None, (each.latency_ms for each in line)), default=None)
    cells |= accuracy_cells(row, best) | {
        "δ": share_cell(row, "delta", best.converged, "≥"),
        "β": share_cell(row, "beta", best.converged),
        "seeds": Cell(str(len(line)), len(line), spread) if len(line) > 1 else Cell(""),
        "all passes": number(round(fmean(each.known.searches.total() for each in line))),
        "p": number(first.p_next, ".2g"),
        "n": number(row.n),
        "parameters": number(first.result.manifest.parameters),
        "ms": number(latency, ".3g" if (latency or 0) < 999 else ",.0f"),
        "flags": Cell(" ".join(dict.fromkeys(flag for each in line for flag in each.flags))),
    }
    # `certify` runs no attack, so its rows would seem unbreakable.
    unattacked = ("attacked", "δ", "β", *["best known"] * (best.n_robust == row.n_robust))
    return cells | dict.fromkeys(unattacked if row.attack == "none" else (), Cell(""))
