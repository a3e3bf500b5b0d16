"""Parses a plugin's options, written as `first,a=1,b=x`, into its constructor's arguments."""

import ast
import hashlib
import inspect
import re
from enum import Enum
from numbers import Number
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from robustbench_clo.core.errors import CloBenchError, unknown_name

KEY = r"\s*\w+\s*="
ONLY_IF_GIVEN = "only if given"
"""In an option's `Annotated` type, keeps its default out of keys and stored specs, so that adding it changes none."""


def typed_options(name: str, factory: Any, text: str | None) -> dict[str, Any]:
    """Parse options, convert them by the constructor's annotations, and complete them with its defaults.

    A value without a name goes to the first parameter. Values for `**options` are read as Python literals, or else kept
    as text.
    """
    declared = inspect.signature(factory, eval_str=True).parameters.values()
    parameters = {each.name: each for each in declared if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)}
    takes_any_name = any(each.kind == each.VAR_KEYWORD for each in declared)
    optional = (each for each in parameters.values() if each.default is not each.empty)
    options = {each.name: each.default for each in optional if not _is_only_if_given(each)}
    text = (text or "").strip(", ")
    if text and not re.match(KEY, text):
        text = f"{next(iter(parameters), text)}=" + re.sub(f":(?={KEY})", ",", text, count=1)
    given: dict[str, str] = {}
    for item in re.split(f",(?={KEY})", text) if text else []:
        key, _, value = map(str.strip, item.partition("="))
        if given.setdefault(key, value) != value:
            raise CloBenchError(f"Option {key} of {name} is given twice, as {given[key]} and {value}. Keep one.")
        if key in parameters:
            options[key] = _converted(name, parameters[key], value)
        elif takes_any_name:
            options[key] = _literal(value)
        else:
            raise unknown_name("option", key, parameters, f"{name} takes: {', '.join(parameters) or 'no options'}.")
    return options


def options_identity(options: dict[str, Any]) -> str:
    """Write the options as text for a key. A path counts with the content of its file, or of all files below it."""
    return repr({key: _path_digests(value) if isinstance(value, Path) else value for key, value in options.items()})


def options_text(options: dict[str, Any]) -> str:
    """Write the options as text that `typed_options` reads. Values with no such form are defaults, and are left out."""
    plain = {key: value.value if isinstance(value, Enum) else value for key, value in options.items()}
    plain |= {key: str(value.expanduser().absolute()) for key, value in plain.items() if isinstance(value, Path)}
    return ",".join(f"{key}={value}" for key, value in plain.items() if isinstance(value, Number | str))


def _is_only_if_given(parameter: inspect.Parameter) -> bool:
    return any(each is ONLY_IF_GIVEN for each in getattr(parameter.annotation, "__metadata__", ()))


def _converted(name: str, parameter: inspect.Parameter, value: str) -> Any:
    annotation = parameter.annotation
    if annotation is parameter.empty:
        annotation = str if parameter.default in (None, parameter.empty) else type(parameter.default)
    try:
        return TypeAdapter(annotation).validate_python(value)
    except ValidationError as error:
        raise CloBenchError(f"Option {parameter.name}={value!r} of {name}: {error.errors()[0]['msg']}.") from error


def _literal(value: str) -> Any:
    try:
        return ast.literal_eval(value.title() if value.lower() in ("true", "false", "none") else value)
    except ValueError, SyntaxError:
        return value


def _path_digests(path: Path) -> list[str]:
    path = path.expanduser()
    digests = [str(path)]
    for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
        if file.is_file():
            with file.open("rb") as stream:
                digests.append(hashlib.file_digest(stream, "sha256").hexdigest())
    return digests
