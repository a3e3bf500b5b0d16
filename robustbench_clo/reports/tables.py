"""Tables, as DataFrames, CSV, Markdown and HTML. Users' text is escaped, so it cannot run as a formula or as markup."""

import html
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

lazy import pandas as pd

from robustbench_clo.core.intervals import Interval, percent
from robustbench_clo.core.text import printable

FORMULA = re.compile(r"\s*[=+@-]")
"""Matches text that a spreadsheet would run as a formula."""


@dataclass(frozen=True)
class Cell:
    text: str
    value: float | None = None
    """The number that the cell sorts by, if it holds one."""
    aside: str = ""
    """The confidence interval, which is shown beside or below the text."""

    def __str__(self) -> str:
        return f"{self.text} {self.aside}".rstrip()


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]

    @classmethod
    def of(cls, title: str, rows: Sequence[Mapping[str, Cell]]) -> Table:
        """Build a table from rows of named cells, leaving out the columns that are empty throughout."""
        header = [name for name in dict.fromkeys(name for row in rows for name in row) if _filled(rows, name)]
        return cls(title, header, [[row.get(name, Cell("")) for name in header] for row in rows])

    @property
    def numeric(self) -> list[bool]:
        return [any(cell.value is not None for cell in column) for column in zip(*self.rows, strict=True)]

    def to_frame(self) -> pd.DataFrame:
        """The table's text as a DataFrame, with its intervals and its ≤."""
        return pd.DataFrame([[printable(str(cell)) for cell in row] for row in self.rows], columns=list(self.header))

    def _repr_html_(self) -> str:
        return for_notebook([self], [])


def _filled(rows: Sequence[Mapping[str, Cell]], name: str) -> bool:
    return any(name in row and row[name].text for row in rows)


def number(value: float | None, form: str = ",") -> Cell:
    """A cell with the value in this format, or an empty cell for None."""
    return Cell("" if value is None else format(value, form), value)


def percentage(share: float | None, interval: Interval | None, bound: str = "") -> Cell:
    """A cell with a share and its interval, or an empty one for None. `bound` is ≤ or ≥ if it is only a bound."""
    if share is None or interval is None:
        return Cell("")
    text, aside = percent(share, interval)
    return Cell(bound + text, share, aside)


def with_interval(name: str, share: float | None, interval: Interval | None) -> dict[str, float | None]:
    """The three columns that a share has in a CSV file or a DataFrame."""
    low, high = interval or (None, None)
    return {name: share, f"{name}_low": low, f"{name}_high": high}


def as_frame(rows: Iterable[Mapping[str, Any]], columns: Sequence[str] | None = None) -> pd.DataFrame:
    """The rows as a DataFrame. None becomes NaN, so that a column without values is still one of numbers."""
    return pd.DataFrame(rows, columns=columns).fillna(math.nan).infer_objects()


def for_notebook(tables: Sequence[Table], notes: Sequence[str]) -> str:
    """The tables and notes as a fragment of HTML, in which a notebook's MathJax leaves dollar signs alone."""

    def paragraph(text: str, tag: str) -> str:
        return f"<{tag}>{html.escape(printable(text))}</{tag}>"

    parts = [
        paragraph(each.title, "h4") + each.to_frame().rename(columns=printable).to_html(index=False) for each in tables
    ]
    parts += [paragraph(note, "p") for note in notes]
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def as_csv(rows: Sequence[Mapping[str, Any]]) -> bytes:
    """The rows as UTF-8 with a byte order mark, without which Excel misreads all but ASCII."""

    def safe(value: Any) -> Any:
        return "'" * bool(FORMULA.match(value)) + printable(value) if isinstance(value, str) else value

    # As objects, since pandas would write a whole number as 1.0 in a column that has gaps.
    frame = pd.DataFrame([{name: safe(value) for name, value in row.items()} for row in rows], dtype=object)
    text: str = frame.to_csv(index=False, lineterminator="\r\n")
    return text.encode("utf-8-sig")


def as_markdown(tables: Sequence[Table], notes: Sequence[str]) -> bytes:
    def text(value: object) -> str:
        return re.sub(r"([\\`*_\[\]<>|&~$#])", r"\\\1", printable(str(value)))

    blocks = []
    for table in tables:
        rule = ["--:" if numeric else "---" for numeric in table.numeric]
        lines = [map(text, table.header), rule, *(map(text, row) for row in table.rows)]
        blocks += [f"## {text(table.title)}", "\n".join(f"| {' | '.join(line)} |" for line in lines)]
    return "\n\n".join([*blocks, *map(text, notes)]).encode() + b"\n"
