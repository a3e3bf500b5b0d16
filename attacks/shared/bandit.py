"""A multi-armed bandit that learns, from all images of a work unit, which kinds of proposal lower the loss."""

import torch
from torch import Tensor

SHARPNESS = 3
"""An arm's share grows with this power of its mean reward."""
MAX_TRIALS = 2000
"""An arm remembers at most this many trials, so that older rewards fade."""
DISCOUNT, PRIOR_TRIALS = 0.75, 3
"""The mean reward of each arm but the first is discounted, so that a few lucky trials do not displace the first.

It is multiplied by `DISCOUNT`, and counts `PRIOR_TRIALS` extra trials without a reward.
"""


class Bandit:
    """Its few numbers stay on the CPU, since Python reads them in every step. Arms are drawn on the device."""

    def __init__(self, priors: Tensor, generator: torch.Generator) -> None:
        """`priors` has a weight for each arm. The first arm must be the one that works on undefended models."""
        self._priors, self._generator = priors / priors.sum(), generator
        self._sums, self._counts = torch.zeros(2, len(priors))
        self._first = (torch.arange(len(priors)) == 0).float()
        self._shares, self._first_is_best = self._priors, True
        self.exploration = 1.0
        """While the first arm is the best, the shares of the others are multiplied by this."""

    @property
    def shares(self) -> Tensor:
        """The probability with which each arm is drawn."""
        return self._first.lerp(self._shares, self.exploration) if self._first_is_best else self._shares

    def draw(self, *shape: int) -> Tensor:
        shares = self.shares.to(self._generator.device)
        return torch.multinomial(shares, torch.Size(shape).numel(), True, generator=self._generator).view(shape)

    def reward(self, arms: Tensor, rewards: Tensor) -> None:
        """Update the shares from the rewards of these arms. Rewards must not be negative, and may have any scale."""
        arms, rewards = arms.cpu(), rewards.cpu()
        self._sums.index_add_(0, arms, rewards)
        self._counts += arms.bincount(minlength=len(self._counts))
        kept = (MAX_TRIALS / self._counts).clamp(max=1)
        self._sums, self._counts = self._sums * kept, self._counts * kept
        means = DISCOUNT * self._sums / (self._counts + PRIOR_TRIALS)
        means[0] = self._sums[0] / self._counts[0].clamp(min=1)
        self._first_is_best = bool(means[0] > 0 and means.argmax() == 0)
        if not means.any():
            return
        merits = (means / means.max()) ** SHARPNESS * self._priors**0.25
        untried = self._priors / (1 + self._counts / 4)
        exploring = 0.04 + float(untried.sum()) * (0.2 if self._first_is_best else 0.7)
        self._shares = torch.lerp(merits / merits.sum(), untried / untried.sum(), exploring)
