"""A task: one classifier, and the stream of labelled 8-bit images on which it is scored."""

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
    """The model as it was given, without defense or upscaling."""
    defense: Chain
    original: Engine
    """The whole classifier in fp32: what the verifier runs."""
    view: AttackerView
    vocabulary: Vocabulary
    classes: Sequence[int]
    """The outputs that can be predicted."""
    image_set: ImageSet
    framing: Framing
    labels: dict[int, int]
    """The model's index for each chosen row of the source."""
    trained_on: int
    """How many of these images the model is known to have been trained on."""
    network_pixels: int
    """How many the network runs on for each image."""
    certifier: Certifies | None
    uncertified: str | None
    """Why a certificate inside the classifier does not hold for the whole."""
    may_be_trained_on: bool
    """True if some of them may be training images, whose fingerprints are lost."""
    source: TransferSource | None = None

    @property
    def flags(self) -> list[str]:
        """The findings that bear on the scores. In a transfer, nothing that the scored model hides does."""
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
        return self.source.view if self.source else self.view

    def batches(self, groups: Sequence[Sequence[int]]) -> Iterator[Batch]:
        """One batch for each group of ascending rows."""
        stream = self.framing.read(self.image_set, [row for group in groups for row in group])
        for group in groups:
            names, images = zip(*islice(stream, len(group)), strict=True)
            yield Batch(group, names, torch.stack(images), torch.tensor([self.labels[row] for row in group]))
