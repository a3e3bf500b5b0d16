"""`--fail-under`, which turns an evaluation into a pass or a fail for continuous integration."""

import re
from collections.abc import Sequence
from fractions import Fraction

from robustbench_clo.core.errors import CloBenchError
lazy from robustbench_clo.records.scores import Row
lazy from robustbench_clo.records.wording import budget_text

FAIL_UNDER_HELP = "Exit with status 1 if any row's attack accuracy is below this, given as 0.6 or 60%."


def parse_threshold(text: str) -> Fraction:
    """Read `0.6`, `60%` or `60` exactly, so that an accuracy equal to the threshold passes."""
    found = re.fullmatch(r"\s*(\d{1,9}\.?\d{0,20}|\.\d{1,20})\s*(%?)\s*", text)
    if not found or (number := Fraction(found[1])) > 100:
        raise CloBenchError(f"--fail-under {text} is no accuracy. Give a share as 0.6, or a percentage as 60%.")
    if not found[2] and 1 < number < 2:  # read as a percentage, a share just above 1 would let almost anything pass
        raise CloBenchError(f"--fail-under {text} is more than all images. If it is a percentage, write {found[1]}%.")
    return number / 100 if found[2] or number > 1 else number


def judge(rows: Sequence[Row], threshold: Fraction) -> tuple[bool, str]:
    """Return whether all rows reach the threshold, and a sentence that says so."""
    lowest = min(rows, key=lambda row: Fraction(row.n_robust, row.n))
    kept = f"{lowest.model} keeps {lowest.n_robust:,} of {lowest.n:,} images ({lowest.attack_acc:.1%})"
    where, bar = f"under {lowest.attack} at {budget_text(lowest)}", f"--fail-under {float(100 * threshold):g}%"
    where += " within the region" * (lowest.region is not None)
    if Fraction(lowest.n_robust, lowest.n) < threshold:
        return False, f"Failed {bar}: {kept} {where}."
    # A model's last row at a budget is its worst case.
    deciding = {(row.model, row.budget): row for row in rows}.values()
    is_weak = not all(row.converged and row.setting == "adaptive" for row in deciding)
    doubt = " The attack was not adaptive or had not converged, so a stronger one may fail it." * is_weak
    aim = " It aimed at a target, so one that accepts any wrong class may fail it." * (lowest.target is not None)
    return True, f"Passed {bar}: at the lowest, {kept} {where}.{doubt}{aim}"
