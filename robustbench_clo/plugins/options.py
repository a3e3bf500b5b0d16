"""A plugin's options: from `first,a=1,b=x` to its constructor's arguments."""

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


def typed_options(name: str, factory: Any, text: str | None) -> dict[str, Any]:
    """Values converted by the constructor's annotations, and completed with its defaults.

    A value without a name goes to the first parameter. `**options` take Python literals, or else text.
    """
    declared = inspect.signature(factory, eval_str=True).parameters.values()
    parameters = {
        known.name: known for known in declared if known.kind not in (known.VAR_KEYWORD, known.VAR_POSITIONAL)
    }
    open_ended = any(known.kind == known.VAR_KEYWORD for known in declared)
    options = {key: known.default for key, known in parameters.items() if known.default is not known.empty}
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
        elif open_ended:
            options[key] = _literal(value)
        else:
            raise unknown_name("option", key, parameters, f"{name} takes: {', '.join(parameters) or 'no options'}.")
    return options


def options_identity(options: dict[str, Any]) -> str:
    """The options as text. A path stands for its content: a file's, or that of the files in and below a folder."""
    return repr({key: _content(value) if isinstance(value, Path) else value for key, value in options.items()})


def options_text(options: dict[str, Any]) -> str:
    """Text from which `typed_options` gives them back. What cannot be typed can only be a default, and is left out."""
    plain = {key: value.value if isinstance(value, Enum) else value for key, value in options.items()}
    plain |= {key: str(value.expanduser().absolute()) for key, value in plain.items() if isinstance(value, Path)}
    return ",".join(f"{key}={value}" for key, value in plain.items() if isinstance(value, Number | str))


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


def _content(path: Path) -> list[str]:
    path = path.expanduser()
    digests = [str(path)]
    for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
        if file.is_file():
            with file.open("rb") as stream:
                digests.append(hashlib.file_digest(stream, "sha256").hexdigest())
    return digests
