"""The only judge of success: an in-budget 8-bit edit that fools the original fp32 model."""

from enum import IntEnum

import torch
from torch import Tensor

from robustbench_clo.edits import UNUSED, Edits, to_unit
from robustbench_clo.engine import Engine
from robustbench_clo.errors import CloBenchError
from robustbench_clo.threats import Pixels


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
        self.clean_logits = finite(original.logits(self.images))

    def judge(self, rows: Tensor, edits: Edits, threat: Pixels) -> Tensor:
        """The original model's logits under the edits, which must fit the threat."""
        edits = self.admit(edits)
        if not threat.fits(edits.positions).all():
            raise CloBenchError(f"An edit changes more pixels than the budget of {threat}.")
        logits = self.clean_logits[rows]
        edited = (edits.positions != UNUSED).any(1)
        if edited.any():
            logits[edited] = finite(self._original.logits(self.images, rows[edited], edits[edited]))
        return logits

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


def lead(logits: Tensor, classes: Tensor) -> Tensor:
    """Each row's logit for its class, less the best other."""
    column = classes[:, None].to(logits.device)
    return logits.gather(1, column)[:, 0] - logits.scatter(1, column, -torch.inf).amax(1)


def finite(logits: Tensor) -> Tensor:
    if not logits.isfinite().all():
        raise CloBenchError(
            "The model returned NaN or infinite scores, which count as neither right nor wrong. "
            "Check its weights, and that it copes with every RGB image in [0, 1]."
        )
    return logits
