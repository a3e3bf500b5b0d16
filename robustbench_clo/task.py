"""Joins a model, a defense and data into one classifier and one stream of labelled 8-bit images."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor, nn

from robustbench_clo.checks import View, examine
from robustbench_clo.data.catalog import SAMPLE, catalog_name, open_source
from robustbench_clo.data.framing import Framing, choose_framing
from robustbench_clo.data.labels import Vocabulary, map_labels
from robustbench_clo.data.source import Source
from robustbench_clo.edits import to_unit
from robustbench_clo.engine import Engine, batch_size_for
from robustbench_clo.errors import CloBenchError, explained
from robustbench_clo.models import in_eval_mode, load_model
from robustbench_clo.models.foreign import as_module
from robustbench_clo.models.wrappers import Normalized, Restrict, Upscale
from robustbench_clo.protocols import Defense
from robustbench_clo.randomness import seeded
from robustbench_clo.registry import Plugin, load_defense
from robustbench_clo.usercode import names_file

UNDEFENDED = "undefended"
"""As the source of a transfer: the scored model without its defense."""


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
    defense: Plugin[Defense] | None
    original: Engine
    """The whole classifier in fp32: what the referee runs."""
    view: View
    surrogate: Surrogate | None
    vocabulary: Vocabulary
    classes: Sequence[int]
    """The outputs that can be predicted."""
    source: Source
    framing: Framing
    labels: dict[int, int]
    """The model's index for each chosen row of the source."""

    @property
    def attacked(self) -> View:
        return self.surrogate.view if self.surrogate else self.view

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
    return load_model(model, checkpoint, size) if isinstance(model, str) else as_module(model)


@contextmanager
def open_task(
    recipe: Recipe, device: torch.device, model: Any, dataset: Any, defense: Any, surrogate: Any = None
) -> Iterator[Task]:
    """Set up the recipe; the objects stand in where it has None. A user's module is handed back as it came."""
    plugin = load_defense(recipe.defense or defense) if recipe.defense or defense else None
    source = open_source(recipe.dataset or dataset, recipe.split)
    rows = source.select(recipe.limit, recipe.seed)
    network = resolve_model(recipe.model or model, recipe.checkpoint, recipe.size)
    name = _name_of(network, recipe.model)
    framing = choose_framing(source, network.preprocessing if isinstance(network, Normalized) else None, recipe.size)

    with ExitStack() as stack, torch.inference_mode(False):
        stack.enter_context(_borrowed(network, device))
        classifier = _resizing(network, framing.upscale)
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

        def restricted(engine: Engine) -> Engine:
            if not recipe.restrict_classes:
                return engine
            return replace(engine, module=nn.Sequential(engine.module, Restrict(classes, outputs).to(device)))

        def view_of(engine: Engine) -> View:
            view = examine(engine, first)
            return replace(view, engine=restricted(view.engine))

        other = None
        if surrogate is not None:
            spec = locate(surrogate)
            twin = network if spec == UNDEFENDED else resolve_model(spec or surrogate, None, None)
            stack.enter_context(_borrowed(twin, device))
            engine = _surrogate_engine(twin, network, framing, original, first)
            other = Surrogate(_name_of(twin, recipe.model if twin is network else spec), spec, view_of(engine))
        view = view_of(original)
        original = restricted(original) if view.flags else view.engine
        labels = {row: mapping[source.label(row)] for row in rows}
        yield Task(name, network, plugin, original, view, other, vocabulary, classes, source, framing, labels)


def _name_of(network: nn.Module, spec: str | None) -> str:
    return network.tag if isinstance(network, Normalized) else Path(spec).name if spec else type(network).__name__


def _resizing(network: nn.Module, size: tuple[int, int] | None) -> nn.Module:
    return nn.Sequential(Upscale(size), network) if size else network


def _surrogate_engine(twin: nn.Module, network: nn.Module, framing: Framing, original: Engine, image: Tensor) -> Engine:
    """The source of a transfer takes the scored model's images, resized inside it, and must have the same classes."""
    size = framing.upscale
    if twin is not network and isinstance(twin, Normalized):
        size = tuple(twin.preprocessing["input_size"][1:])
    engine = replace(original, module=_resizing(twin, None if size == framing.size else size))
    with seeded(0, engine.device):
        outputs = [each.logits(image).shape[1] for each in (engine, original)]
    if outputs[0] != outputs[1]:
        raise CloBenchError(f"--source has {outputs[0]} classes and --model {outputs[1]}. They must be the same.")
    names = [getattr(each, "class_names", None) for each in (twin, network)]
    if names[0] and names[1] and any(names[0][index] != names[1][index] for index in range(outputs[0])):
        raise CloBenchError("--source names other classes than --model, or orders them otherwise.")
    return engine


def _count_outputs(original: Engine, image: Tensor, source: Source) -> int:
    try:
        with seeded(0, original.device):
            outputs = original.logits(image).shape[1]
        if source.name == SAMPLE and outputs < 1000:
            raise CloBenchError(f"The model has {outputs} outputs.")
    except CloBenchError as error:
        if source.name != SAMPLE:
            raise
        raise CloBenchError(f"{error} Without --dataset only ImageNet models run: name this model's data.") from error
    return outputs


@contextmanager
def _borrowed(network: nn.Module, device: torch.device) -> Iterator[None]:
    modes = [(module, module.training) for module in network.modules()]
    tensors = [*network.parameters(), *network.buffers()]
    if any(tensor.dtype in (torch.float16, torch.bfloat16) for tensor in tensors):
        raise CloBenchError("The model holds 16-bit weights, and the referee needs fp32. Call model.float() first.")
    home = tensors[0].device if tensors else device
    trainable = [parameter for parameter in network.parameters() if parameter.requires_grad]
    try:
        for parameter in trainable:  # or another library's backward pass would fill their gradients
            parameter.requires_grad_(False)
        in_eval_mode(network.to(device))
        yield
    finally:
        network.to(home)
        for parameter in trainable:
            parameter.requires_grad_()
        for module, training in modes:
            module.training = training
