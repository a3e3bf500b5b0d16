"""Each image's best edit so far. Whatever looks like a success goes to the verifier before it counts."""

import torch
from torch import Tensor

from robustbench_clo.core.edits import UNUSED, Edits, row_numbers
from robustbench_clo.core.logits import goal_margin, margin
from robustbench_clo.core.threats import Pixels, Threat, on_device
from robustbench_clo.search.verifier import Outcome, Verifier

NOISE_DECAY = 0.05
"""On a random model the best margin is partly luck, so each later trial raises it by this fraction of the noise."""


class BestEdits:
    def __init__(
        self, verifier: Verifier, threat: Threat, margin_error: float, previous: BestEdits | None, device: torch.device
    ) -> None:
        """`margin_error` is how far the margins of the fast engine may lie from the verifier's.

        The state lies on `device`. The verifier judges on the CPU, so only likely successes travel there.
        """
        self._verifier, self._threat, self._margin_error = verifier, threat, margin_error
        self._fits, self._labels = on_device(threat, device).fits, verifier.labels.to(device)
        self._targets = None if verifier.targets is None else verifier.targets.to(device)
        self._read_noise()
        rows = row_numbers(self._labels)
        self.edits = Edits.empty(len(rows), threat.count, device)
        self.logits: Tensor = (previous.logits if previous else verifier.clean_logits).to(device, copy=True)
        outcomes = previous.outcomes if previous else verifier.outcomes(rows.cpu(), verifier.clean_logits)
        self.outcomes: Tensor = outcomes.to(device, copy=True)
        self.margins = self.margins_of(rows, self.logits)
        if previous:
            self.edits[rows] = previous.edits

    def margins_of(self, rows: Tensor, logits: Tensor) -> Tensor:
        return goal_margin(logits, rows, self._labels, self._targets)

    def update(self, rows: Tensor, edits: Edits, logits: Tensor) -> Tensor:
        """Keep the best edits. Likely successes go to the verifier, whose logits replace the fast ones."""
        fits = self._fits(edits.positions)
        # Reduced precision may overflow where fp32 does not. The verifier stops the run if it sees NaN too.
        failed = (~logits.isfinite().all(1)).nonzero()[:, 0]
        if len(failed):
            logits[failed] = self._replay(rows[failed], edits[failed], Pixels(edits.positions.shape[1]))[0]
        margins = self.margins_of(rows, logits)
        threshold = self._margin_error - self._required_margin[rows]
        wrong_class = margin(logits, self._labels[rows]) <= threshold
        expected = torch.where(margins <= threshold, Outcome.SUCCESS, wrong_class * Outcome.WRONG_CLASS)
        pending = fits & (self.outcomes[rows] < expected)
        while pending.any():
            chosen = lowest_per_row(rows, margins, pending)
            logits[chosen] = self._submit(rows[chosen], edits[chosen])
            pending[chosen] = False
            pending &= self.outcomes[rows] < expected

        margins = self.margins_of(rows, logits)
        self.margins.index_add_(0, rows, NOISE_DECAY * self._noise[rows])
        untried = (self.edits.positions[rows] == UNUSED).all(1)  # even a harmless edit is a record of what was tried
        better = fits & (self.outcomes[rows] == Outcome.ROBUST) & (untried | (margins < self.margins[rows]))
        chosen = lowest_per_row(rows, margins, better)
        self._keep(rows[chosen], edits[chosen], logits[chosen])
        return logits

    def _submit(self, rows: Tensor, edits: Edits) -> Tensor:
        """Have the verifier judge one edit per row, and keep those that improve their image's outcome."""
        logits, outcomes = self._replay(rows, edits, self._threat)
        improved = (outcomes > self.outcomes[rows]).nonzero()[:, 0]
        self.outcomes[rows[improved]] = outcomes[improved]
        self._keep(rows[improved], edits[improved], logits[improved])
        return logits

    def _replay(self, rows: Tensor, edits: Edits, threat: Threat) -> tuple[Tensor, Tensor]:
        """The verifier's logits and outcomes."""
        device, rows = rows.device, rows.cpu()
        logits = self._verifier.replay(rows, edits.to("cpu"), threat)
        self._read_noise()
        return logits.to(device), self._verifier.outcomes(rows, logits).to(device)

    def _read_noise(self) -> None:
        """On a random model, the verifier measures these anew with each replay."""
        self._noise = self._verifier.noise.to(self._labels.device)
        self._required_margin = self._verifier.required_margin.to(self._labels.device)

    def _keep(self, rows: Tensor, edits: Edits, logits: Tensor) -> None:
        self.edits[rows], self.logits[rows], self.margins[rows] = edits, logits, self.margins_of(rows, logits)


def last_per_row(rows: Tensor) -> Tensor:
    """For each distinct row, the index of its last entry. On a GPU, any of several writes to one row may win."""
    return lowest_per_row(rows, -row_numbers(rows), torch.ones_like(rows, dtype=torch.bool))


def lowest_per_row(rows: Tensor, values: Tensor, eligible: Tensor) -> Tensor:
    """For each distinct row, the index of its eligible entry with the lowest value."""
    entries = eligible.nonzero()[:, 0]
    entries = entries[values[entries].argsort(stable=True)]
    entries = entries[rows[entries].argsort(stable=True)]
    counts = rows[entries].unique_consecutive(return_counts=True)[1]
    return entries[counts.cumsum(0) - counts]
