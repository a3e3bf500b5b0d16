"""One model's results in sentences for a reader who is no specialist."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from robustbench_clo.core.intervals import Interval
from robustbench_clo.records.manifest import Manifest
from robustbench_clo.records.scores import Row
from robustbench_clo.records.wording import RULE_TEXTS, share
from robustbench_clo.search.checks import UNKNOWN_TRAINING

ENOUGH_IMAGES = 400
"""With this many images, no 95% interval reaches further than 5 points to either side."""


class Check(NamedTuple):
    question: str
    status: Literal["passed", "handled", "caution", "not checked"]
    answer: str


def span(interval: Interval) -> str:
    return " to ".join(map(share, interval))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def edit(row: Row) -> str:
    return f"one {row.side}×{row.side} square" if row.side else count(int(row.budget), "pixel")


def headline_row(rows: Sequence[Row]) -> Row:
    """The smallest budget with the lowest accuracy, or the largest if the attack broke nothing."""
    lowest = min(rows, key=lambda row: row.n_robust)
    return lowest if lowest.n_robust < lowest.n_correct else rows[-1]


def verdict(row: Row) -> str:
    """The result at one budget, in one sentence that claims no more than was shown."""
    change = f"{edit(row)} of each image{' within the allowed region' * bool(row.region)}"
    clean, attacked = share(row.clean_acc), share(row.attack_acc)
    if not row.n_correct:
        return "The model got every image wrong before any attack, so this test says nothing about its robustness."
    if "chance" in row.flags:
        return f"At {clean} on untouched images the model does no better than guessing, so this test says little."
    effect = f"cut the model's accuracy from {clean} to {attacked}"
    if row.setting != "adaptive":
        effect = effect if row.n_robust < row.n_correct else f"left the model's accuracy at {clean}"
        return f"Changing {change} without tailoring the change to the model {effect}; a real attacker may do more."
    proof = f"; {share(row.certified_acc)} is proven to withstand any such attack" if row.certified_acc else ""
    if row.n_robust == row.n_correct:
        doubt = ", which is no proof that it cannot be done" if row.converged else ", but a stronger search might"
        return f"Changing {change} did not lower the model's accuracy of {clean} in this test{proof or doubt}."
    doubt = ", and a stronger search may cut it further" * (not row.converged)
    return f"An attacker who changed {'up to ' * (not row.side and row.budget != 1)}{change} {effect}{doubt}{proof}."


def checks(rows: Sequence[Row], manifest: Manifest, flags: set[str]) -> Iterator[Check]:
    """What could make the figures misleading, and whether it does. `flags` are those of all attacks."""
    row = headline_row(rows)
    confirmed = "Every edit that counts was checked against the allowed size, and run again through the original model."
    yield Check("Are the attacks real?", "passed", confirmed)
    yield from _on_the_search(rows, row)
    spread = f"On many more such images, this attack would probably leave an accuracy of {span(row.attack_acc_ci)}."
    if row.n < ENOUGH_IMAGES:
        yield Check("Were there enough images?", "caution", f"A sample of {count(row.n, 'image')} is small. {spread}")
    else:
        yield Check("Were there enough images?", "passed", spread)
    yield _on_guessing(row, manifest)
    yield _on_masking(row, flags)
    if "random" in flags:
        yield Check("Does the model repeat its answers?", "handled", "No, so each answer is the majority of many runs.")
    if manifest.trained_on or UNKNOWN_TRAINING in flags:
        seen = f"was trained on {manifest.trained_on:,}" if manifest.trained_on else "may have been trained on some"
        yield Check("Were the images new to the model?", "caution", f"It {seen} of them, which flatters it.")


def _on_the_search(rows: Sequence[Row], row: Row) -> Iterator[Check]:
    question = "Was the attack tailored to this model?"
    if row.setting != "adaptive":
        how = "made on another model" if row.source else "chosen without searching on this model for each image"
        yield Check(question, "caution", f"No. The edits were {how}, so withstanding them does not show robustness.")
        return
    yield Check(question, "passed", "Yes. It searched on this model for each image, as a determined attacker would.")
    question = "Did the search run long enough?"
    if unfinished := sum(not each.converged for each in rows):
        where = f", at {unfinished} of the {len(rows)} sizes of edit" * (len(rows) > 1)
        more = "A longer or stronger search may fool the model more often, so figures marked ≤ mean “at most”."
        yield Check(question, "caution", f"Perhaps not{where}. {more}")
    else:
        yield Check(question, "passed", "Yes. It had stopped finding new ways to fool the model.")
    if row.target is not None:
        aim = RULE_TEXTS.get(str(row.target)) or "one class"
        answer = f"No. It aimed at {aim}. An attacker who accepts any wrong answer may succeed more often."
        yield Check("Was any wrong answer the goal?", "caution", answer)


def _on_guessing(row: Row, manifest: Manifest) -> Check:
    question = "Does the model work on these images?"
    figures = f"It got {share(row.clean_acc)} of them right, where guessing gets {share(manifest.chance)}."
    if "chance" in row.flags or row.clean_acc_ci[0] <= manifest.chance:
        return Check(
            question, "caution", f"{figures} That is too close to luck. The labels or the model's setup may be wrong."
        )
    return Check(question, "passed", figures)


def _on_masking(row: Row, flags: set[str]) -> Check:
    question = "Does the model only look robust by hindering the search?"
    if row.setting != "adaptive":
        return Check(question, "not checked", "No search was run on it.")
    if flags & {"labels-only", "scores-beat-gradients"}:
        return Check(question, "caution", "It may. It gives the search little to go by, or misleads it.")
    if flags & {"probabilities", "saturated", "hidden-gradients", "no-gradients"}:
        return Check(
            question, "handled", "It hides some of the signals that a search uses, and this one worked around it."
        )
    return Check(question, "passed", "No sign of that was found in its scores or gradients.")
