"""The only judge of success: an in-budget 8-bit edit that fools the original fp32 model."""

from collections.abc import Sequence
from dataclasses import replace
from enum import IntEnum
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from robustbench_clo.edits import UNUSED, Edits, to_unit
from robustbench_clo.engine import Engine
from robustbench_clo.errors import CloBenchError
from robustbench_clo.randomness import seeded
from robustbench_clo.threats import Pixels, Threat


class Outcome(IntEnum):
    HELD = 0
    ASTRAY = 1
    """Misclassified, but not yet as the target class."""
    WON = 2


class Referee:
    """Judges edits of one set of 8-bit images."""

    def __init__(self, original: Engine, images: Tensor, labels: Tensor, target: int | None = None) -> None:
        self._original = original
        self.images = to_unit(images).to(original.device, memory_format=torch.channels_last)
        self.labels = labels
        self.target = target
        self.clearance = torch.zeros(len(labels))
        """How far past the boundary a win must lie."""
        self.noise = torch.zeros(len(labels))
        """The standard deviation of the margin that one pass gives."""
        self.clean_logits = self._scores(torch.arange(len(labels)), Edits.empty(len(labels)))
        self._last_marks, self._last_logits = torch.zeros_like(labels), self.clean_logits.clone()

    def judge(self, rows: Tensor, edits: Edits, threat: Threat) -> Tensor:
        """The original model's logits under the edits, which must fit the threat."""
        edits = self.admit(edits)
        if not threat.fits(edits.positions).all():
            raise CloBenchError(f"An edit changes more pixels than the budget of {threat} allows.")
        logits = self.clean_logits[rows]
        # A unit ends by judging every best edit, and most of those were judged when they won.
        marks = [
            hash((edit.tobytes(), color.tobytes()))
            for edit, color in zip(edits.positions.numpy(), edits.colors.numpy(), strict=True)
        ]
        known = torch.tensor(marks) == self._last_marks[rows]
        logits[known] = self._last_logits[rows[known]]
        new = (edits.positions != UNUSED).any(1) & ~known
        if new.any():
            logits[new] = self._scores(rows[new], edits[new])
        for entry in new.nonzero()[:, 0].tolist():  # rows may repeat
            self._last_marks[rows[entry]], self._last_logits[rows[entry]] = marks[entry], logits[entry]
        return logits

    def _scores(self, rows: Tensor, edits: Edits) -> Tensor:
        return finite(self._original.logits(self.images, rows, edits))

    def admit(self, edits: Edits) -> Edits:
        """The canonical form of edits that lie within the image."""
        pixels = self.images.shape[2] * self.images.shape[3]
        if edits.positions.ndim != 2 or edits.colors.shape != (*edits.positions.shape, 3):
            raise CloBenchError("Edits need positions [edits, slots] and colors [edits, slots, 3].")
        if ((edits.positions < UNUSED) | (edits.positions >= pixels)).any() or edits.colors.isnan().any():
            raise CloBenchError("An edit lies outside the image or has a NaN colour.")
        return edits.canonical()

    def outcomes(self, rows: Tensor, logits: Tensor) -> Tensor:
        predicted = logits.argmax(1)
        wrong = predicted != self.labels[rows]
        won = wrong if self.target is None else wrong & (predicted == self.target)
        return wrong.long() + won.long()

    def margins(self, rows: Tensor, logits: Tensor) -> Tensor:
        """How far logits are from the attacker's goal; below zero it is reached."""
        if self.target is None:
            return lead(logits, self.labels[rows])
        return -lead(logits, torch.full_like(rows, self.target))


class Interpreter(Referee):
    """Speaks to a search in the scores that it sees, but with the real referee's verdicts."""

    def __init__(self, view: Engine, images: Tensor, real: Referee) -> None:
        self._real = real
        super().__init__(view, images, real.labels, real.target)

    def _scores(self, rows: Tensor, edits: Edits) -> Tensor:
        scores = super()._scores(rows, edits)
        winners = self._real.judge(rows, edits, Pixels(edits.positions.shape[1])).argmax(1)
        return torch.where((scores.argmax(1) == winners)[:, None], scores, led_by(scores, winners))


