"""The zoo's entries: how each model is trained, what that costs, and what it was measured to score."""

import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

DATASET, TRAINING_IMAGES = "cifar10", 50_000


@dataclass(frozen=True)
class Entry:
    """One model of the zoo. `benchmarks/zoo.py` measures its cost, and checks its figures."""

    recipe: Mapping[str, Any]
    """The options of `train`, apart from the data set and the folder."""
    step_seconds: float
    """The time of a training step on one core, in float32."""
    clean: float | None = None
    """The stored weights' accuracy on the whole test split. It is None if the weights are not stored."""
    certified: Mapping[str, float] = field(default_factory=dict)
    """Their certified accuracy on those images, by budget."""

    @property
    def options(self) -> str:
        """The recipe as options of `clo-bench train`."""
        words = []
        for name, value in {**self.recipe, "dataset": DATASET}.items():
            words += [f"--{name.replace('_', '-')}", str(value)]
        return shlex.join(words)

    @property
    def cost(self) -> str:
        minutes = self.recipe["steps"] * self.step_seconds / 60
        time = f"{minutes:.0f} minutes" if minutes < 100 else f"{minutes / 60:.0f} hours"
        return f"about {time} on one core"

    @property
    def summary(self) -> str:
        """The text that `clo-bench list zoo` shows."""
        if self.clean is None:
            return f"Trained on request, in {self.cost}. Recipe: {self.options}"
        bounds = ", ".join(f"{share:.1%} at N={budget}" for budget, share in self.certified.items())
        figures = f"{self.clean:.1%} clean" + f"; certified {bounds}" * bool(bounds)
        return f"Stored. {figures}. Trains in {self.cost}. Recipe: {self.options}"


def _variants(weights: str, size: int, batch: int, plain: float, in_3d: float) -> Iterator[tuple[str, Entry]]:
    """A pretrained network's four variants, which all see an image at the same scale, for about six epochs."""
    name, length = weights.partition(".")[0], {"steps": 288_000 // batch, "batch_size": batch}
    whole = {"model": weights, "size": size}
    sliced = {"model": weights, "defense": f"prosis3d:patch=16,resize={size // 2}"}
    # A failed fitness test would turn the curriculum into shuffling.
    curriculum = {"curriculum": "mi:checks=0"}
    yield name, Entry(whole | length, plain)
    yield f"{name}-prosis3d", Entry(sliced | length, in_3d)
    yield f"{name}-curriculum", Entry(whole | curriculum | length, plain)
    yield f"{name}-prosis3d-curriculum", Entry(sliced | curriculum | length, in_3d)


def _volumizer(partition: str, steps: int) -> dict[str, Any]:
    settings = {"batch_size": 256, "learning_rate": 0.2, "weight_decay": 0.0005, "validation": 0.005}
    return {"model": "slice-cnn", "defense": f"volumizer:{partition}", "steps": steps, **settings}


def _small_cnn(defense: str) -> dict[str, Any]:
    return {"model": "small-cnn", "defense": defense, "steps": 3900}


_BANDS_VIT = {
    "model": "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    "defense": "band-smoothing:stride=2",
    "size": 128,
    "steps": 2000,
    "batch_size": 64,
}

ENTRIES: dict[str, Entry] = {
    "volumizer-grid8": Entry(
        _volumizer("grid=8", 5000), 0.032, 0.623, {"1": 0.6096, "4": 0.5702, "8": 0.513, "16": 0.392}
    ),
    "volumizer-grid3x4": Entry(_volumizer("grid=3x4", 14_000), 0.27),
    "volumizer-bands3": Entry(_volumizer("bands=3", 23_000), 0.27),
    "band-smoothing-vit": Entry(_BANDS_VIT, 0.7),
    "patchcleanser": Entry(_small_cnn("patchcleanser"), 0.51),
    "adversarial-pixels": Entry(_small_cnn("adversarial:16"), 1.3),
    "adversarial-patch": Entry(_small_cnn("adversarial:6x6"), 1.4),
    **dict(_variants("resnet18.a1_in1k", 64, 64, 0.89, 2.3)),
    **dict(_variants("vgg16.tv_in1k", 64, 32, 5.6, 19.0)),
    **dict(_variants("efficientnet_b0.ra_in1k", 64, 32, 0.36, 1.2)),
    **dict(_variants("inception_v3.tv_in1k", 96, 32, 1.4, 9.7)),
}
