"""Writes out a call of `evaluate`, as a shell command if every option can be typed, and otherwise in Python."""

import os
import shlex
from typing import Any

from robustbench_clo.core.options import declared
from robustbench_clo.reports.options import ReportOptions


def command_of(options: ReportOptions) -> str | None:
    """The command for a POSIX shell, or None if an option is a Python object."""
    words = ["clo-bench", "evaluate"]
    for name, value in _chosen(options).items():
        flag = name.replace("_", "-")
        if isinstance(getattr(ReportOptions, name, None), bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
            continue
        parts = value if isinstance(value, list | tuple) else [value]
        if name == "dataset" and parts is value:  # a pair or a list of images and labels
            return None
        if not all(isinstance(part, str | int | float | os.PathLike) for part in parts):
            return None
        texts = [str(_plain(part)) for part in parts]
        for text in [",".join(texts)] if name in ("budget", "mean", "std") else texts:
            words += [f"--{flag}", quoted(text)]
    return " ".join(words)


def call_of(options: ReportOptions) -> str:
    """The call in Python, in which each object stands under its option's name."""
    arguments = []
    for name, value in _chosen(options).items():
        is_data = name in ("dataset", "train_data", "region") and not isinstance(value, str | os.PathLike)
        arguments.append(f"{name}={name if is_data or not _is_literal(value) else repr(_plain(value))}")
    return f"robustbench_clo.evaluate({', '.join(arguments)})"


def _chosen(options: ReportOptions) -> dict[str, Any]:
    """The options that differ from their defaults. No value is compared, since arrays would not give a truth value."""
    pairs = ((each, getattr(options, each.name)) for each, option in declared(ReportOptions) if option.text)
    return {each.name: value for each, value in pairs if value is not each.default and value is not None}


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _is_literal(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return all(map(_is_literal, value.items() if isinstance(value, dict) else value))
    return type(value) in (str, int, float, bool) or isinstance(value, os.PathLike)


def quoted(word: str) -> str:
    """A page cannot show a control code, so a word with one is spelt in the shell's escapes."""
    if word.isprintable():
        return shlex.quote(word)
    return "$'" + "".join(f"\\{byte:03o}" for byte in os.fsencode(word)) + "'"
