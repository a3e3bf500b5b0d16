"""Tells one classifier from another by content."""

import hashlib

import torch
from torch import nn

from robustbench_clo.usercode import source_digest

LIBRARIES = ("torch", "torchvision", "timm", "robustbench_clo")


def weights_digest(model: nn.Module) -> str:
    """A hash of all parameters and buffers, also those that a state dict leaves out."""
    digest = hashlib.sha256()
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        digest.update(f"{name}{tensor.dtype}{tuple(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def code_digest(model: nn.Module) -> str:
    """A hash of the files that define the user's own layers."""
    classes = {type(module) for module in model.modules()}
    return source_digest(kind for kind in classes if kind.__module__.partition(".")[0] not in LIBRARIES)
