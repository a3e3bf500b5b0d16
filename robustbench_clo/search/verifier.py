"""The only judge of success, which is an 8-bit edit within the budget that fools the original fp32 model."""

from collections.abc import Sequence
from dataclasses import replace
from enum import IntEnum

import torch
import torch.nn.functional as F
from torch import Tensor

from robustbench_clo.core.edits import UNUSED, Edits, luma, to_unit
from robustbench_clo.core.errors import CloBenchError, explained
from robustbench_clo.core.files import seed_of
from robustbench_clo.core.logits import finite, goal_margin, margin, with_top_class
from robustbench_clo.core.randomness import seeded
from robustbench_clo.core.threats import Pixels, Threat
from robustbench_clo.models.adapting import is_grey
from robustbench_clo.models.defense_hooks import certify_each
from robustbench_clo.plugins.protocols import Certifies
from robustbench_clo.runtime.devices import exact_fp32
from robustbench_clo.runtime.engine import Engine
from robustbench_clo.slicing.reuse import reusing_passes

MAJORITY_VOTES = 25
"""A random model's label is the majority of this many runs."""


class Outcome(IntEnum):
    ROBUST = 0
    WRONG_CLASS = 1
    """The image is misclassified, but not as the target class."""
    SUCCESS = 2


class Verifier:
    """Judges edits of one set of 8-bit images."""

    def __init__(self, original: Engine, images: Tensor, labels: Tensor, target: int | None = None) -> None:
        self._original = original
        self.images = to_unit(images).to(original.device, memory_format=torch.channels_last)
        self.labels = labels
        self.target = target
        self.targets = None if target is None else torch.full_like(labels, target)
        """Each image's target class. It may be set later, where the images have different ones."""
        self._is_grey = is_grey(original.module)
        self.required_margin = torch.zeros(len(labels))
        """How far past the decision boundary a success must lie."""
        self.noise = torch.zeros(len(labels))
        """The standard deviation of the margin that one pass gives."""
        self.clean_logits = self._scores(torch.arange(len(labels)), Edits.empty(len(labels)))
        self._last_hashes, self._last_logits = torch.zeros_like(labels), self.clean_logits.clone()

    def replay(self, rows: Tensor, edits: Edits, threat: Threat) -> Tensor:
        """The original model's logits under the edits, which must fit the threat."""
        edits = self.validated(edits)
        if not threat.fits(edits.positions).all():
            outside = ", or pixels outside the region" * bool(threat.region)
            raise CloBenchError(f"An edit changes more pixels than the budget of {threat} allows{outside}.")
        logits = self.clean_logits[rows]
        # Each image's last result is cached, since its best edit is judged when it succeeds and again at the end.
        arrays = zip(edits.positions.numpy(), edits.colors.numpy(), strict=True)
        hashes = [hash((positions.tobytes(), colors.tobytes())) for positions, colors in arrays]
        known = torch.tensor(hashes) == self._last_hashes[rows]
        logits[known] = self._last_logits[rows[known]]
        new = (edits.positions != UNUSED).any(1) & ~known
        if new.any():
            logits[new] = self._scores(rows[new], edits[new])
        for entry in new.nonzero()[:, 0].tolist():  # rows may repeat
            self._last_hashes[rows[entry]], self._last_logits[rows[entry]] = hashes[entry], logits[entry]
        return logits

    def _scores(self, rows: Tensor, edits: Edits) -> Tensor:
        return finite(self._original.logits(self.images, rows, edits))

    def validated(self, edits: Edits) -> Edits:
        """Refuse malformed edits and those outside the image, and return the canonical form of the others."""
        pixels = self.images.shape[2] * self.images.shape[3]
        if edits.positions.ndim != 2 or edits.colors.shape != (*edits.positions.shape, 3):
            raise CloBenchError("Edits need positions [edits, slots] and colors [edits, slots, 3].")
        if edits.positions.is_floating_point():
            raise CloBenchError("An edit's positions must be integers.")
        if ((edits.positions < UNUSED) | (edits.positions >= pixels)).any() or edits.colors.isnan().any():
            raise CloBenchError("An edit lies outside the image or has a NaN colour.")
        if self._is_grey:  # a file that a grey model reads has no colours to change
            edits = Edits(edits.positions, luma(edits.colors.clamp(0, 1)).expand_as(edits.colors))
        return edits.canonical()

    def outcomes(self, rows: Tensor, logits: Tensor) -> Tensor:
        """The `Outcome` that each row's logits stand for."""
        predicted = logits.argmax(1)
        wrong = predicted != self.labels[rows]
        success = wrong if self.targets is None else wrong & (predicted == self.targets[rows])
        return wrong.long() + success.long()

    def margins(self, rows: Tensor, logits: Tensor) -> Tensor:
        """How far logits are from the attacker's goal; below zero it is reached."""
        return goal_margin(logits, rows, self.labels, self.targets)


