"""Learns, from all images of a unit together, which kinds of proposal move the model."""

import torch
from torch import Tensor

SHARPNESS = 3
MEMORY = 2000
"""An arm's trials beyond so many are forgotten."""
DISCOUNT, PRIOR_TRIALS = 0.75, 3
"""The other arms' rewards count for this share, as if so many trials had gained nothing, so luck does not decide."""


class Bandit:
    def __init__(self, priors: Tensor, generator: torch.Generator) -> None:
        """The first arm is the one that works on undefended models."""
        self._priors, self._generator = priors / priors.sum(), generator
        self._sums, self._counts = torch.zeros(2, len(priors))
        self._first = (torch.arange(len(priors)) == 0).float()
        self._shares, self._first_leads = self._priors, True
        self.exploration = 1.0
        """While the first arm leads, the others get only this part of their shares."""

    @property
    def shares(self) -> Tensor:
        return self._first.lerp(self._shares, self.exploration) if self._first_leads else self._shares

    def draw(self, *shape: int) -> Tensor:
        return torch.multinomial(self.shares, torch.Size(shape).numel(), True, generator=self._generator).view(shape)

    def reward(self, arms: Tensor, rewards: Tensor) -> None:
        """Rewards are not negative, and have no unit."""
        self._sums.index_add_(0, arms, rewards)
        self._counts += arms.bincount(minlength=len(self._counts))
        kept = (MEMORY / self._counts).clamp(max=1)
        self._sums, self._counts = self._sums * kept, self._counts * kept
        means = DISCOUNT * self._sums / (self._counts + PRIOR_TRIALS)
        means[0] = self._sums[0] / self._counts[0].clamp(min=1)
        self._first_leads = bool(means[0] > 0 and means.argmax() == 0)
        if not means.any():
            return
        merits = (means / means.max()) ** SHARPNESS * self._priors**0.25
        untried = self._priors / (1 + self._counts / 4)
        exploring = 0.04 + float(untried.sum()) * (0.2 if self._first_leads else 0.7)
        self._shares = torch.lerp(merits / merits.sum(), untried / untried.sum(), exploring)
