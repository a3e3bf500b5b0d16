"""PatchCleanser (Xiang et al. 2022): two rounds of masks remove a patch, and prove it where all pairs of masks agree.

Masks are mid grey. The scores are the logarithms of the first round's mean probabilities, adjusted so that the class
which the two rounds decide on comes out on top.
"""

from dataclasses import dataclass
from typing import Annotated, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from robustbench_clo.core.logits import as_logits, finite, margin, with_top_class
from robustbench_clo.core.threats import Patch, Threat
from robustbench_clo.core.types import Size
from robustbench_clo.models.sliced import log_mean_probability
from robustbench_clo.slicing.certificates import UNSURE, tally, votes_of
from robustbench_clo.slicing.coverings import intervals
from robustbench_clo.slicing.interpolation import GREY
from robustbench_clo.slicing.reuse import once

from .shared.masking import Masking
from .shared.squares import patch_side


@dataclass(frozen=True)
class PatchCleanser:
    patch: str | None = None
    """The largest patch that it removes, written as a budget such as 5x5 or 2%."""
    masks: Annotated[int, Field(ge=2, le=12)] = 6
    """The number of masks along each axis."""

    version: ClassVar[int] = 1

    def wrap(self, classifier: nn.Module, size: Size) -> nn.Module:
        return DoubleMasking(classifier, size, patch_side("patchcleanser", self.patch, size), self.masks)


