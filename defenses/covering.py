"""Masks from a covering design: each hides scattered pixels, and any 2N pixels are hidden together by one of them.

The scores are the logarithms of the mean probabilities under all masks, adjusted so that the decided class is on top.
"""

from dataclasses import dataclass
from typing import Annotated, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from robustbench_clo.core.errors import CloBenchError
from robustbench_clo.core.logits import as_logits, finite, with_top_class
from robustbench_clo.core.threats import Threat
from robustbench_clo.core.types import Size
from robustbench_clo.models.sliced import log_mean_probability
from robustbench_clo.slicing.certificates import votes_of
from robustbench_clo.slicing.coverings import MOST_GUESSES, MOST_MASKS, USUAL, Covering
from robustbench_clo.slicing.interpolation import interpolated
from robustbench_clo.slicing.reuse import once

from .shared.masking import Masking


@dataclass(frozen=True)
class CoveringMasks:
    pixels: Annotated[int, Field(ge=1, le=max(USUAL))] = 1
    """The most changed pixels that it certifies."""
    parts: Annotated[int, Field(ge=1, le=2 * max(USUAL))] | None = None
    """A mask hides all of the image's interleaved parts but one."""
    order: Annotated[int, Field(ge=2, le=7)] | None = None
    """A prime. A mask hides one in this many pixels of the part that is left."""

    version: ClassVar[int] = 1

    def __post_init__(self) -> None:
        if self.order in (4, 6):
            raise CloBenchError(f"The covering's order must be 2, 3, 5 or 7, not {self.order}.")
        if not (design := self.design).is_affordable:
            raise CloBenchError(
                f"This covering needs {design.masks:,} masks and {design.guesses:,} guesses at the changed pixels. "
                f"The limits are {MOST_MASKS} and {MOST_GUESSES:,}. Leave out parts and order, or lower order."
            )

    @property
    def design(self) -> Covering:
        parts, order = USUAL[self.pixels]
        return Covering(self.pixels, self.parts or parts, self.order or order)

    def wrap(self, classifier: nn.Module, size: Size) -> nn.Module:
        return CoveredClassifier(classifier, size, self.design)


class CoveredClassifier(Masking):
    hiding: Tensor

    def __init__(self, network: nn.Module, size: Size, design: Covering) -> None:
        super().__init__(network, size, ~design.shown[:, None, design.layout(size)])
        self.design, self.largest_budget = design, f"{design.pixels} pixel{'s' * (design.pixels > 1)}"
        self.register_buffer("hiding", design.hiding().T.float(), persistent=False)

    def hide(self, images: Tensor, masks: Tensor) -> Tensor:
        return interpolated(images, ~masks)

    def forward(self, images: Tensor) -> Tensor:
        return self._scores(once(self.under_each_mask, images))

    search_scores = forward

    def without_shortcuts(self, images: Tensor) -> Tensor:
        """The output in a form that an export can record for any batch."""
        copies = images[:, None].expand(-1, len(self.masks), -1, -1, -1)
        masks = self.masks.expand(images.shape[0], -1, -1, -1, -1)
        logits = self.network(self.hide(copies.flatten(0, 1), masks.flatten(0, 1))).float()
        return self._scores(logits.unflatten(0, (-1, len(self.masks))))

    def parts(self, images: Tensor) -> Tensor:
        """Training sees each image under one mask."""
        if not self.training:
            return self.forward(images)[:, None]
        drawn = torch.randint(len(self.masks), (len(images),), device=self.masks.device)
        return self.run(self.hide(images, self.masks[drawn]))[:, None]

    def among(self, restrict: nn.Module) -> nn.Module:
        return CoveredClassifier(nn.Sequential(self.network, restrict), self.size, self.design).to(self.masks.device)

    @torch.no_grad()
    def certify(self, images: Tensor, labels: Tensor, threat: Threat) -> Tensor:
        if threat.count > self.design.pixels:
            return torch.zeros_like(labels, dtype=torch.bool)
        return (votes_of(finite(once(self.under_each_mask, images))) == labels[:, None]).all(1)

    def _scores(self, logits: Tensor) -> Tensor:
        """The class on top is one on which all masks agree that hide some N groups, if there is such a class."""
        scores, votes = log_mean_probability(as_logits(logits)), logits.argmax(2)
        # Votes agree if each of their binary digits does, which a product counts exactly.
        places = 2 ** torch.arange((logits.shape[2] - 1).bit_length(), device=votes.device)
        ones = (votes[:, None] // places[:, None] % 2).float() @ self.hiding.float()
        agree = ((ones == 0) | (ones == self.hiding.sum(0))).all(1)
        labels = votes[:, self.hiding.argmax(0)]
        best = torch.where(agree, scores.detach().gather(1, labels), -torch.inf).argmax(1, keepdim=True)
        return with_top_class(scores, torch.where(agree.any(1), labels.gather(1, best)[:, 0], scores.argmax(1)))

    def extra_repr(self) -> str:
        return str(self.design)
