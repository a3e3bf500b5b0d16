"""ART's localized attacks, as art:PixelAttack or art:AdversarialPatch."""

import math
from importlib.util import find_spec
from typing import Any

import torch
from art.attacks.evasion import AdversarialPatchPyTorch, PixelAttack
from art.estimators.classification import PyTorchClassifier
from torch import Tensor, nn

from robustbench_clo.core.edits import to_unit
from robustbench_clo.core.errors import CloBenchError, explained
from robustbench_clo.search.arena import Arena
from robustbench_clo.search.protocols import PatchTraining

from .shared.libraries import check_options, choose, counted, version_with
from .shared.placing import Placing

POPULATION = 400
LEAST_CLASSES = 3
"""PixelAttack mistakes two classes for a single output, so it gets a third class with zero probability."""


def art(name: str = "PixelAttack", **options: Any) -> ArtPixels | ArtPatch:
    """Build the ART attack of this name. The options go to ART's class."""
    attacks: dict[str, type[ArtPixels | ArtPatch]] = {"PixelAttack": ArtPixels, "AdversarialPatch": ArtPatch}
    return attacks[choose("ART", name, attacks)](**options)


class ArtPixels:
    version = version_with(1, "adversarial-robustness-toolbox")
    searches = True
    gradients = False

    def __init__(self, **options: Any) -> None:
        check_options(PixelAttack, options, ours=("classifier", "th", "targeted"))
        if options.get("es") == 0 and not find_spec("cma"):
            raise CloBenchError("PixelAttack with es=0 needs cma. Install it with `pip install cma`.")
        self._options = {"es": 1, "verbose": False, **options}

    def default_queries(self, pixels: int) -> int:
        return (POPULATION + 1) * (max(100, int(self._options.get("max_iter", 0))) + 1)

    def run(self, arena: Arena) -> None:
        options = {"max_iter": math.ceil(arena.queries / POPULATION), **self._options}
        classes = max(LEAST_CLASSES, arena.clean_logits.shape[1])
        padding = nn.ZeroPad1d((0, classes - arena.clean_logits.shape[1]))
        for row in arena.open().split(1):
            goal = (arena.labels if arena.targets is None else arena.targets)[row]
            with counted(arena, row, "PixelAttack") as model:
                # Its fitness is one class's score, which says little unless it is a probability.
                classifier = _classifier(nn.Sequential(model, nn.Softmax(1), padding), arena.images, classes)
                attack = PixelAttack(classifier, arena.threat.count, targeted=arena.targets is not None, **options)
                attack.generate(arena.images[row].numpy(), _one_hot(goal, classes))


class ArtPatch:
    """ART trains the patch, which is then pasted and judged as `patch-universal`'s is."""

    version = version_with(1, "adversarial-robustness-toolbox")
    searches = False
    threats = ("patch",)

    def __init__(self, images: int = 256, **options: Any) -> None:
        """ART trains for `max_iter` epochs on the first `images` training images."""
        check_options(AdversarialPatchPyTorch, options, ours=("estimator", "patch_shape", "targeted"))
        if not isinstance(images, int) or images < 1:
            raise CloBenchError(f"Option images={images!r} of AdversarialPatch must be a whole number of at least 1.")
        # ART's default rate of 5 is meant for colours up to 255, and its default of 500 epochs takes days.
        defaults = {"patch_type": "square", "learning_rate": 0.1, "max_iter": 16}
        self._images, self._options = images, {**defaults, "batch_size": 8, "verbose": False, **options}

    def default_queries(self, pixels: int) -> int:
        return 1

    def train_patch(self, training: PatchTraining) -> Tensor:
        side, images = training.patch.side, to_unit(training.images[: self._images])
        with torch.no_grad():
            logits = training.forward(images[:1])
        # ART's scale is a ratio of sides, which ignores rotation. These are the sizes at which the patch is pasted.
        full, placing = side / min(training.patch.size), self._placing(side)
        sizes = {"scale_min": min(0.999, placing.smallest) * full, "scale_max": full, "rotation_max": placing.rotation}
        targeted, classes = training.target is not None, logits.shape[1]
        model = _Reporting(training, len(images) * self._options["max_iter"])
        with explained("AdversarialPatch failed", "Check its options."):
            classifier, options = _classifier(model, images, classes), sizes | self._options
            attack = AdversarialPatchPyTorch(classifier, patch_shape=(3, side, side), targeted=targeted, **options)
            goal = None if training.target is None else _one_hot(torch.full((len(images),), training.target), classes)
            colors, mask = map(torch.from_numpy, attack.generate(images.numpy(), goal))
        return torch.cat([colors.float(), mask[:1]])

    def run(self, arena: Arena) -> None:
        assert arena.trained is not None
        self._placing(arena.patch.side).try_once(arena, arena.trained[None])

    def _placing(self, side: int) -> Placing:
        return Placing.for_training(side, self._options.get("rotation_max"))


class _Reporting(nn.Module):
    """The model for ART to train on. It reports progress by counting the images that need gradients."""

    def __init__(self, training: PatchTraining, total: int) -> None:
        super().__init__()
        self._training, self._total, self._seen = training, total, 0

    def forward(self, images: Tensor) -> Tensor:
        self._seen += len(images) * images.requires_grad
        self._training.report(self._seen / self._total)
        return self._training.forward(images)


def _classifier(model: nn.Module, images: Tensor, classes: int) -> Any:
    shape = tuple(images.shape[1:])
    return PyTorchClassifier(model, nn.CrossEntropyLoss(), shape, classes, clip_values=(0, 1), device_type="cpu")


def _one_hot(labels: Tensor, classes: int) -> Any:
    return nn.functional.one_hot(labels, classes).numpy()
