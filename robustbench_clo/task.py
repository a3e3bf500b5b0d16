"""Joins a model, a defense and data into one classifier and one stream of labelled 8-bit images."""

import copy
import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from robustbench_clo.chains import Chain
from robustbench_clo.checks import View, examine
from robustbench_clo.data.catalog import open_source
from robustbench_clo.data.framing import Framing, choose_framing
from robustbench_clo.data.labels import Vocabulary, map_labels
from robustbench_clo.data.seen import select_unseen, unseen_rows
from robustbench_clo.data.selection import select
from robustbench_clo.data.source import Source
from robustbench_clo.edits import to_unit
from robustbench_clo.engine import Engine, batch_size_for
from robustbench_clo.errors import CloBenchError
from robustbench_clo.models import load_model, name_of
from robustbench_clo.models.defended import Defended, defend, network_pixels, refuse_upscaled_cut
from robustbench_clo.models.modes import borrowed, in_eval_mode
from robustbench_clo.models.pretrained import preprocessing_of
from robustbench_clo.models.wrappers import Described, Restrict, lost_fingerprints, training_images
from robustbench_clo.offers import certifier_of, voting_among
from robustbench_clo.protocols import Certifies
from robustbench_clo.randomness import seeded
from robustbench_clo.recipe import Recipe

UNKNOWN_TRAINING = "training-images-unknown"
UNSEEN = " (images not trained on)"
SAMPLE_IMAGES = 16
"""On which a certificate's premises are tested."""


@dataclass(frozen=True)
class Batch:
    indices: Sequence[int]
    """Rows of the source."""
    names: Sequence[str]
    images: Tensor
    labels: Tensor

    def digest(self) -> str:
        digest = hashlib.sha256(repr((list(self.indices), self.names, self.labels.tolist())).encode())
        digest.update(self.images.contiguous().numpy().data)
        return digest.hexdigest()


@dataclass(frozen=True)
class Surrogate:
    """The model on which a transfer attack crafts its edits."""

    name: str
    spec: str | None
    view: View


@dataclass(frozen=True)
class Task:
    model_name: str
    network: nn.Module
    """The model as it was given, without defense or upscaling."""
    defense: Chain
    original: Engine
    """The whole classifier in fp32: what the referee runs."""
    view: View
    vocabulary: Vocabulary
    classes: Sequence[int]
    """The outputs that can be predicted."""
    source: Source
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
    surrogate: Surrogate | None = None

    @property
    def flags(self) -> list[str]:
        """The findings that bear on the scores. In a transfer, nothing that the scored model hides does."""
        unknown = [UNKNOWN_TRAINING] * self.may_be_trained_on
        if self.surrogate is None:
            return [*sorted(self.view.flags), *unknown]
        own = [flag for flag in self.view.flags if flag == "random"]
        return [*own, *(f"source-{flag}" for flag in sorted(self.surrogate.view.flags)), *unknown]

    @property
    def trained_with(self) -> Chain:
        """The defenses inside a trained model."""
        return Chain.load_installed(self.network.defense if isinstance(self.network, Described) else None)

    @property
    def attacked(self) -> View:
        return self.surrogate.view if self.surrogate else self.view

    def batches(self, groups: Sequence[Sequence[int]]) -> Iterator[Batch]:
        """One batch for each group of ascending rows."""
        stream = self.framing.read(self.source, [row for group in groups for row in group])
        for group in groups:
            names, images = zip(*islice(stream, len(group)), strict=True)
            yield Batch(group, names, torch.stack(images), torch.tensor([self.labels[row] for row in group]))