class Jury(Referee):
    """Judges a random model by the majority of its labels under fixed seeds. Its scores are shares of the votes."""

    def __init__(
        self, original: Engine, images: Tensor, labels: Tensor, target: int | None, seeds: Sequence[int]
    ) -> None:
        self._seeds = seeds
        super().__init__(original, images, labels, target)

    def _scores(self, rows: Tensor, edits: Edits) -> Tensor:
        # An image's noise depends on its place in the batch, so all images run, and verdicts can be replayed.
        everyone = Edits.empty(len(self.labels), edits.positions.shape[1])
        everyone[rows] = edits
        votes = []
        for seed in self._seeds:
            with seeded(seed, self._original.device):
                logits = super()._scores(torch.arange(len(everyone)), everyone)[rows]
            votes.append(F.one_hot(logits.argmax(1), logits.shape[1]))
        return torch.stack(votes).float().mean(0)


class Rehearsal(Referee):
    """The attacker's stand-in for a referee whom it may not ask. It only tells a search when to stop.

    On a random model a win must clear the noise of the attacker's own draws. For a transfer nothing is enough,
    since the most confident edit travels best.
    """

    DRAWS = 12

    def __init__(self, view: Engine, images: Tensor, labels: Tensor, target: int | None, transfer: bool) -> None:
        self._transfer = transfer
        super().__init__(view, images, labels, target)
        if transfer:
            self.clearance[:] = torch.inf

    def _scores(self, rows: Tensor, edits: Edits) -> Tensor:
        if self._transfer:
            return super()._scores(rows, edits)
        single = replace(self._original, draws=1)
        logits = torch.stack([finite(single.logits(self.images, rows, edits)) for _ in range(self.DRAWS)])
        self.clearance[rows] = torch.stack([self.margins(rows, draw) for draw in logits]).std(0)
        self.noise[rows] = self.clearance[rows] / self._original.draws**0.5
        return logits.mean(0)

    def outcomes(self, rows: Tensor, logits: Tensor) -> Tensor:
        wrong = lead(logits, self.labels[rows]) < -self.clearance[rows]
        return wrong.long() + (wrong & (self.margins(rows, logits) < -self.clearance[rows])).long()


def referee_for(
    original: Engine, images: Tensor, labels: Tensor, target: int | None, jury_seeds: Sequence[int]
) -> Referee:
    if jury_seeds:
        return Jury(original, images, labels, target, jury_seeds)
    return Referee(original, images, labels, target)


def lead(logits: Tensor, classes: Tensor) -> Tensor:
    """Each row's logit for its class, less the best other."""
    column = classes[:, None].to(logits.device)
    return logits.gather(1, column)[:, 0] - logits.scatter(1, column, -torch.inf).amax(1)


def led_by(scores: Tensor, winners: Tensor) -> Tensor:
    """The scores with these classes in the lead. Where they were behind, the lead is slight, and keeps a slope."""
    column = winners[:, None]
    rival = scores.scatter(1, column, -torch.inf).amax(1, keepdim=True)
    least = 0.01 + 1e-6 * rival.detach().abs()
    return scores.scatter(1, column, rival + least + F.softplus(scores.gather(1, column) - rival, beta=4))


def are_probabilities(scores: Any) -> Any:
    """For a tensor or an array."""
    return (scores >= 0).all(-1) & (abs(scores.sum(-1) - 1) < 1e-3)


def as_logits(scores: Tensor) -> Tensor:
    """Probabilities saturate, and would leave a search no slope."""
    return torch.where(are_probabilities(scores)[..., None], scores.clamp(min=1e-30).log(), scores)


def finite(logits: Tensor) -> Tensor:
    if not logits.isfinite().all():
        raise CloBenchError(
            "The model returned NaN or infinite scores, which count as neither right nor wrong. "
            "Check its weights, and that it copes with every RGB image in [0, 1]."
        )
    return logits
