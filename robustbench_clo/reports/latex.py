"""Tables as LaTeX that fits a page. Text from users is escaped, so that it cannot run as commands."""

from collections.abc import Iterator, Sequence
from textwrap import wrap

from robustbench_clo.core.text import printable
from robustbench_clo.reports.tables import Cell, Table

ESCAPES = str.maketrans(
    {char: f"\\{char}" for char in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "[": "{[}",
        "*": "{*}",
        "δ": r"$\delta$",
        "β": r"$\beta$",
        "≤": r"$\le$",
        "≥": r"$\ge$",
        "×": r"$\times$",
        "−": "$-$",
        "–": "--",
    }
)
PAGE_LINES, CELL_WIDTH = 44, 36
MAX_FLOATS = 16
"""LaTeX can queue only a limited number of floats, so the page is cleared after this many tables."""
FIT_TO_PAGE = r"\ifdefined\resizebox\ifdim\wd0>\textwidth\sbox0{\resizebox{\textwidth}{!}{\usebox0}}\fi\fi\usebox0"


def as_latex(tables: Sequence[Table], notes: Sequence[str]) -> bytes:
    """A fragment for \\input. It needs no package, and with graphicx a wide table shrinks to the page."""
    lines = [line for note in notes for line in (_text(note), "")]
    parts = [(table, number, rows) for table in tables for number, rows in enumerate(_pages(table))]
    for count, (table, number, rows) in enumerate(parts, 1):
        columns = "".join("r" if numeric else "l" for numeric in table.numeric)
        lines += [r"\begin{table*}", rf"\caption{{{_text(table.title)}{', continued' * bool(number)}}}"]
        lines += [r"\centering\scriptsize\setlength{\tabcolsep}{3pt}", rf"\sbox0{{\begin{{tabular}}{{{columns}}}"]
        lines += [r"\hline", " & ".join(map(_text, table.header)) + r" \\", r"\hline"]
        lines += [" & ".join(map(_cell, row)) + r" \\[2pt]" for row in rows]
        lines += [
            r"\hline",
            r"\end{tabular}}%",
            FIT_TO_PAGE,
            r"\end{table*}",
            r"\clearpage" * (count % MAX_FLOATS == 0),
        ]
    return "\n".join(lines).encode()


def _pages(table: Table) -> Iterator[list[Sequence[Cell]]]:
    page: list[Sequence[Cell]] = []
    used = 0
    for row in table.rows:
        height = max(len(_lines(cell)) for cell in row)
        if page and used + height > PAGE_LINES:
            yield page
            page, used = [], 0
        page.append(row)
        used += height
    yield page


def _lines(cell: Cell) -> list[str]:
    if cell.aside:
        return [cell.text, cell.aside]
    return wrap(printable(cell.text), CELL_WIDTH) if len(cell.text) > CELL_WIDTH else [cell.text]


def _cell(cell: Cell) -> str:
    stacked = r"\\".join(map(_text, lines := _lines(cell)))
    side = "r" if cell.aside else "l"
    return rf"\begin{{tabular}}[t]{{@{{}}{side}@{{}}}}{stacked}\end{{tabular}}" if len(lines) > 1 else stacked


def _text(text: str) -> str:
    return printable(text).translate(ESCAPES)