class UnmaskedVerifier(Verifier):
    """Gives a search the unmasked scores that it works with, with the real verifier's label as their top class."""

    def __init__(self, view: Engine, images: Tensor, real: Verifier) -> None:
        self._real = real
        super().__init__(view, images, real.labels, real.target)

    def _scores(self, rows: Tensor, edits: Edits) -> Tensor:
        scores = super()._scores(rows, edits)
        predicted = self._real.replay(rows, edits, Pixels(edits.positions.shape[1])).argmax(1)
        return torch.where((scores.argmax(1) == predicted)[:, None], scores, with_top_class(scores, predicted))


class MajorityVote(Verifier):
    """Judges a random model by its majority label under fixed seeds. A class's score is its share of the votes."""

    def __init__(self, model: Engine, images: Tensor, labels: Tensor, target: int | None, seeds: Sequence[int]) -> None:
        self._seeds = seeds
        super().__init__(model, images, labels, target)

    def _scores(self, rows: Tensor, edits: Edits) -> Tensor:
        # An image's noise depends on its place in the batch, so the whole batch runs to make votes repeatable.
        all_edits = Edits.empty(len(self.labels), edits.positions.shape[1])
        all_edits[rows] = edits
        votes = []
        for seed in self._seeds:
            with seeded(seed, self._original.device):
                logits = super()._scores(torch.arange(len(all_edits)), all_edits)[rows]
            votes.append(F.one_hot(logits.argmax(1), logits.shape[1]))
        return torch.stack(votes).float().mean(0)


class TrialVote(Verifier):
    """Stands in for the verifier where the attacker may not query it. It only tells a search when to stop.

    On a random model, a success must exceed the noise in the attacker's own runs. In a transfer no margin is enough,
    since the most confident edit transfers best.
    """

    SAMPLES = 12

    def __init__(self, view: Engine, images: Tensor, labels: Tensor, target: int | None, transfer: bool) -> None:
        self._transfer = transfer
        super().__init__(view, images, labels, target)
        if transfer:
            self.required_margin[:] = torch.inf

    def _scores(self, rows: Tensor, edits: Edits) -> Tensor:
        if self._transfer:
            return super()._scores(rows, edits)
        single = replace(self._original, eot_samples=1)
        logits = torch.stack([finite(single.logits(self.images, rows, edits)) for _ in range(self.SAMPLES)])
        self.required_margin[rows] = torch.stack([self.margins(rows, sample) for sample in logits]).std(0)
        self.noise[rows] = self.required_margin[rows] / self._original.eot_samples**0.5
        return logits.mean(0)

    def outcomes(self, rows: Tensor, logits: Tensor) -> Tensor:
        wrong = margin(logits, self.labels[rows]) < -self.required_margin[rows]
        return wrong.long() + (wrong & (self.margins(rows, logits) < -self.required_margin[rows])).long()


def verifier_for(
    original: Engine, images: Tensor, labels: Tensor, target: int | None, seeds: Sequence[int]
) -> Verifier:
    """A majority vote under these seeds, or the plain verifier if there are none."""
    if seeds:
        return MajorityVote(original, images, labels, target, seeds)
    return Verifier(original, images, labels, target)


def vote_seeds(seed: int, flags: Sequence[str]) -> list[int]:
    """The seeds of the majority vote for a model that is flagged as random, and none for any other."""
    return [seed_of("jury", seed, vote) for vote in range(MAJORITY_VOTES)] if "random" in flags else []


def certificates(
    certifier: Certifies | None, engine: Engine, verifier: Verifier, threats: Sequence[Threat]
) -> dict[Threat, Tensor]:
    """For each threat, which of the verifier's images are certified. Empty without a certifier."""
    if certifier is None or not threats:
        return {}
    proofs = []
    with explained("The certificate failed"), torch.no_grad(), exact_fp32(engine.device), reusing_passes(certifier):
        # The batches are those of the verifier's clean pass, so that it can be reused.
        for part, count in engine.padded_batches(len(verifier.labels)):
            images, labels = verifier.images[part].contiguous(), verifier.labels[part].to(engine.device)
            proofs.append(certify_each(certifier, images, labels, threats)[:count])
    return dict(zip(threats, torch.cat(proofs).T, strict=True))
