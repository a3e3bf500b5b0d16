"""Chooses the precision that a network is trained in."""

from typing import Any

import torch
from torch import nn

from robustbench_clo.core.errors import explained
from robustbench_clo.core.hooks import hooked
from robustbench_clo.core.types import Size
from robustbench_clo.models.modes import dry_run
from robustbench_clo.runtime.devices import has_bfloat16

CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d


def choose_dtype(precision: str | None, classifier: nn.Module, size: Size, device: torch.device) -> torch.dtype:
    """Return bfloat16 if it is asked for or native, and gives correct gradients. Otherwise return float32."""
    wanted = precision == "bfloat16" or (precision is None and has_bfloat16(device))
    if wanted and device.type == "cpu" and not has_bfloat16(device):
        with explained("This processor cannot train in bfloat16", "Leave out --precision."):
            kernel = torch.ones(8, 8, 3, 3, dtype=torch.bfloat16, requires_grad=True)
            torch.conv2d(kernel.new_ones(2, 8, 8, 8), kernel).sum().backward()
    # For such a convolution, oneDNN's bfloat16 kernels return uninitialised memory as the weights' gradient.
    faulty = wanted and device.type == "cpu" and _stride_exceeds_input(classifier, size)
    return torch.bfloat16 if wanted and not faulty else torch.float32


def _stride_exceeds_input(classifier: nn.Module, size: Size) -> bool:
    """Tell whether any convolution gets a feature map that is narrower than its stride."""
    narrow = []

    def watch(layer: Any, inputs: Any) -> None:
        narrow.append(inputs[0].shape[-1] < layer.stride[-1])

    strided = [layer for layer in classifier.modules() if isinstance(layer, CONVOLUTIONS) and layer.stride[-1] > 1]
    with hooked(strided, before=watch), dry_run(classifier) as device, explained("Training failed"):
        if strided:
            classifier(torch.zeros(1, 3, *size, device=device))
    return any(narrow)
