"""The class that an attack aims at: one for all images, or one for each."""

from collections.abc import Sequence

import torch
from torch import Tensor

from robustbench_clo.core.files import seed_of
from robustbench_clo.data.batch import Batch
from robustbench_clo.data.labels import Vocabulary

RULES = "random", "runner-up"
"""The values of --target that choose a class for each image."""


def target_named(name: int | str, vocabulary: Vocabulary) -> int | str:
    """A class's index, or one of the rules. A class that has a rule's name comes first."""
    rule = str(name).strip().casefold().replace("_", "-").replace(" ", "-")
    return rule if rule in RULES and vocabulary.find(str(name)) is None else vocabulary.index_of(name)


def targets_by(rule: str, batch: Batch, clean_logits: Tensor, classes: Sequence[int], seed: int) -> Tensor:
    """Each image's target, which is never its label."""
    if rule == "runner-up":
        return clean_logits.scatter(1, batch.labels[:, None], -torch.inf).argmax(1)
    # It follows from the image's row alone, so that all models and attacks get the same targets.
    steps = (1 + seed_of(seed, "target", index) % (len(classes) - 1) for index in batch.indices)
    places = (classes.index(label) + step for label, step in zip(batch.labels.tolist(), steps, strict=True))
    return torch.tensor([classes[place % len(classes)] for place in places])
