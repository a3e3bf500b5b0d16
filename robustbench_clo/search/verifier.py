"""The only judge of success: an in-budget 8-bit edit that fools the original fp32 model."""

from collections.abc import Sequence
from dataclasses import replace
from enum import IntEnum

import torch
import torch.nn.functional as F
from torch import Tensor

from robustbench_clo.core.edits import UNUSED, Edits, to_unit
from robustbench_clo.core.errors import CloBenchError, explained
from robustbench_clo.core.files import seed_of
from robustbench_clo.core.logits import finite, margin, with_top_class
from robustbench_clo.core.randomness import seeded
from robustbench_clo.core.threats import Pixels, Threat
from robustbench_clo.plugins.protocols import Certifies
from robustbench_clo.runtime.devices import exact_fp32
from robustbench_clo.runtime.engine import Engine
from robustbench_clo.slicing.cache import SliceCache


class Outcome(IntEnum):
    ROBUST = 0
    WRONG_CLASS = 1
    """Misclassified, but not yet as the target class."""
    SUCCESS = 2


class Verifier:
    """Judges edits of one set of 8-bit images."""

    def __init__(self, original: Engine, images: Tensor, labels: Tensor, target: int | None = None) -> None:
        self._original = original
        self.images = to_unit(images).to(original.device, memory_format=torch.channels_last)
        self.labels = labels
        self.target = target
        self.required_margin = torch.zeros(len(labels))
        """How far past the boundary a win must lie."""
        self.noise = torch.zeros(len(labels))
        """The standard deviation of the margin that one pass gives."""
        self.clean_logits = self._scores(torch.arange(len(labels)), Edits.empty(len(labels)))
        self._last_marks, self._last_logits = torch.zeros_like(labels), self.clean_logits.clone()

    def replay(self, rows: Tensor, edits: Edits, threat: Threat) -> Tensor:
        """The original model's logits under the edits, which must fit the threat."""
        edits = self.validated(edits)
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

    def validated(self, edits: Edits) -> Edits:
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
            return margin(logits, self.labels[rows])
        return -margin(logits, torch.full_like(rows, self.target))


class UnmaskedVerifier(Verifier):
    """Speaks to a search in the scores that it sees, but with the real verifier's verdicts."""

    def __init__(self, view: Engine, images: Tensor, real: Verifier) -> None:
        self._real = real
        super().__init__(view, images, real.labels, real.target)

    def _scores(self, rows: Tensor, edits: Edits) -> Tensor:
        scores = super()._scores(rows, edits)
        winners = self._real.replay(rows, edits, Pixels(edits.positions.shape[1])).argmax(1)
        return torch.where((scores.argmax(1) == winners)[:, None], scores, with_top_class(scores, winners))


class MajorityVote(Verifier):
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


class TrialVote(Verifier):
    """The attacker's stand-in for a verifier whom it may not ask. It only tells a search when to stop.

    On a random model a win must clear the noise of the attacker's own draws. For a transfer nothing is enough,
    since the most confident edit travels best.
    """

    DRAWS = 12

    def __init__(self, view: Engine, images: Tensor, labels: Tensor, target: int | None, transfer: bool) -> None:
        self._transfer = transfer
        super().__init__(view, images, labels, target)
        if transfer:
            self.required_margin[:] = torch.inf

    def _scores(self, rows: Tensor, edits: Edits) -> Tensor:
        if self._transfer:
            return super()._scores(rows, edits)
        single = replace(self._original, eot_samples=1)
        logits = torch.stack([finite(single.logits(self.images, rows, edits)) for _ in range(self.DRAWS)])
        self.required_margin[rows] = torch.stack([self.margins(rows, draw) for draw in logits]).std(0)
        self.noise[rows] = self.required_margin[rows] / self._original.eot_samples**0.5
        return logits.mean(0)

    def outcomes(self, rows: Tensor, logits: Tensor) -> Tensor:
        wrong = margin(logits, self.labels[rows]) < -self.required_margin[rows]
        return wrong.long() + (wrong & (self.margins(rows, logits) < -self.required_margin[rows])).long()


def verifier_for(
    original: Engine, images: Tensor, labels: Tensor, target: int | None, vote_seeds: Sequence[int]
) -> Verifier:
    if vote_seeds:
        return MajorityVote(original, images, labels, target, vote_seeds)
    return Verifier(original, images, labels, target)


MAJORITY_VOTES = 25


def vote_seeds(seed: int, flags: Sequence[str]) -> list[int]:
    return [seed_of("jury", seed, draw) for draw in range(MAJORITY_VOTES)] if "random" in flags else []


def certificates(
    certifier: Certifies | None, engine: Engine, verifier: Verifier, threats: Sequence[Threat]
) -> dict[Threat, Tensor]:
    """For each threat, which of the verifier's images are certified. Empty without a certifier."""
    if certifier is None:
        return {}
    proofs: dict[Threat, list[Tensor]] = {threat: [] for threat in threats}
    with explained("The certificate failed"), torch.no_grad(), exact_fp32(engine.device):
        for part in engine.batches(len(verifier.labels)):
            images, labels = verifier.images[part].contiguous(), verifier.labels[part].to(engine.device)
            with SliceCache().active():  # the slices run once for all threats
                for threat, found in proofs.items():
                    found.append(certifier.certify(images.clone(), labels, threat).bool().cpu().view(len(labels)))
    return {threat: torch.cat(found) for threat, found in proofs.items()}
