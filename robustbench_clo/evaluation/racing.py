"""Compares certified classifiers on the same images, and drops each one as soon as it is clearly behind."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from robustbench_clo.core.edits import to_unit
from robustbench_clo.core.errors import explained
from robustbench_clo.core.threats import Threat
from robustbench_clo.models.defense_hooks import certify_each
from robustbench_clo.models.early_vote import EarlyVote
from robustbench_clo.runtime.devices import exact_fp32
from robustbench_clo.slicing.reuse import reusing_passes
from robustbench_clo.slicing.rules import RULES, RuleName, rule_for

ROUNDS, LARGEST_ROUND = 8, 64
BEHIND = 1.5
"""A classifier is dropped once it trails the best by this many standard errors of their paired difference."""


@torch.no_grad()
def certified_shares(
    certifier: Any, images: Tensor, labels: Tensor, threats: Sequence[Threat], device: torch.device
) -> Tensor:
    """The share of the threats at which each 8-bit image is certified, under each voting rule, as [rules, n].

    The rules share the slices' logits. A classifier that has no choice of rule gets equal rows.
    """
    with explained("The certificate failed"), exact_fp32(device), reusing_passes(certifier):
        images, labels = to_unit(images).to(device).contiguous(), labels.to(device)
        if isinstance(certifier, EarlyVote):
            count = certifier.count(images)
            proofs = [count.certified(rule_for(name, certifier.partition), labels, threats) for name in RULES]
        else:
            proofs = [certify_each(certifier, images, labels, threats)] * len(RULES)
    return torch.stack(proofs).float().mean(2)


def best_of(shares: Sequence[Tensor]) -> tuple[int, RuleName]:
    """The place and the rule with the highest sum of `certified_shares`. The first wins a tie."""
    place, rule = divmod(int(torch.stack([each.sum(1) for each in shares]).argmax()), len(RULES))
    return place, list(RULES)[rule]


def race(
    certifiers: Sequence[nn.Module],
    images: Tensor,
    labels: Tensor,
    threats: Sequence[Threat],
    device: torch.device,
    report: Callable[[float], None],
) -> tuple[int, RuleName]:
    """The place of the classifier that certifies the most, and its voting rule."""
    shares = {at: torch.zeros(len(RULES), 0) for at in range(len(certifiers))}
    rounds = torch.arange(len(labels)).split(min(LARGEST_ROUND, -(-len(labels) // ROUNDS)))
    for done, rows in enumerate(rounds):
        report(done / len(rounds))
        for at, earlier in shares.items():
            found = certified_shares(certifiers[at], images[rows], labels[rows], threats, device)
            shares[at] = torch.cat([earlier, found], 1)
        entries = torch.cat(list(shares.values()))
        gaps = entries[entries.sum(1).argmax()] - entries
        is_behind = (gaps.sum(1) > BEHIND * gaps.square().sum(1).sqrt()).view(len(shares), -1).all(1)
        shares = {at: each for (at, each), dropped in zip(shares.items(), is_behind, strict=True) if not dropped}
        if len(shares) == 1 and not isinstance(certifiers[next(iter(shares))], EarlyVote):
            break
    place, rule = best_of(list(shares.values()))
    return list(shares)[place], rule
