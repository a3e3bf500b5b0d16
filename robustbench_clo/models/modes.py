"""Runs someone's network in eval mode, and hands it back as it came."""

import copy
import pickle
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any

import torch
from torch import nn

from robustbench_clo.core.errors import CloBenchError
from robustbench_clo.models.foreign import ArtClassifier
from robustbench_clo.plugins.usercode import LIBRARIES
from robustbench_clo.runtime.devices import exact_fp32
from robustbench_clo.runtime.engine import Engine


def in_eval_mode(module: nn.Module) -> nn.Module:
    with suppress(NotImplementedError):  # an exported program has one fixed mode
        module.eval()
    return module


def is_hooked(module: nn.Module) -> bool:
    """A hook or a swapped `forward` is a step that a module's own methods know nothing of."""
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def is_plain(network: nn.Module) -> bool:
    """Whether it is made of library layers alone, which keep no state or generator of their own in Python."""

    def from_a_library(code: Any) -> bool:
        return str(getattr(code, "__module__", "")).partition(".")[0] in LIBRARIES

    def plain(layer: nn.Module) -> bool:
        wraps_code = isinstance(layer, torch.fx.GraphModule | ArtClassifier)
        backward = [each._backward_hooks for each in layer.parameters(recurse=False)]
        hooked = is_hooked(layer) or any([*backward, layer._backward_hooks, layer._backward_pre_hooks])
        code = type(layer), *filter(callable, vars(layer).values())
        return all(map(from_a_library, code)) and not (wraps_code or hooked)

    return all(map(plain, network.modules()))


def device_of(network: nn.Module, otherwise: torch.device) -> torch.device:
    return next((tensor.device for tensor in chain(network.parameters(), network.buffers())), otherwise)


@contextmanager
def frozen(network: nn.Module, device: torch.device) -> Iterator[None]:
    """Inside, the network is frozen, in eval mode and on the device."""
    modes = [(module, module.training) for module in network.modules()]
    if any(tensor.dtype in (torch.float16, torch.bfloat16) for tensor in (*network.parameters(), *network.buffers())):
        raise CloBenchError("The model holds 16-bit weights, and the verifier needs fp32. Call model.float() first.")
    home = device_of(network, device)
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


@contextmanager
def dry_run(network: nn.Module) -> Iterator[torch.device]:
    """For trial passes that change nothing, on the device where the network is."""
    device = device_of(network, torch.device("cpu"))
    with frozen(network, device), torch.no_grad(), exact_fp32(device):
        yield device


def takes_channels_last(network: nn.Module, size: tuple[int, int]) -> bool:
    """That layout is faster, but a network that flattens with `view` fails on it."""
    with suppress(CloBenchError), dry_run(network) as device:
        Engine(network, device, 2, channels_last=True).forward(torch.zeros(2, 3, *size))
        return True
    return False


def copy_if_possible(network: nn.Module, share_weights: bool = False) -> nn.Module:
    """A deep copy, or the network itself if it holds a lock, an open file or a tensor that cannot be copied."""
    shared = chain(network.parameters(), network.buffers()) if share_weights else ()
    with suppress(TypeError, ValueError, RuntimeError, AttributeError, pickle.PicklingError, copy.Error):
        return copy.deepcopy(network, {id(tensor): tensor for tensor in shared})
    return network
