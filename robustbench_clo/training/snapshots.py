"""Copies weights and optimiser state to and from named tensors, for checkpoints and for rolling trials back."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor, nn

Learners = Mapping[str, tuple[nn.Module, torch.optim.Optimizer]]
"""Modules with their optimisers, keyed by the prefix that their tensors' names get in a snapshot."""


def take(learners: Learners) -> dict[str, Tensor]:
    """Return a copy, on the CPU, of all weights and optimiser state."""
    state: dict[str, Tensor] = {}
    for prefix, (module, optimizer) in learners.items():
        state |= {f"{prefix}model/{name}": tensor for name, tensor in module.state_dict().items()}
        for index, values in optimizer.state_dict()["state"].items():
            state |= {f"{prefix}{index}/{name}": tensor for name, tensor in values.items() if tensor is not None}
    return {name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, tensor in state.items()}


def restore(learners: Learners, state: Mapping[str, Tensor], layout: torch.memory_format) -> None:
    """Load a snapshot back into the modules and their optimisers."""
    parts: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in state.items():
        owner, _, name = key.partition("/")
        parts[owner][name] = tensor.clone(memory_format=layout if tensor.ndim == 4 else torch.contiguous_format)
    for prefix, (module, optimizer) in learners.items():
        module.load_state_dict(parts[f"{prefix}model"])
        groups = optimizer.state_dict()["param_groups"]
        indices = [index for group in groups for index in group["params"] if f"{prefix}{index}" in parts]
        by_index = {index: parts[f"{prefix}{index}"] for index in indices}
        optimizer.load_state_dict({"state": by_index, "param_groups": groups})