@contextmanager
def open_task(recipe: Recipe, device: torch.device, model: Any, dataset: Any, defense: Any) -> Iterator[Task]:
    """Set up the recipe; the objects stand in where it has None. A user's module is handed back as it came."""
    defenses = Chain.load(recipe.defense or defense)
    for link in defenses.needs_training:
        raise CloBenchError(
            f"{link.name} must be trained first: run `clo-bench train --model {recipe.model or 'MODEL'} "
            f"--defense {link.name} --dataset DATA --out DIR`, with --pretrained for timm's weights, and evaluate that."
        )
    source = open_source(recipe.dataset or dataset, recipe.split, recipe.limit).keeping()
    rows = select(source, recipe.limit, recipe.seed, recipe.selection)
    network = load_model(recipe.model or model, recipe.checkpoint, recipe.size)
    trained_on, may_be_trained_on = training_images(network), _may_be_trained_on(network, recipe, source)
    overlap = len(rows) - len(unseen_rows(source, rows, trained_on)) if trained_on else 0
    if overlap and not recipe.keep_trained_on:
        rows, overlap = select_unseen(source, trained_on, recipe.limit, recipe.seed, recipe.selection), 0
        source = replace(source, name=source.name + UNSEEN)
    name = name_of(network, recipe.model)
    framing = choose_framing(source, preprocessing_of(network, recipe.test_size), recipe.size, recipe.crop)

    with borrowed(network, device), torch.inference_mode(False):
        if recipe.size and framing.upscale and isinstance(network, Defended):
            raise CloBenchError("--size would upscale the images before the model's defense. Leave it out.")
        if recipe.size:
            refuse_upscaled_cut(defenses, framing)
        inner = network
        with suppress(Exception):  # a defense may change what it is given; some models cannot be copied
            inner = copy.deepcopy(network) if defenses else network
        classifier = defend(defenses, inner, framing.size, framing.upscale)
        pixels = network_pixels(classifier, framing.size)
        original = Engine(in_eval_mode(classifier.to(device)), device, batch_size_for(device, pixels))
        sample = to_unit(torch.stack([image for _, image in framing.read(source, rows[:SAMPLE_IMAGES])])).to(device)
        first = sample[:1]
        outputs = _count_outputs(original, first, source)
        vocabulary = Vocabulary.of(network, outputs)
        # The classes to restrict to are those of the whole source, whatever --limit chose.
        seen = range(source.size) if recipe.restrict_classes else rows
        mapping = map_labels(source, {source.label(row) for row in seen}, vocabulary, recipe.label_map)
        classes = sorted(set(mapping.values())) if recipe.restrict_classes else range(outputs)
        if len(classes) < 2:
            raise CloBenchError("--restrict-classes needs a data set with at least two classes.")
        if len(classes) < outputs:
            original = replace(original, module=voting_among(classifier, Restrict(classes, outputs).to(device)))
        view = examine(original, first)
        original.fills = view.engine.fills
        certifier, uncertified = certifier_of(original.module, "random" in view.flags, sample)
        alike = view.engine.module is original.module and not view.flags
        view = replace(view, engine=restricted(view.engine, classes, outputs))
        original = view.engine if alike else restricted(original, classes, outputs)
        labels = {row: mapping[source.label(row)] for row in rows}
        yield Task(
            name,
            network,
            defenses,
            original,
            view,
            vocabulary,
            classes,
            source,
            framing,
            labels,
            overlap,
            pixels,
            certifier,
            uncertified,
            may_be_trained_on,
        )


def _may_be_trained_on(network: nn.Module, recipe: Recipe, source: Source) -> bool:
    """Without its fingerprints, a model's own held-out split is all that is known to be new to it."""
    for lost in lost_fingerprints(network):
        is_own_data = recipe.dataset is not None and recipe.dataset == lost.dataset
        is_own_split = is_own_data and recipe.split == lost.split
        if is_own_split and not lost.test_images and not recipe.keep_trained_on:
            raise CloBenchError(
                f"The model was trained on most of {recipe.dataset}, and without its trained_on.safetensors those "
                "images cannot be left out. Restore that file, or name other images with --dataset."
            )
        if not (is_own_split and lost.test_images == source.size):
            return True
    return False


def restricted(engine: Engine, classes: Sequence[int], outputs: int) -> Engine:
    if len(classes) == outputs:
        return engine
    return replace(engine, module=nn.Sequential(engine.module, Restrict(classes, outputs).to(engine.device)))


def _count_outputs(original: Engine, image: Tensor, source: Source) -> int:
    try:
        with seeded(0, original.device):
            outputs = original.logits(image).shape[1]
        if source.is_demo and outputs < 1000:
            raise CloBenchError(f"The model has {outputs} outputs.")
    except CloBenchError as error:
        if not source.is_demo:
            raise
        raise CloBenchError(f"{error} Without --dataset only ImageNet models run: name this model's data.") from error
    return outputs
