"""Hashes what a model or a plugin holds in Python beside its weights: attributes, closures, globals and code.

No such hash covers everything, so stored scores are also replayed before they are reused.
"""

import dis
import hashlib
import inspect
import os
import re
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from contextlib import suppress
from enum import Enum
from functools import cache, partial
from itertools import islice
from numbers import Number
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, Literal, TypeIs

import numpy as np
import torch
from torch import Tensor, nn

from robustbench_clo.core.files import key_of
from robustbench_clo.plugins.usercode import LIBRARIES

MAX_ENTRIES = 200_000
"""Only this many values, those nearest to the root, are hashed, since a model may refer to a whole data set."""
PLAIN = Number, str, bytes, Enum, PurePath, range, slice, np.generic, torch.dtype, type(None)
MODULE_INTERNALS = frozenset(vars(nn.Module())) | {"tag"}
HOOKS = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"

type Place = tuple[str, ...]
"""The names that lead from the root to a value."""
type Parts = Iterable[tuple[object, Any]]


def state_digest(root: object, run: Callable[[], object] | None = None) -> str:
    """Hash all that can be reached from `root`.

    Values that change during `run`, such as a count of calls or the last input, are not settings, and are left out.
    """
    entries = _Walk(root).entries
    if run:
        run()
        after = _Walk(root).entries
        changed = {place for place, value in entries.items() if after.get(place) != value}
        entries = {place: value for place, value in entries.items() if changed.isdisjoint(_prefixes(place))}
    return key_of(list(entries.items()))


def reachable_networks(root: object) -> list[nn.Module]:
    """List the outermost modules that can be reached from `root`, such as those that a function calls."""
    found = [value for value in _Walk(root).seen.values() if _is_layer(value)]
    inner = {id(layer) for network in found for layer in network.children()}
    return [network for network in found if id(network) not in inner]


def _prefixes(place: Place) -> Iterator[Place]:
    return (place[:length] for length in range(1, len(place) + 1))


class _Walk:
    """Visits each value that can be reached from the root, breadth first, and describes it as text in `entries`."""

    def __init__(self, root: object) -> None:
        self.entries: dict[Place, str] = {}
        self._names: set[str] = set()
        """The attributes and globals that the user's code names."""
        weights = [*root.parameters(), *root.buffers()] if _is_layer(root) else []
        self.seen: dict[int, object] = {id(tensor): tensor for tensor in weights}  # weights are hashed separately
        self._queue: deque[tuple[Place, Any]] = deque([((), root)])
        self._layers: list[tuple[Place, nn.Module]] = []
        while self._queue:
            self._drain()
            # Add the layers' attributes that the user's code names. The rest may change with a library's releases.
            self._queue.extend(
                ((*place, name), value)
                for place, layer in self._layers
                for name, value in vars(layer).items()
                if name in self._names and name not in MODULE_INTERNALS and (*place, name) not in self.entries
            )

    def _drain(self) -> None:
        while self._queue:
            place, value = self._queue.popleft()
            if isinstance(value, PLAIN):
                self.entries[place] = repr(value)
            elif id(value) in self.seen:
                self.entries[place] = "seen"
            else:
                self.seen[id(value)] = value
                self.entries[place], parts = self._describe(place, value)
                room = max(0, MAX_ENTRIES - len(self.entries) - len(self._queue))
                self._queue.extend(((*place, str(name)), part) for name, part in islice(parts, room))

    def _describe(self, place: Place, value: Any) -> tuple[str, Parts]:
        """Return a text for the value itself, and the named values inside it that are still to be visited."""
        kind = type(value).__name__
        if isinstance(value, Tensor | np.ndarray):
            return _array_text(value), ()
        if _is_layer(value):
            return kind, self._layer_parts(place, value)
        if isinstance(value, Mapping):
            return f"{kind} {len(value)}", ((_key_text(key, at), item) for at, (key, item) in enumerate(value.items()))
        if isinstance(value, Set):
            return repr(sorted(_key_text(item, 0) for item in value)), ()
        if isinstance(value, list | tuple | deque):
            return f"{kind} {len(value)}", enumerate(value)
        if isinstance(value, partial):
            return kind, enumerate((value.func, value.args, value.keywords))
        if isinstance(value, MethodType):
            return kind, enumerate((value.__self__, value.__func__))
        if isinstance(value, property):
            return kind, [("getter", value.fget)]
        if isinstance(value, type):
            return value.__name__, _class_parts(value)
        if isinstance(value, FunctionType) and _origin(value.__globals__.get("__name__")) == "user":
            return _code_text(value.__code__), self._function_parts(value)
        if inspect.isroutine(value):  # a decorator may hide the user's function
            return getattr(value, "__name__", kind), [("wrapped", getattr(value, "__wrapped__", None))]
        return kind, _object_parts(value)

    def _layer_parts(self, place: Place, layer: nn.Module) -> Iterator[tuple[object, Any]]:
        yield from layer._modules.items()
        yield from (item for item in (layer._parameters | layer._buffers).items() if item[1] is not None)
        yield from ((name, list(vars(layer)[name].values())) for name in HOOKS if vars(layer).get(name))
        own = {name: value for name, value in vars(layer).items() if name not in MODULE_INTERNALS}
        origin = _origin(type(layer).__module__)
        if origin == "package" or type(layer) is nn.Sequential:  # torch gives a Sequential no attributes
            yield from (("class", type(layer)), *own.items())
            return
        self._layers.append((place, layer))
        if origin == "user":
            yield "class", type(layer)
        if origin == "ours":
            yield "options", layer.extra_repr()
            yield from (item for item in own.items() if isinstance(item[1], int | float | str))
            yield from ((name, own[name]) for name in getattr(layer, "user_code", ()))
            return
        defaults = _defaults(type(layer))  # type: ignore[arg-type]
        for name, value in own.items():
            is_set = name in defaults and not (isinstance(value, PLAIN) and repr(value) == repr(defaults[name]))
            if is_set or name == "forward":
                yield name, value

    def _function_parts(self, function: FunctionType) -> Iterator[tuple[object, Any]]:
        names, written = _names_in(function.__code__)
        self._names.update(names)
        if "environ" in names or "getenv" in names:
            yield "environment", {name: os.environ[name] for name in names if name in os.environ and "RANK" not in name}
        yield "defaults", (function.__defaults__, function.__kwdefaults__)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # the cell is empty
                if name not in written:
                    yield from _variable_parts(name, cell.cell_contents, names)
        for name in names:
            if name in function.__globals__ and name not in written and not name.startswith("__"):
                yield from _variable_parts(name, function.__globals__[name], names)


