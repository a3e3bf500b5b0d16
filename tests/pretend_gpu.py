"""A second device on a machine without one. Its tensors lie on the CPU, but follow CUDA's rules on mixing devices."""

import sys

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from robustbench_clo.runtime.windows.maps import tensors_in

DEVICE = torch.device("cpu", 1)
"""torch accepts this name and ignores its index, so the arithmetic is exactly the CPU's."""
CHECKED = tuple(f"robustbench_clo.{part}" for part in ("attacks", "search", "core", "runtime", "evaluation"))
"""Only calls from these packages are checked, since a model's weights are not followed."""
WRAPPERS = "torch.overrides", "torch._tensor", "torch.functional", "torch.nn.functional"


class Generator(torch.Generator):
    def __init__(self, device="cpu"):
        self.pretended = torch.device(device)

    @property
    def device(self):
        return self.pretended


def is_there(tensor):
    return tensor.__dict__.get("pretended", False)


class PretendGpu(TorchFunctionMode):
    """Fails where CUDA would fail, or would write in no fixed order. `downloads` has the shapes sent to the CPU."""

    def __init__(self):
        super().__init__()
        self.downloads = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.__name__
        if name == "__get__" and func.__self__ is Tensor.device and is_there(args[0]):
            return DEVICE
        inputs, wanted = tensors_in(args, kwargs), _named_device(name, args, kwargs)
        there = any(map(is_there, inputs)) if wanted is None else wanted == DEVICE
        if name in ("to", "cpu") and there != is_there(args[0]):
            if not there:
                self.downloads.append(args[0].shape)
            args = args[0].clone(), *args[1:]
        elif _caller().startswith(CHECKED):
            _check(name, args, kwargs, inputs, there)
        result = func(*args, **kwargs)
        for tensor in tensors_in([result], {}):
            tensor.pretended = there
        return result


def _caller():
    """The module that made the call, which may have passed through torch's wrappers and other modes."""
    frame = sys._getframe(2)
    while frame.f_globals["__name__"] in WRAPPERS or frame.f_code.co_name == "__torch_function__":
        frame = frame.f_back
    return frame.f_globals["__name__"]


def _named_device(name, args, kwargs):
    if name == "cpu":
        return torch.device("cpu")
    named = [kwargs.get("device"), *(args[1:] if name == "to" else ())]
    return next((torch.device(each) for each in named if isinstance(each, str | torch.device)), None)


def _check(name, args, kwargs, inputs, there):
    if (generator := kwargs.get("generator")) and not (name == "multinomial" and _caller().endswith("randomness")):
        assert there == (generator.device == DEVICE), f"{name} draws from a generator on another device"
    if name in ("__getitem__", "__setitem__"):
        indices, home = tensors_in(args[1:2], {}), is_there(args[0])
        assert home or not any(map(is_there, indices)), "a tensor on the CPU has indices on the device"
        if name == "__setitem__" and indices and isinstance(args[2], Tensor) and args[2].ndim:
            assert is_there(args[2]) == home, "values are written to another device"
            written = args[0].detach().clone()
            written[args[1]] = args[2].detach()
            assert _same(written[args[1]], args[2]), "different values are written to one place"
        return
    assert not (name == "numpy" and there), "numpy reads a tensor on the device"
    if name not in ("to", "copy_", "view_as", "expand_as", "grad"):
        assert len({is_there(each) for each in inputs if each.ndim or is_there(each)}) < 2, f"{name} mixes devices"
    if name == "scatter" and isinstance(args[3], Tensor):
        assert _same(args[0].scatter(*args[1:]).gather(args[1], args[2]), args[3]), "scatter writes twice to one place"


def _same(found, written):
    return ((found == written) | (written != written)).all()
