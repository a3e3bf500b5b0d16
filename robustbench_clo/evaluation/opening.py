"""Loads the model, the defenses and the images that a setup names, and joins them into a task."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from robustbench_clo.core.edits import to_unit
from robustbench_clo.core.errors import CloBenchError
from robustbench_clo.core.randomness import seeded
from robustbench_clo.core.types import Size
from robustbench_clo.data.catalog import PHOTO_SIZE, open_image_set
from robustbench_clo.data.framing import Framing, choose_framing, small_size
from robustbench_clo.data.image_set import ImageSet
from robustbench_clo.data.labels import Vocabulary, map_labels
from robustbench_clo.data.seen import select_unseen, unseen_rows
from robustbench_clo.data.selection import select
from robustbench_clo.evaluation.normalisation_check import SCREENED, TESTED, Labelled, advice_on_normalisation
from robustbench_clo.evaluation.task import UNSEEN, Task
from robustbench_clo.models.adapting import adapted
from robustbench_clo.models.defended import Defended, defend, network_pixels, refuse_upscaled_cut
from robustbench_clo.models.defense_hooks import certifier_of, voting_among
from robustbench_clo.models.loading import name_of, open_model
from robustbench_clo.models.modes import copy_if_possible, frozen, in_eval_mode
from robustbench_clo.models.normalisation import as_options, assumed_normalisation
from robustbench_clo.models.pretrained import preprocessing_of
from robustbench_clo.models.spec import ModelSpec
from robustbench_clo.models.wrappers import Restrict, lost_fingerprints, resizing, training_images
from robustbench_clo.plugins.chains import Chain
from robustbench_clo.plugins.protocols import Certifies
from robustbench_clo.records.setup import Setup
from robustbench_clo.runtime.devices import batch_size_for
from robustbench_clo.runtime.engine import Engine
from robustbench_clo.search.checks import AttackerView, examine

SAMPLE_IMAGES = 16
"""The number of images on which the assumptions behind a certificate are tested."""


@contextmanager
def open_task(
    setup: Setup, device: torch.device, model: ModelSpec, dataset: Any, defense: Any, replays: bool = False
) -> Iterator[Task]:
    """Load what the setup names, and use the given objects where it names nothing.

    A user's module gets its mode and device back on exit. A task that only `replays` stored results is opened even if
    its normalisation looks wrong.
    """
    defenses = Chain.load(setup.defense or defense)
    for link in defenses.needs_training:
        raise CloBenchError(
            f"{link.name} must be trained first: run `clo-bench train --model {setup.model or 'MODEL'} "
            f"--defense {link.name} --dataset DATA --out DIR`, with --pretrained for timm's weights, and evaluate that."
        )
    image_set = open_image_set(setup.dataset or dataset, setup.split, setup.limit, setup.selection).cached()
    rows = select(image_set, setup.limit, setup.seed, setup.selection)
    network = network_of(setup, model, small_size(image_set) or (PHOTO_SIZE, PHOTO_SIZE))
    may_be_trained_on = _may_be_trained_on(network, setup, image_set)
    image_set, rows, trained_on = _without_training_images(image_set, rows, network, setup)
    framing = choose_framing(image_set, preprocessing_of(network, setup.test_size), setup.size, setup.crop)
    with frozen(network, device), torch.inference_mode(False):
        undefended = in_eval_mode(adapted(network, framing.upscale or framing.size, device))
        classifier = _classifier(undefended, defenses, framing, setup)
        pixels = network_pixels(classifier, framing.size)
        original = Engine(in_eval_mode(classifier.to(device)), device, batch_size_for(device, pixels))
        sample = to_unit(torch.stack([image for _, image in framing.read(image_set, rows[:SAMPLE_IMAGES])])).to(device)
        vocabulary = Vocabulary.of(network, _count_outputs(original, sample[:1], image_set))
        labels, classes = _labels_and_classes(image_set, rows, vocabulary, setup)
        original, view, certifier, uncertified = _examined(original, sample, classes, vocabulary.outputs)
        task = Task(
            model_name=name_of(network, model),
            network=network,
            undefended=undefended,
            defense=defenses,
            original=original,
            view=view,
            vocabulary=vocabulary,
            classes=classes,
            image_set=image_set,
            framing=framing,
            labels=labels,
            trained_on=trained_on,
            network_pixels=pixels,
            certifier=certifier,
            uncertified=uncertified,
            may_be_trained_on=may_be_trained_on,
        )
        yield task if replays else _with_checked_normalisation(task, setup)


def network_of(setup: Setup, model: ModelSpec, size_of_data: Size) -> nn.Module:
    """Load the model with the setup's checkpoint, size and normalisation."""
    return open_model(model, setup.checkpoint, setup.size, setup.normalisation, size_of_data, setup.reads_normalisation)


