"""The precision that a network is trained in."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from robustbench_clo.errors import CloBenchError, explained
from robustbench_clo.models.modes import tried_out
from robustbench_clo.partitions import Size
from robustbench_clo.tuning import has_bfloat16

CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d


def check_precision(precision: str | None) -> None:
    if precision not in (None, "float32", "bfloat16"):
        raise CloBenchError(f"--precision {precision} is unknown. Give float32 or bfloat16.")


def choose_dtype(precision: str | None, classifier: nn.Module, size: Size, device: torch.device) -> torch.dtype:
    wanted = precision == "bfloat16" or (precision is None and has_bfloat16(device))
    if wanted and device.type == "cpu" and not has_bfloat16(device):
        with explained("This processor cannot train in bfloat16", "Leave out --precision."):
            kernel = torch.ones(8, 8, 3, 3, dtype=torch.bfloat16, requires_grad=True)
            torch.conv2d(kernel.new_ones(2, 8, 8, 8), kernel).sum().backward()
    # oneDNN's bfloat16 kernels then return uninitialised memory as the gradient of the weights.
    faulty = wanted and device.type == "cpu" and _strides_past_a_map(classifier, size)
    return torch.bfloat16 if wanted and not faulty else torch.float32


def _strides_past_a_map(classifier: nn.Module, size: Size) -> bool:
    """Whether a convolution gets a map that is narrower than its stride."""
    narrow = []

    def watch(layer: Any, inputs: Any) -> None:
        narrow.append(inputs[0].shape[-1] < layer.stride[-1])

    strided = [layer for layer in classifier.modules() if isinstance(layer, CONVOLUTIONS) and layer.stride[-1] > 1]
    with ExitStack() as hooks, tried_out(classifier) as device:
        for layer in strided:
            hooks.enter_context(layer.register_forward_pre_hook(watch))
        if strided:
            with explained("Training failed"):
                classifier(torch.zeros(1, 3, *size, device=device))
    return any(narrow)
