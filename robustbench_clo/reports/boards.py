"""The leaderboard's tables, and the columns that they show."""

from collections.abc import Sequence
from itertools import groupby

from robustbench_clo.reports.ranking import SHARES, BoardRow
from robustbench_clo.reports.tables import Cell, Table, number, percentage

TITLES = dict(zip(SHARES, ("clean", "attacked", "best known", "certified", "δ", "β"), strict=True))
BOUNDS = {"attack_acc": "≤", "best_known_acc": "≤", "beta": "≤", "delta": "≥"}
LEGEND = (
    "Percent, with 95% Wilson intervals. Attacks bound robust accuracy from above, and certificates from below. "
    "≤ marks a search that had not converged. Rows are ranked by the best known accuracy, which counts every "
    "stored edit that fits the threat; all passes are those of the searches behind it. "
    "p is McNemar's test against the next row. Rows are checked for contradictions, and are not replayed: "
    "`clo-bench verify` does that. Passes, convergence, latency and private names rest on their authors' word."
)


def boards(board_rows: Sequence[BoardRow]) -> list[Table]:
    """One table for each board, and one for the rows that are not ranked."""
    by_board = groupby(board_rows, lambda board_row: board_row.board)
    return [Table.of(title or "Not ranked", list(map(_cells, group))) for title, group in by_board]


def _cells(board_row: BoardRow) -> dict[str, Cell]:
    flat, row = board_row.flat, board_row.result.row
    cells = {"rank": number(board_row.rank), "model": Cell(board_row.name)}
    if not board_row.board:
        source = f" from {row.source}" if row.source else ""
        cells |= {
            "data": Cell(row.dataset),
            "region": Cell(f"{100 * row.region:.3g}% #{board_row.result.region[:4]}" if row.region else "", row.region),
            "budget": Cell(str(row.budget), board_row.result.pixels),
            "attack": Cell(row.attack + source),
            "passes": number(row.queries),
            "why not": Cell(board_row.reason),
        }
    for share, title in TITLES.items():
        bound = BOUNDS.get(share, "") * (not flat["converged"])
        cells[title] = percentage(flat[share], (flat[f"{share}_low"], flat[f"{share}_high"]), bound)
    return cells | {
        "all passes": number(flat["best_known_queries"]),
        "p": number(board_row.p_next, ".2g"),
        "n": number(row.n),
        "parameters": number(flat["parameters"]),
        "ms": number(flat["latency_ms"], ".3g" if (flat["latency_ms"] or 0) < 999 else ",.0f"),
        "flags": Cell(flat["flags"] or ""),
    }
