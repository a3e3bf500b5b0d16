"""Tables, and their CSV and Markdown. Text from users is escaped, so that it cannot run as a formula or as markup."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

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


def _filled(rows: Sequence[Mapping[str, Cell]], name: str) -> bool:
    return any(name in row and row[name].text for row in rows)


def number(value: float | None, form: str = ",") -> Cell:
    """A cell with the value in this format, or an empty cell for None."""
    return Cell("" if value is None else format(value, form), value)


def as_csv(rows: Sequence[Mapping[str, Any]]) -> bytes:
    """The rows as UTF-8 with a byte order mark, without which Excel misreads all but ASCII."""

    def safe(value: Any) -> Any:
        return "'" * bool(FORMULA.match(value)) + printable(value) if isinstance(value, str) else value

    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(name for row in rows for name in row)))
    writer.writeheader()
    writer.writerows({name: safe(value) for name, value in row.items()} for row in rows)
    return text.getvalue().encode("utf-8-sig")


def as_markdown(tables: Sequence[Table], notes: Sequence[str]) -> bytes:
    def text(value: object) -> str:
        return re.sub(r"([\\`*_\[\]<>|&~$#])", r"\\\1", printable(str(value)))

    blocks = []
    for table in tables:
        rule = ["--:" if numeric else "---" for numeric in table.numeric]
        lines = [map(text, table.header), rule, *(map(text, row) for row in table.rows)]
        blocks += [f"## {text(table.title)}", "\n".join(f"| {' | '.join(line)} |" for line in lines)]
    return "\n\n".join([*blocks, *map(text, notes)]).encode() + b"\n"
