"""A task is one classifier together with the labelled 8-bit images on which it is scored."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import torch
from torch import nn

from robustbench_clo.data.batch import Batch
from robustbench_clo.data.framing import Framing
from robustbench_clo.data.image_set import ImageSet
from robustbench_clo.data.labels import Vocabulary
from robustbench_clo.models.wrappers import Described
from robustbench_clo.plugins.chains import Chain
from robustbench_clo.plugins.protocols import Certifies
from robustbench_clo.runtime.engine import Engine
from robustbench_clo.search.checks import UNKNOWN_TRAINING, AttackerView

UNSEEN = " (images not trained on)"
"""The suffix of an image set's name when the model's training images have been left out of it."""


@dataclass(frozen=True)
class TransferSource:
    """The model on which a transfer attack crafts its edits."""

    name: str
    spec: str | None
    view: AttackerView


@dataclass(frozen=True)
class Task:
    model_name: str
    network: nn.Module
    """The model as it was given, with --mean and --std but without defense or upscaling."""
    undefended: nn.Module
    """The same model behind the adapters that it needs to take RGB images and return logits."""
    defense: Chain
    original: Engine
    """The whole classifier in fp32, which the verifier runs."""
    view: AttackerView
    """The classifier as the attacker sees it, with any gradient masking bypassed."""
    vocabulary: Vocabulary
    classes: Sequence[int]
    """The outputs that can be predicted."""
    image_set: ImageSet
    framing: Framing
    labels: dict[int, int]
    """The model's class index for each chosen row of the image set."""
    trained_on: int
    """How many of these images the model is known to have been trained on."""
    network_pixels: int
    """The number of pixels that the network processes for each image, which sets the batch size."""
    certifier: Certifies | None
    uncertified: str | None
    """The reason why the certificate of an inner defense is not valid for the whole classifier."""
    may_be_trained_on: bool
    """True if the model's fingerprints of its training images are lost, and these images may include some."""
    source: TransferSource | None = None
    normalisation_doubt: str | None = None
    """A sentence that says so if a usual normalisation is clearly better than the given --mean and --std."""

    @property
    def flags(self) -> list[str]:
        """The findings of the checks that affect the scores.

        In a transfer the attack never sees the scored model, so only that model's randomness matters.
        """
        unknown = [UNKNOWN_TRAINING] * self.may_be_trained_on
        if self.source is None:
            return [*sorted(self.view.flags), *unknown]
        own = [flag for flag in self.view.flags if flag == "random"]
        return [*own, *(f"source-{flag}" for flag in sorted(self.source.view.flags)), *unknown]

    @property
    def trained_with(self) -> Chain:
        """The defenses inside a trained model."""
        return Chain.load_installed(self.network.defense if isinstance(self.network, Described) else None)

    @property
    def attacked(self) -> AttackerView:
        """The model that the attack searches on: the source in a transfer, and otherwise the scored model."""
        return self.source.view if self.source else self.view

    def batches(self, groups: Sequence[Sequence[int]]) -> Iterator[Batch]:
        """Yield one batch for each group of rows. The rows must be in ascending order."""
        stream = self.framing.read(self.image_set, [row for group in groups for row in group])
        for group in groups:
            names, images = zip(*islice(stream, len(group)), strict=True)
            yield Batch(group, names, torch.stack(images), torch.tensor([self.labels[row] for row in group]))
