"""Joins a model, a defense and data into one classifier and one stream of labelled 8-bit images."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor, nn

from robustbench_clo.data.catalog import SAMPLE, catalog_name, open_source
from robustbench_clo.data.framing import Framing, choose_framing
from robustbench_clo.data.labels import Vocabulary, map_labels
from robustbench_clo.data.source import Source
from robustbench_clo.edits import to_unit
from robustbench_clo.engine import Engine, batch_size_for
from robustbench_clo.errors import CloBenchError, explained
from robustbench_clo.models import in_eval_mode, load_model
from robustbench_clo.models.wrappers import Normalized, Restrict, Upscale
from robustbench_clo.protocols import Defense
from robustbench_clo.referee import finite
from robustbench_clo.registry import Plugin, load_defense
from robustbench_clo.usercode import names_file


class Recipe(BaseModel, frozen=True):
    """How to set a task up. None stands where the Python API was handed an object."""

    model: str | None
    checkpoint: str | None = None
    defense: str | None = None
    dataset: str | None
    split: str | None = None
    size: int | None = None
    label_map: dict[str, int] | str | None = None
    restrict_classes: bool = False
    limit: int | None = None
    seed: int = 0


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
class Task:
    model_name: str
    network: nn.Module
    """The model as it was given, without defense or upscaling."""
    defense: Plugin[Defense] | None
    original: Engine
    """The whole classifier in fp32: what the referee runs."""
    vocabulary: Vocabulary
    classes: Sequence[int]
    """The outputs that can be predicted."""
    source: Source
    framing: Framing
    labels: dict[int, int]
    """The model's index for each chosen row of the source."""

    def batches(self, groups: Sequence[Sequence[int]]) -> Iterator[Batch]:
        """One batch for each group of ascending rows."""
        stream = self.framing.read(self.source, [row for group in groups for row in group])
        for group in groups:
            names, images = zip(*islice(stream, len(group)), strict=True)
            yield Batch(group, names, torch.stack(images), torch.tensor([self.labels[row] for row in group]))


def locate(spec: Any) -> str | None:
    """A model, defense or data set's name in a form that holds from any folder, or None for an object."""
    if not isinstance(spec, str | os.PathLike):
        return None
    if isinstance(spec, str) and spec.startswith("local-dir:"):
        return f"local-dir:{Path(spec.removeprefix('local-dir:')).expanduser().resolve()}"
    return str(Path(spec).expanduser().absolute()) if names_file(str(spec)) else str(spec)


def locate_dataset(dataset: Any) -> str | None:
    if not isinstance(dataset, str | os.PathLike):
        return None
    path = Path(dataset).expanduser()
    return catalog_name(dataset) or str(path.resolve() if path.exists() else dataset)


def resolve_model(model: Any, checkpoint: str | os.PathLike[str] | None, size: int | None) -> nn.Module:
    network = load_model(model, checkpoint, size) if isinstance(model, str) else model
    if not isinstance(network, nn.Module):
        raise CloBenchError(f"The model is a {type(network).__name__}. Give a name or a torch.nn.Module.")
    return network


@contextmanager
def open_task(recipe: Recipe, device: torch.device, model: Any, dataset: Any, defense: Any) -> Iterator[Task]:
    """Set up the recipe; the objects stand in where it has None. A user's module is handed back as it came."""
    plugin = load_defense(recipe.defense or defense) if recipe.defense or defense else None
    source = open_source(recipe.dataset or dataset, recipe.split)
    rows = source.select(recipe.limit, recipe.seed)
    network = resolve_model(recipe.model or model, recipe.checkpoint, recipe.size)
    known = network if isinstance(network, Normalized) else None
    name = known.tag if known else Path(recipe.model).name if recipe.model else type(network).__name__
    framing = choose_framing(source, known.preprocessing if known else None, recipe.size)

    with _borrowed(network, device), torch.inference_mode(False):
        classifier = nn.Sequential(Upscale(framing.upscale), network) if framing.upscale else network
        if plugin:
            with explained(f"The defense {plugin.name} failed"):
                classifier = plugin.instance.wrap(classifier).to(device)
        original = Engine(in_eval_mode(classifier), device, batch_size_for(device, framing.network_pixels))
        first = to_unit(next(framing.read(source, rows[:1]))[1][None])
        outputs = _count_outputs(original, first, source)
        vocabulary = Vocabulary(getattr(network, "class_names", None), outputs)
        # The classes to restrict to are those of the whole source, whatever --limit chose.
        seen = range(source.size) if recipe.restrict_classes else rows
        mapping = map_labels(source, {source.label(row) for row in seen}, vocabulary, recipe.label_map)
        classes = sorted(set(mapping.values())) if recipe.restrict_classes else range(outputs)
        if len(classes) < 2:
            raise CloBenchError("--restrict-classes needs a data set with at least two classes.")
        if recipe.restrict_classes:
            original.module = nn.Sequential(classifier, Restrict(classes, outputs).to(device))
        labels = {row: mapping[source.label(row)] for row in rows}
        yield Task(name, network, plugin, original, vocabulary, classes, source, framing, labels)


def _count_outputs(original: Engine, image: Tensor, source: Source) -> int:
    try:
        logits = original.logits(image)
        if source.name == SAMPLE and logits.shape[1] < 1000:
            raise CloBenchError(f"The model has {logits.shape[1]} outputs.")
    except CloBenchError as error:
        if source.name != SAMPLE:
            raise
        raise CloBenchError(f"{error} Without --dataset only ImageNet models run: name this model's data.") from error
    in_company = original.logits(torch.cat([image, image / 2]))[:1]
    if (finite(logits) - finite(in_company)).abs().max() > 2e-4 * logits.abs().max():
        raise CloBenchError(
            "The model gives other scores for the same image, so a success could be luck. "
            "Turn off its randomness and any statistics taken across the batch."
        )
    return logits.shape[1]


@contextmanager
def _borrowed(network: nn.Module, device: torch.device) -> Iterator[None]:
    modes = [(module, module.training) for module in network.modules()]
    tensors = [*network.parameters(), *network.buffers()]
    if any(tensor.dtype in (torch.float16, torch.bfloat16) for tensor in tensors):
        raise CloBenchError("The model holds 16-bit weights, and the referee needs fp32. Call model.float() first.")
    home = tensors[0].device if tensors else device
    try:
        in_eval_mode(network.to(device))
        yield
    finally:
        network.to(home)
        for module, training in modes:
            module.training = training