def _is_layer(value: object) -> TypeIs[nn.Module]:
    """Tell whether a value is a working Module. A plugin may inherit from Module without calling its constructor."""
    return isinstance(value, nn.Module) and "_modules" in vars(value)


def _variable_parts(name: str, value: Any, attributes: Iterable[str]) -> Parts:
    """List the parts of a variable. For a Python module these are the named attributes, if the module is the user's."""
    if not isinstance(value, ModuleType):
        return [(name, value)]
    own = vars(value) if _origin(value.__name__) == "user" else {}
    return [(f"{name}.{each}", own[each]) for each in attributes if each in own and not each.startswith("__")]


def _class_parts(kind: type) -> Iterator[tuple[object, Any]]:
    """List the members of a user's class, except the constructor, whose effects show in the instance."""
    for depth, base in enumerate(kind.__mro__):
        for name, value in vars(base).items() if _origin(base.__module__) == "user" else ():
            if name == "__call__" or not name.startswith(("__", "_abc_")):
                yield f"{depth}.{name}", value


def _object_parts(value: object) -> Parts:
    origin = _origin(type(value).__module__)
    if isinstance(value, ModuleType) or (origin == "python" and not isinstance(value, SimpleNamespace | Namespace)):
        return ()
    members = (member for base in type(value).__mro__ for member in vars(base).items())
    slots = [name for name, member in members if inspect.ismemberdescriptor(member)]
    own = getattr(value, "__dict__", {}) | {name: getattr(value, name, None) for name in slots}
    return [("class", type(value)), *(item for item in own.items() if origin == "user" or not item[0].startswith("_"))]


def _origin(module: str | None) -> Literal["ours", "library", "python", "package", "user"]:
    """Classify a module as this package, one of `LIBRARIES`, the standard library, another package or user code."""
    top = str(module).partition(".")[0]
    if top in LIBRARIES:
        return "ours" if top == "robustbench_clo" else "library"
    if top in sys.stdlib_module_names:
        return "python"
    file = str(getattr(sys.modules.get(top), "__file__", ""))
    return "package" if top != "__main__" and re.search("(site|dist)-packages", file) else "user"


@cache
def _defaults(kind: type) -> dict[str, object]:
    """Collect the default arguments of a layer's constructor and of its base classes' constructors."""
    constructors = (vars(base).get("__init__") for base in reversed(kind.__mro__))
    signatures = map(inspect.signature, filter(inspect.isfunction, constructors))
    return {name: each.default for signature in signatures for name, each in signature.parameters.items()}


def _names_in(code: CodeType) -> tuple[list[str], set[str]]:
    """Return the globals and attributes that the code names, and the outer variables that it assigns to."""
    names = {*code.co_names, *(each for each in code.co_consts if isinstance(each, str) and each.isidentifier())}
    written = {step.argval for step in dis.get_instructions(code) if step.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    for inner_names, inner_written in map(_names_in, filter(inspect.iscode, code.co_consts)):
        names, written = names.union(inner_names), written | inner_written
    return sorted(names), written


def _code_text(code: CodeType) -> str:
    """Describe code by its source, which unlike bytecode stays the same from one release of Python to the next.

    A lambda is described by its bytecode, since one line of source may hold several.
    """
    with suppress(OSError):
        if code.co_name != "<lambda>":
            return inspect.getsource(code)
    constants = [_code_text(each) if inspect.iscode(each) else _key_text(each, 0) for each in code.co_consts]
    return repr((code.co_code, code.co_names, constants))


def _key_text(key: object, otherwise: int) -> str:
    """Describe a key by a text that is the same in every process, which the default `repr` of an object is not."""
    if isinstance(key, tuple | frozenset):
        texts = [_key_text(each, otherwise) for each in key]
        return repr(texts if isinstance(key, tuple) else sorted(texts))
    return repr(key) if isinstance(key, PLAIN) else f"{type(key).__name__} {otherwise}"


def _array_text(array: Any) -> str:
    if isinstance(array, Tensor):
        content = b"" if array.is_meta or array.layout != torch.strided else bytes_of(array)
    else:
        content = b"" if array.dtype.hasobject else array.tobytes()
    return f"{array.dtype} {tuple(array.shape)} {hashlib.sha256(content).hexdigest()}"


def bytes_of(tensor: Tensor) -> Any:
    """Return a buffer of the tensor's raw bytes, whatever its dtype and device."""
    values = tensor.dequantize() if tensor.is_quantized else tensor
    return values.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data
