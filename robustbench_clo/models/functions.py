"""Wraps a plain function as a module, together with the networks that it calls."""

import copy
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

from torch import Tensor, nn

from robustbench_clo.plugins.state import reachable_networks


class Called(nn.Module):
    """Holds the function's networks as its layers, so that they are set to eval mode, moved, hashed and probed."""

    user_code = ("function",)
    """The attributes that `state_digest` must look into."""

    def __init__(self, function: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self.function, self.networks = function, nn.ModuleList(reachable_networks(function))
        self.class_names = getattr(function, "class_names", None)

    def forward(self, images: Tensor) -> Any:
        return self.function(images)

    def __deepcopy__(self, memo: dict[int, Any]) -> Called:
        """Python does not copy functions, so a plain copy would go on calling the original networks."""
        function = self.function
        copied = Called(
            _rebound(function, memo) if isinstance(function, FunctionType) else copy.deepcopy(function, memo)
        )
        if not set(self.modules()).isdisjoint(copied.modules()):
            raise TypeError("the function reaches a network that cannot be replaced by a copy")
        return copied


def _rebound(function: FunctionType, memo: dict[int, Any]) -> FunctionType:
    """The same function, with copies of the networks in its closure, defaults and globals."""

    def copied(value: Any) -> Any:
        return copy.deepcopy(value, memo) if isinstance(value, nn.Module) else value

    named = {name: copied(value) for name, value in function.__globals__.items() if name in function.__code__.co_names}
    cells = tuple(CellType(copied(cell.cell_contents)) for cell in function.__closure__ or ())
    defaults = tuple(map(copied, function.__defaults__ or ()))
    scope = function.__globals__ | named
    return FunctionType(function.__code__, scope, function.__name__, defaults, cells, function.__kwdefaults__)
