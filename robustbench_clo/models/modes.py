"""Runs the user's network frozen and in eval mode, and restores its state afterwards."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch
from torch import nn

from robustbench_clo.core.errors import CloBenchError, explained
from robustbench_clo.models.foreign import ArtClassifier
from robustbench_clo.plugins.usercode import LIBRARIES
from robustbench_clo.runtime.devices import exact_fp32
from robustbench_clo.runtime.engine import Engine


def in_eval_mode(module: nn.Module) -> nn.Module:
    with suppress(NotImplementedError):  # an exported program has one fixed mode
        module.eval()
    return module


def is_hooked(module: nn.Module) -> bool:
    """Whether the module has a forward hook or a replaced `forward`, which its other methods would bypass."""
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def is_readable(value: object) -> bool:
    """Whether a value seen inside a pass is a tensor that can be used after it: not quantised, and not in a vmap."""
    return isinstance(value, torch.Tensor) and not (value.is_quantized or torch._C._functorch.is_batchedtensor(value))


def is_plain(network: nn.Module) -> bool:
    """Whether the network has only library layers, which keep no Python state or random generator of their own."""

    def plain(layer: nn.Module) -> bool:
        wraps_code = isinstance(layer, torch.fx.GraphModule | ArtClassifier)
        backward = [each._backward_hooks for each in layer.parameters(recurse=False)]
        hooked = is_hooked(layer) or any([*backward, layer._backward_hooks, layer._backward_pre_hooks])
        code = type(layer), *filter(callable, vars(layer).values())
        packages = {str(getattr(each, "__module__", "")).partition(".")[0] for each in code}
        return packages.issubset(LIBRARIES) and not (wraps_code or hooked)

    return all(map(plain, network.modules()))


def _tensors(network: nn.Module) -> list[torch.Tensor]:
    return [*network.parameters(), *network.buffers()]


def device_of(network: nn.Module, otherwise: torch.device) -> torch.device:
    return next((tensor.device for tensor in _tensors(network)), otherwise)


@contextmanager
def frozen(network: nn.Module, device: torch.device) -> Iterator[None]:
    """Inside the block, the network is frozen, in eval mode and on the device."""
    modes = [(module, module.training) for module in network.modules()]
    original_device = device_of(network, device)
    trainable = [parameter for parameter in network.parameters() if parameter.requires_grad]
    try:
        for parameter in trainable:  # otherwise another library's backward pass would fill their gradients
            parameter.requires_grad_(False)
        in_eval_mode(network.to(device))
        yield
    finally:
        network.to(original_device)
        for parameter in trainable:
            parameter.requires_grad_()
        for module, training in modes:
            module.training = training


@contextmanager
def dry_run(network: nn.Module) -> Iterator[torch.device]:
    """Inside the block, passes change nothing in the network and track no gradients. It yields the network's device."""
    device = device_of(network, torch.device("cpu"))
    with frozen(network, device), torch.no_grad(), exact_fp32(device):
        yield device


def takes_channels_last(network: nn.Module, size: tuple[int, int]) -> bool:
    """Whether the network accepts the faster channels-last layout. One that flattens with `view` does not."""
    with suppress(CloBenchError), dry_run(network) as device:
        Engine(network, device, 2, channels_last=True).forward(torch.zeros(2, 3, *size))
        return True
    return False


def copy_if_possible(network: nn.Module, share_weights: bool = False) -> nn.Module:
    """A deep copy, or the network itself if it holds a lock, an open file or a tensor that cannot be copied."""
    shared = _tensors(network) if share_weights else ()
    with suppress(CloBenchError), explained("The model cannot be copied"):  # copying runs the user's code
        return copy.deepcopy(network, {id(tensor): tensor for tensor in shared})
    return network
