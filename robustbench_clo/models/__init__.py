"""Classifiers: modules from RGB images in [0, 1] to logits."""

import os
from contextlib import suppress
from pathlib import Path

from torch import nn

from robustbench_clo.errors import CloBenchError, explained
from robustbench_clo.models.foreign import as_module
from robustbench_clo.models.pretrained import load_checkpoint, load_pretrained
from robustbench_clo.usercode import load_object, names_file


def load_model(name: str, checkpoint: str | os.PathLike[str] | None = None, size: int | None = None) -> nn.Module:
    """A classifier from a timm name, `googlenet` or `file.py:factory`, or a timm architecture with a checkpoint."""
    if not names_file(name):
        return (
            load_checkpoint(name, Path(checkpoint).expanduser(), size) if checkpoint else load_pretrained(name)
        ).eval()
    if checkpoint:
        raise CloBenchError("--checkpoint is for timm architectures. A factory loads its own weights.")
    factory = load_object(name)
    with explained(f"The factory {name} failed"):
        model = factory if isinstance(factory, nn.Module) else factory()
    return in_eval_mode(as_module(model))


def in_eval_mode(module: nn.Module) -> nn.Module:
    with suppress(NotImplementedError):  # an exported program has one fixed mode
        module.eval()
    return module
