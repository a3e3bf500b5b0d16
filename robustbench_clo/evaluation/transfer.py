"""Loads the source of a transfer attack: the model on which the edits are crafted."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from difflib import get_close_matches
from typing import Any

import torch
from torch import Tensor, nn

from robustbench_clo.core.edits import to_unit
from robustbench_clo.core.errors import CloBenchError
from robustbench_clo.core.randomness import seeded
from robustbench_clo.evaluation.opening import restricted
from robustbench_clo.evaluation.task import Task, TransferSource
from robustbench_clo.models.adapting import adapted
from robustbench_clo.models.loading import name_of, open_model
from robustbench_clo.models.modes import frozen, in_eval_mode
from robustbench_clo.models.spec import ModelSpec
from robustbench_clo.models.wrappers import Described, resizing
from robustbench_clo.records.setup import Setup
from robustbench_clo.runtime.engine import Engine
from robustbench_clo.search.checks import at_chance, examine

UNDEFENDED = "undefended"
"""The value of --source that means the scored model without its defense."""
IMAGES_CHECKED = 32


@contextmanager
def with_source(task: Task, setup: Setup, source: Any) -> Iterator[Task]:
    """Add the source model to the task, if there is one, after checking that it has the same classes."""
    if source is None:
        yield task
        return
    model = ModelSpec.parse(source).absolute()
    spec = model.location
    if spec and spec != UNDEFENDED and get_close_matches(spec.lower(), [UNDEFENDED], cutoff=0.8):
        raise CloBenchError(f"Unknown source {spec!r}. Did you mean {UNDEFENDED}?")
    if spec == UNDEFENDED and not task.defense:
        if task.trained_with:
            raise CloBenchError("A model trained inside its defense has no undefended form. Name another --source.")
        raise CloBenchError("--source undefended needs a --defense. Without one, leave --source out.")
    size = task.framing.upscale or task.framing.size
    network = task.network if spec == UNDEFENDED else open_model(model, None, setup.size, size_of_data=size)
    batch = next(task.batches([list(task.labels)[:IMAGES_CHECKED]]))
    images, outputs = to_unit(batch.images).to(task.original.device), task.vocabulary.outputs
    with frozen(network, task.original.device), seeded(0, task.original.device):
        engine = _engine(network, task, setup, images[:1])
        _check_classes(engine.logits(images[:1]).shape[1], network, task)
        view = examine(engine, images[:1])
        view = replace(view, engine=restricted(view.engine, task.classes, outputs))
        correct = int(torch.eq(view.engine.logits(images).argmax(1), batch.labels).sum())
        if at_chance(correct, len(images), 1 / len(task.classes)):
            view = replace(view, flags=(*view.flags, "chance"))
        name = task.model_name if spec == UNDEFENDED else name_of(network, model)
        yield replace(task, source=TransferSource(name, spec, view))


def _engine(network: nn.Module, task: Task, setup: Setup, image: Tensor) -> Engine:
    """Wrap the source so that it takes the scored model's images, resized as if it were scored itself."""

    def resized_to(size: tuple[int, int] | None) -> Engine:
        classifier = in_eval_mode(adapted(network, size or task.framing.size, task.original.device))
        return replace(task.original, module=resizing(classifier, None if size == task.framing.size else size))

    if network is task.network or setup.size:
        return resized_to(task.framing.upscale)
    if isinstance(network, Described):
        return resized_to(tuple(network.preprocessing["input_size"][1:]))
    with suppress(CloBenchError):
        (engine := resized_to(None)).logits(image)
        return engine
    return resized_to(task.framing.upscale)


def _check_classes(outputs: int, network: nn.Module, task: Task) -> None:
    if outputs != task.vocabulary.outputs:
        raise CloBenchError(f"--source has {outputs} classes and --model {task.vocabulary.outputs}. They must agree.")
    own, scored = (getattr(each, "class_names", None) for each in (network, task.network))
    if own and scored and any(own[index] != scored[index] for index in range(outputs)):
        raise CloBenchError("--source names other classes than --model, or has them in another order.")
