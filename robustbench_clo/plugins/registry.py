"""Finds plugins by name. Built-in and third-party plugins are registered through the same entry points."""

import hashlib
import pickle
import re
import uuid
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Annotated, Any, Literal

from pydantic import Field

from robustbench_clo.core.errors import CloBenchError, explained, unknown_name
from robustbench_clo.core.stored import IF_SET, StoredValue
from robustbench_clo.plugins.options import options_identity, options_text, typed_options
from robustbench_clo.plugins.state import state_digest
from robustbench_clo.plugins.usercode import files_digest, load_object, names_file

Kind = Literal["attack", "defense"]


class PluginIdentity(StoredValue, frozen=True, extra="allow"):
    """Everything that can change a plugin's results."""

    name: str
    version: str
    options: str
    code: Annotated[str, IF_SET, Field(alias="source")] = ""
    """A hash of the files that define it, unless it was found by name."""
    state: Annotated[str, IF_SET] = ""
    """A hash of its attributes, unless it is built in. Built-in plugins raise their version when they change."""


@dataclass(frozen=True)
class Plugin[T]:
    """A loaded attack or defense, with the names that it is shown and stored under."""

    instance: T
    name: str
    """The spec as the user wrote it, options included."""
    identity: PluginIdentity
    spelt_out: str = ""
    """The name with every option's value, defaults included."""


def load_plugin(kind: Kind, spec: Any, protocol: type) -> Plugin[Any]:
    """Set up the plugin that a text names, or take an instance, and check that it follows the protocol."""
    if isinstance(spec, str):
        name, text = split_spec(spec)
        factory = _factory(kind, name)
        with explained(f"The {kind} {name} cannot be set up"):
            options = typed_options(name, factory, text)
            options_key, instance = options_identity(options), factory(**options)
        shown, spelt_out = spec, f"{name}:{options_text(options)}".rstrip(":")
        code = files_digest([factory], name) if names_file(name) else ""
    else:
        instance, shown, spelt_out = spec, type(spec).__name__, ""
        name, options_key, code = shown, _pickle_digest(spec), files_digest([type(spec)])
    if isinstance(instance, type) or not isinstance(instance, protocol):
        members = ", ".join(member for member in vars(protocol) if not member.startswith("_"))
        raise CloBenchError(f"{shown} is no {kind}, since it must be an object with {members}. See docs/plugins.md.")
    state = "" if type(instance).__module__.startswith("robustbench_clo.") else state_digest(instance)
    name, version = name.rpartition(":")[2], str(instance.version)  # type: ignore[attr-defined]
    identity = PluginIdentity(name=name, version=version, options=options_key, code=code, state=state)
    return Plugin(instance, shown, identity, spelt_out)


def _pickle_digest(instance: object) -> str:
    """Hash a pickled instance. One that cannot be pickled gets a random key, so no stored record is reused for it."""
    try:
        return hashlib.sha256(pickle.dumps(instance)).hexdigest()
    except pickle.PicklingError, AttributeError, TypeError:
        return uuid.uuid4().hex


def split_spec(spec: str) -> tuple[str, str | None]:
    """Split a spec into the plugin's name or `file.py:name`, and the text of its options."""
    user_file = r"(?:(?!:\s*\w+\s*=).)*?\.py(?::\w*|(?=,|$))"  # a file named in an option's value does not count
    parts = re.fullmatch(rf"({user_file}|[^:,]*)(?:[:,](.*))?", spec.strip(), re.DOTALL)
    assert parts
    return parts[1], parts[2]


def is_file_plugin(spec: str) -> bool:
    """Tell whether a spec names a plugin in a Python file, and not an installed one."""
    return names_file(split_spec(spec)[0])


def _factory(kind: Kind, name: str) -> Any:
    if names_file(name):
        return load_object(name)
    entries = entry_points(group=f"robustbench_clo.{kind}s")
    if name not in entries.names:
        raise unknown_name(kind, name, entries.names)
    with explained(f"The {kind} {name} cannot be imported"):
        return entries[name].load()
