"""The result of `certify`: certified accuracy at each budget, as rows, a table and a figure."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
lazy import pandas as pd

from robustbench_clo.core.intervals import Interval
from robustbench_clo.core.threats import Kind
from robustbench_clo.evaluation.report import ModelReport
from robustbench_clo.plotting.plots import label, styled
from robustbench_clo.records.record import Record
from robustbench_clo.records.scores import Row

PROVEN = "#1a6b3c"


@dataclass(frozen=True)
class CertifiedRow:
    """What is proven at one budget. Rates are fractions, and `_ci` fields are 95% Wilson intervals."""

    model: str
    defense: str | None
    dataset: str
    threat: Kind
    budget: int | str
    side: int | None
    n: int
    clean_acc: float
    clean_acc_ci: Interval
    certified_acc: float
    certified_acc_ci: Interval
    median_radius: int | None
    """The run's largest number of pixels, or side of a patch, at which at least half of the images are certified.

    It is 0 if half are only correct, and None if not even that. At the run's largest budget it is a lower bound.
    """
    seconds_per_image: float
    """The time that one image's label and all its certificates took."""

    @property
    def radius(self) -> int:
        """The budget as a number of pixels, or as the side of the patch."""
        return self.side or int(self.budget)


def certified_rows(rows: Sequence[Row]) -> list[CertifiedRow]:
    """Turn the scores of a run without an attack, from its smallest budget to its largest, into certified rows."""
    held = [row.side or int(row.budget) for row in rows if (row.certified_acc or 0) >= 0.5]
    median = max(held, default=0 if rows[0].clean_acc >= 0.5 else None)
    seconds = sum(row.seconds for row in rows) / rows[0].n
    shared = [name for name in CertifiedRow.__dataclass_fields__ if name in Row.__dataclass_fields__]
    return [
        CertifiedRow(**{name: getattr(row, name) for name in shared}, median_radius=median, seconds_per_image=seconds)
        for row in rows
    ]


@dataclass(frozen=True)
class CertifiedReport:
    rows: list[CertifiedRow]
    """One row for each budget that was asked for."""
    curve: list[CertifiedRow]
    """The same rows, together with those of smaller budgets."""
    notes: list[str]
    """Sentences that say how the defense was chosen, and what the scores do and do not show."""
    _evaluation: ModelReport

    @property
    def defense(self) -> str | None:
        """The defense that the figures hold for, as `evaluate` and `export` take it."""
        return self.rows[0].defense

    def records(self) -> Iterator[Record]:
        """The record of each image at each budget of the curve. Its `certified` says whether the proof holds."""
        return self._evaluation.records()

    def to_frame(self) -> pd.DataFrame:
        """The curve as a DataFrame."""
        return pd.DataFrame(map(asdict, self.curve))

    @styled
    def figure(self) -> Figure:
        """Plot certified accuracy against the budget, starting from the clean accuracy at zero."""
        first, figure = self.curve[0], Figure((7, 4), layout="constrained")
        panel, radii = figure.subplots(), [0, *(row.radius for row in self.curve)]
        low, high = zip(first.clean_acc_ci, *(row.certified_acc_ci for row in self.curve), strict=True)
        # A certificate also holds for every smaller budget, so each value extends to the left.
        panel.fill_between(radii, low, high, step="pre", color=PROVEN, alpha=0.15, linewidth=0, label="95% interval")
        shares = [first.clean_acc, *(row.certified_acc for row in self.curve)]
        panel.step(radii, shares, "o-", where="pre", color=PROVEN, markersize=4, label="proven against any attack")
        panel.axhline(first.clean_acc, color="grey", linestyle=":", label="clean accuracy")
        panel.set(ylim=(0, 1.02), ylabel="certified accuracy")
        panel.set_xlabel("side of the attacker's patch" if first.side else "pixels that the attacker may change")
        title = f"{label(first.model, 50)} on {label(first.dataset, 24)}\n{label(first.defense or '', 80)}"
        panel.set_title(title, fontsize=9)
        panel.xaxis.set_major_locator(MaxNLocator(integer=True))
        panel.yaxis.set_major_formatter(PercentFormatter(1))
        panel.legend(frameon=False, fontsize=9)
        return figure

    def __repr__(self) -> str:
        first = self.rows[0]
        proven = ", ".join(f"{row.certified_acc:.1%} at {row.budget}" for row in self.rows)
        return f"<{first.model} with {first.defense}: {first.clean_acc:.1%} clean; certified: {proven}>"
