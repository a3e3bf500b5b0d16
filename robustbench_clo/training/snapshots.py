"""Weights and optimisers' state as plain named tensors, for checkpoints and for trials that are rolled back."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor, nn

Learners = Mapping[str, tuple[nn.Module, torch.optim.Optimizer]]
"""By the prefix of their tensors' names."""


def take(learners: Learners) -> dict[str, Tensor]:
    state: dict[str, Tensor] = {}
    for prefix, (module, optimizer) in learners.items():
        state |= {f"{prefix}model/{name}": tensor for name, tensor in module.state_dict().items()}
        for index, values in optimizer.state_dict()["state"].items():
            state |= {f"{prefix}{index}/{name}": tensor for name, tensor in values.items() if tensor is not None}
    return {name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, tensor in state.items()}


def restore(learners: Learners, state: Mapping[str, Tensor], layout: torch.memory_format) -> None:
    parts: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in state.items():
        owner, _, name = key.partition("/")
        parts[owner][name] = tensor.clone(memory_format=layout if tensor.ndim == 4 else torch.contiguous_format)
    for prefix, (module, optimizer) in learners.items():
        module.load_state_dict(parts[f"{prefix}model"])
        groups = optimizer.state_dict()["param_groups"]
        indices = [index for group in groups for index in group["params"] if f"{prefix}{index}" in parts]
        optimizer.load_state_dict(
            {"state": {index: parts[f"{prefix}{index}"] for index in indices}, "param_groups": groups}
        )
