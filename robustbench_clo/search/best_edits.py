"""Each image's best edit so far. Whatever looks like a success goes to the verifier before it counts."""

import torch
from torch import Tensor

from robustbench_clo.core.edits import UNUSED, Edits
from robustbench_clo.core.logits import margin
from robustbench_clo.core.threats import Pixels, Threat
from robustbench_clo.search.verifier import Outcome, Verifier

NOISE_DECAY = 0.05
"""On a random model the best margin is partly luck, so each later trial raises it by this fraction of the noise."""


class BestEdits:
    def __init__(self, verifier: Verifier, threat: Threat, margin_error: float, previous: BestEdits | None) -> None:
        """`margin_error` is how far the margins of the fast engine may lie from the verifier's."""
        self._verifier, self._threat, self._margin_error = verifier, threat, margin_error
        rows = torch.arange(len(verifier.labels))
        self.edits = Edits.empty(len(rows), threat.count)
        self.logits: Tensor = (previous.logits if previous else verifier.clean_logits).clone()
        self.outcomes: Tensor = previous.outcomes.clone() if previous else verifier.outcomes(rows, self.logits)
        self.margins = verifier.margins(rows, self.logits)
        if previous:
            self.edits[rows] = previous.edits

    def update(self, rows: Tensor, edits: Edits, logits: Tensor) -> Tensor:
        """Keep the best edits. Likely successes go to the verifier, whose logits replace the fast ones."""
        verifier = self._verifier
        fits = self._threat.fits(edits.positions)
        # Reduced precision may overflow where fp32 does not. The verifier stops the run if it sees NaN too.
        failed = (~logits.isfinite().all(1)).nonzero()[:, 0]
        if len(failed):
            logits[failed] = verifier.replay(rows[failed], edits[failed], Pixels(edits.positions.shape[1]))
        margins = verifier.margins(rows, logits)
        threshold = self._margin_error - verifier.required_margin[rows]
        wrong_class = margin(logits, verifier.labels[rows]) <= threshold
        expected = torch.where(margins <= threshold, Outcome.SUCCESS, wrong_class * Outcome.WRONG_CLASS)
        pending = fits & (self.outcomes[rows] < expected)
        while pending.any():
            chosen = lowest_per_row(rows, margins, pending)
            logits[chosen] = self._submit(rows[chosen], edits[chosen])
            pending[chosen] = False
            pending &= self.outcomes[rows] < expected

        margins = verifier.margins(rows, logits)
        self.margins.index_add_(0, rows, NOISE_DECAY * verifier.noise[rows])
        untried = (self.edits.positions[rows] == UNUSED).all(1)  # even a harmless edit is a record of what was tried
        better = fits & (self.outcomes[rows] == Outcome.ROBUST) & (untried | (margins < self.margins[rows]))
        chosen = lowest_per_row(rows, margins, better)
        self._keep(rows[chosen], edits[chosen], logits[chosen])
        return logits

    def _submit(self, rows: Tensor, edits: Edits) -> Tensor:
        """Have the verifier judge one edit per row, and keep those that improve their image's outcome."""
        logits = self._verifier.replay(rows, edits, self._threat)
        outcomes = self._verifier.outcomes(rows, logits)
        improved = outcomes > self.outcomes[rows]
        self.outcomes[rows[improved]] = outcomes[improved]
        self._keep(rows[improved], edits[improved], logits[improved])
        return logits

    def _keep(self, rows: Tensor, edits: Edits, logits: Tensor) -> None:
        self.edits[rows], self.logits[rows], self.margins[rows] = edits, logits, self._verifier.margins(rows, logits)


def lowest_per_row(rows: Tensor, values: Tensor, eligible: Tensor) -> Tensor:
    """For each distinct row, the index of its eligible entry with the lowest value."""
    entries = eligible.nonzero()[:, 0]
    entries = entries[values[entries].argsort(stable=True)]
    entries = entries[rows[entries].argsort(stable=True)]
    counts = rows[entries].unique_consecutive(return_counts=True)[1]
    return entries[counts.cumsum(0) - counts]
