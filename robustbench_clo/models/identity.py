"""Hashes and test images that tell one classifier from another."""

import hashlib
import inspect
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.ao.nn.quantized.modules.utils import WeightedQuantizedModule

from robustbench_clo.plugins.state import bytes_of
from robustbench_clo.plugins.usercode import files_digest


def weights_digest(model: nn.Module) -> str:
    """A hash of all parameters and buffers, also those that a state dict leaves out."""
    digest = hashlib.sha256()
    for name, tensor in [*model.named_parameters(), *model.named_buffers(), *_packed_weights(model)]:
        digest.update(f"{name}{tensor.dtype}{tuple(tensor.shape)}".encode())
        digest.update(bytes_of(tensor))
    return digest.hexdigest()


def _packed_weights(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The weights and scales of quantised layers, which torch holds neither as parameters nor as buffers."""
    for prefix, layer in model.named_modules():
        if isinstance(layer, WeightedQuantizedModule):
            for name, value in layer.state_dict().items():
                parts = value if isinstance(value, tuple) else [value]
                yield from ((f"{prefix}.{name}", part) for part in parts if isinstance(part, Tensor))


def code_digest(model: nn.Module, spec: str | None) -> str:
    """A hash of the layers' names and classes, and of the files behind the layers, hooks and factory."""
    code: list[object] = []
    for module in model.modules():
        hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
        code += [type(module), *hooks, *filter(inspect.isfunction, vars(module).values())]
    structure = repr([(name, type(module).__name__) for name, module in model.named_modules()])
    return hashlib.sha256((structure + files_digest(code, spec)).encode()).hexdigest()


def fixed_images(size: Sequence[int]) -> Tensor:
    """Three synthetic images that are the same in every run: soft blobs, those blobs with stray pixels, and noise."""
    generator = torch.Generator().manual_seed(0)
    blobs = F.interpolate(torch.rand(1, 3, 8, 8, generator=generator), size, mode="bilinear")
    noise = torch.rand(1, 3, *size, generator=generator)
    stray = torch.rand(*size, generator=generator) < 16 / (size[0] * size[1])
    return torch.cat([blobs, torch.where(stray, noise.round(), blobs), noise])