def _with_checked_normalisation(task: Task, setup: Setup) -> Task:
    """If another normalisation is clearly better, stop where this one is assumed, and note it where it was given."""
    if (in_use := setup.normalisation or assumed_normalisation(task.network)) is None:
        return task

    def labelled(labels: dict[int, int], most: int) -> Labelled:
        rows = list(labels)[:: math.ceil(len(labels) / most)]  # spread out, since they may be sorted by class
        images = (image for _, image in task.framing.read(task.image_set, rows))
        return zip(images, map(labels.__getitem__, rows), strict=True)

    def tested() -> Labelled:
        # The images that --limit leaves may be too few to tell. Others may be unreadable, or of unknown classes.
        if len(task.labels) < min(TESTED, task.image_set.size):
            with suppress(CloBenchError):
                rows = select(task.image_set, TESTED, setup.seed, setup.selection)
                vocabulary = Vocabulary.of(task.network, task.vocabulary.outputs)
                return list(labelled(_labels_and_classes(task.image_set, rows, vocabulary, setup)[0], TESTED))
        return labelled(task.labels, TESTED)

    engine = replace(task.original, module=resizing(task.undefended, task.framing.upscale))
    engine = restricted(engine, task.classes, task.vocabulary.outputs)
    advice = advice_on_normalisation(engine, in_use, labelled(task.labels, SCREENED), tested)
    if advice and not setup.normalisation:
        raise CloBenchError(f"{advice} To keep the present ones, give {as_options(in_use)}.")
    return replace(task, normalisation_doubt=advice)


def _without_training_images(
    image_set: ImageSet, rows: list[int], network: nn.Module, setup: Setup
) -> tuple[ImageSet, list[int], int]:
    """Return the images and rows to score, and how many of them the model was trained on.

    Training images are left out unless the user gave `--split train`.
    """
    seen = training_images(network)
    overlap = len(rows) - len(unseen_rows(image_set, rows, seen)) if seen else 0
    if not overlap or setup.keep_trained_on:
        return image_set, rows, overlap
    rows = select_unseen(image_set, seen, setup.limit, setup.seed, setup.selection)
    return replace(image_set, name=image_set.name + UNSEEN), rows, 0


def _classifier(network: nn.Module, defenses: Chain, framing: Framing, setup: Setup) -> nn.Module:
    """Wrap the network in its upscaling and its defenses."""
    if setup.size and framing.upscale and isinstance(network, Defended):
        raise CloBenchError("--size would upscale the images before the model's defense. Leave it out.")
    if setup.size and defenses.sizes(framing.size)[-1] != framing.upscale:
        refuse_upscaled_cut(defenses, framing)
    # A defense may change the network that it is given.
    return defend(defenses, copy_if_possible(network) if defenses else network, framing.size, framing.upscale)


def _labels_and_classes(
    image_set: ImageSet, rows: list[int], vocabulary: Vocabulary, setup: Setup
) -> tuple[dict[int, int], Sequence[int]]:
    """Return the model's class index for each row, and the classes that may be predicted."""
    # The classes to restrict to are those of the whole data set, whatever --limit chose.
    seen = range(image_set.size) if setup.restrict_classes else rows
    mapping = map_labels(image_set, {image_set.label(row) for row in seen}, vocabulary, setup.label_map)
    classes = sorted(set(mapping.values())) if setup.restrict_classes else range(vocabulary.outputs)
    if len(classes) < 2:
        raise CloBenchError("--restrict-classes needs a data set with at least two classes.")
    return {row: mapping[image_set.label(row)] for row in rows}, classes


def _examined(
    original: Engine, sample: Tensor, classes: Sequence[int], outputs: int
) -> tuple[Engine, AttackerView, Certifies | None, str | None]:
    """Check the model for gradient masking and for a certificate, and restrict it to the classes.

    Returns the classifier, the attacker's view of it, its certifier, and the reason if its certificate is not valid.
    """
    if len(classes) < outputs:
        original = replace(original, module=voting_among(original.module, Restrict(classes, outputs).to(sample.device)))
    view = examine(original, sample[:1])
    original.pads = view.engine.pads
    certificate = certifier_of(original.module, "random" in view.flags, sample)
    is_same = view.engine.module is original.module and not view.flags
    view = replace(view, engine=restricted(view.engine, classes, outputs))
    return view.engine if is_same else restricted(original, classes, outputs), view, *certificate


def _may_be_trained_on(network: nn.Module, setup: Setup, image_set: ImageSet) -> bool:
    """Tell whether these images may include training images that cannot be recognised.

    That happens when a model has lost its trained_on.safetensors. Only its own held-out split is then known to be new
    to it.
    """
    for lost in lost_fingerprints(network):
        is_own_data = setup.dataset is not None and setup.dataset == lost.dataset
        is_own_split = is_own_data and setup.split == lost.split
        if is_own_split and not lost.test_images and not setup.keep_trained_on:
            raise CloBenchError(
                f"The model was trained on most of {setup.dataset}, and without its trained_on.safetensors those "
                "images cannot be left out. Restore that file, or name other images with --dataset."
            )
        if not (is_own_split and lost.test_images == image_set.size):
            return True
    return False


def restricted(engine: Engine, classes: Sequence[int], outputs: int) -> Engine:
    """Return an engine that predicts only these classes, out of the model's `outputs` classes."""
    if len(classes) == outputs:
        return engine
    return replace(engine, module=nn.Sequential(engine.module, Restrict(classes, outputs).to(engine.device)))


def _count_outputs(original: Engine, image: Tensor, image_set: ImageSet) -> int:
    try:
        with seeded(0, original.device):
            outputs = original.logits(image).shape[1]
        if image_set.is_demo and outputs < 1000:
            raise CloBenchError(f"The model has {outputs} outputs.")
    except CloBenchError as error:
        if not image_set.is_demo:
            raise
        raise CloBenchError(f"{error} Without --dataset only ImageNet models run: name this model's data.") from error
    return outputs