class DoubleMasking(Masking):
    def __init__(self, network: nn.Module, size: Size, side: int, count: int) -> None:
        down, across = (intervals(length, side, count) for length in size)
        super().__init__(network, size, (down[:, None, :, None] & across[:, None]).view(-1, 1, *size))
        self.side, self.count = side, count

    @property
    def largest_budget(self) -> str:
        return f"a patch of {self.side}×{self.side}, or one pixel"

    def hide(self, images: Tensor, masks: Tensor) -> Tensor:
        return images.clone().masked_fill_(masks, GREY)

    def forward(self, images: Tensor) -> Tensor:
        return once(self._scores, images)

    search_scores = forward
    """The output already changes gradually, so attacks need not look for better scores in an inner layer."""

    def without_shortcuts(self, images: Tensor) -> Tensor:
        """The output from one pass over all pairs of masks, in a form that an export can record for any batch."""
        count = len(self.masks)
        firsts, seconds = torch.tensor([(first, second) for first in range(count) for second in range(first + 1)]).T
        lower, upper = torch.arange(count).expand(count, -1), torch.arange(count)[:, None].expand(-1, count)
        larger = torch.maximum(lower, upper)
        places = larger * (larger + 1) // 2 + torch.minimum(lower, upper)  # each pair's place in the triangle
        masked = torch.where(self.masks[firsts] | self.masks[seconds], GREY, images[:, None])
        logits = self.network(masked.flatten(0, 1)).float().unflatten(0, (-1, count * (count + 1) // 2))
        singles = logits[:, places.diagonal()]
        votes = singles.argmax(2)
        majority = tally(votes, logits.shape[2]).argmax(1, keepdim=True)
        firm = (logits.argmax(2)[:, places] == votes[..., None]).all(2) & (votes != majority)
        decided = torch.where(
            firm.any(1, keepdim=True), votes.gather(1, firm.float().argmax(1, keepdim=True)), majority
        )
        return with_top_class(log_mean_probability(as_logits(singles)), decided[:, 0])

    def parts(self, images: Tensor) -> Tensor:
        """Training sees each image under two masks, as the certificate will."""
        if not self.training:
            return self.forward(images)[:, None]
        return self._masked(images, *torch.randint(len(self.masks), (2, len(images))))[:, None]

    def among(self, restrict: nn.Module) -> nn.Module:
        network = nn.Sequential(self.network, restrict)
        return DoubleMasking(network, self.size, self.side, self.count).to(self.masks.device)

    @torch.no_grad()
    def certify(self, images: Tensor, labels: Tensor, threat: Threat) -> Tensor:
        if not (threat.side <= self.side if isinstance(threat, Patch) else threat.count == 1):
            return torch.zeros_like(labels, dtype=torch.bool)
        return once(self._agreed, images) == labels

    def _scores(self, images: Tensor) -> Tensor:
        logits = once(self.under_each_mask, images)
        return with_top_class(log_mean_probability(as_logits(logits)), self._decide(images, logits))

    @torch.no_grad()
    def _decide(self, images: Tensor, logits: Tensor) -> Tensor:
        """The majority's label, or that of the first dissenting mask which keeps its label under every second mask."""
        votes = logits.argmax(2).cpu()
        decided = votes.mode(1).values
        rows, firsts = (votes != decided[:, None]).nonzero(as_tuple=True)
        labels = votes[rows, firsts]
        # The second masks under which a dissenting label is furthest behind go first, and the first ends most dissent.
        seconds = (logits - logits.amax(2, keepdim=True)).cpu()[rows, :, labels].argsort(dim=1, stable=True)
        firsts = firsts[:, None].expand_as(seconds)
        left = self._unanimous(images, rows, firsts[:, :1], seconds[:, :1], labels, False).nonzero()[:, 0]
        while len(left):  # one dissenter of each image at a time, since the first firm one decides
            is_next = rows[left].diff(prepend=torch.tensor([-1])) > 0
            tried = left[is_next]
            firm = tried[
                self._unanimous(images, rows[tried], firsts[tried, 1:], seconds[tried, 1:], labels[tried], False)
            ]
            decided[rows[firm]] = labels[firm]
            left = left[~is_next & ~torch.isin(rows[left], rows[firm])]
        return decided.to(logits.device)

    def _agreed(self, images: Tensor) -> Tensor:
        """Each image's label under every pair of masks, or `UNSURE` if they differ."""
        logits = finite(once(self.under_each_mask, images)).cpu()
        votes = votes_of(logits)
        rows = (votes == votes[:, :1]).all(1).nonzero()[:, 0]
        # The masks that hurt most alone go first, so that an image which fails does so early.
        margins = margin(logits.flatten(0, 1), logits.argmax(2).flatten()).view(votes.shape)[rows]
        pairs = torch.combinations(torch.arange(len(self.masks)))
        firsts, seconds = pairs[margins[:, pairs].sum(2).argsort(1)].unbind(2)
        rows = rows[self._unanimous(images, rows, firsts, seconds, votes[rows, 0], True)]
        return torch.full((len(images),), UNSURE).index_copy(0, rows, votes[rows, 0]).to(images.device)

    def _unanimous(
        self, images: Tensor, rows: Tensor, firsts: Tensor, seconds: Tensor, labels: Tensor, without_ties: bool
    ) -> Tensor:
        """Whether each entry keeps its label under all its pairs of masks [entries, pairs].

        An entry is not tested further once it has failed. With `without_ties`, a near tie between classes fails too.
        """
        keeps_label, done = torch.ones(len(rows), dtype=torch.bool), 0
        least = self.batch_size // 16
        while done < firsts.shape[1] and len(left := keeps_label.nonzero()[:, 0]):
            # Most entries that fail do so at once, so the rounds start small.
            entries_run = min(max(least, done * len(left)), self.batch_size)
            until = min(firsts.shape[1], done + max(1, entries_run // len(left)))
            for piece in torch.cartesian_prod(left, torch.arange(done, until)).split(self.batch_size):
                entries, at = piece.T
                logits = self._masked(images[rows[entries]], firsts[entries, at], seconds[entries, at]).cpu()
                votes = votes_of(logits) if without_ties else logits.argmax(1)
                keeps_label[entries[votes != labels[entries]]] = False
            done = until
        return keeps_label

    def _masked(self, images: Tensor, firsts: Tensor, seconds: Tensor) -> Tensor:
        return self.run(self.hide(images, self.masks[firsts] | self.masks[seconds]))

    def extra_repr(self) -> str:
        return f"side={self.side}, masks={len(self.masks)}"
