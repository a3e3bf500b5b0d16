"""Finds plugins by name. Ours and strangers' arrive by the same entry points."""

import ast
import hashlib
import pickle
import re
import uuid
from dataclasses import dataclass
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from robustbench_clo.errors import CloBenchError, explained, unknown_name
from robustbench_clo.measure_names import MEASURES
from robustbench_clo.protocols import Attack, Defense
from robustbench_clo.usercode import load_object, names_file, source_digest
lazy from robustbench_clo.data.catalog import CATALOG
lazy from robustbench_clo.models.architectures import SUMMARIES
lazy from robustbench_clo.models.counterparts import summaries
lazy from robustbench_clo.models.pretrained import pretrained_names
lazy from robustbench_clo.options import options_identity, options_text, typed_options
lazy from robustbench_clo.state import state_digest

Kind = Literal["attack", "defense"]


@dataclass(frozen=True)
class Plugin[T]:
    instance: T
    name: str
    """As the user wrote it, options included."""
    identity: dict[str, str]
    """All that can change its results."""
    spelt_out: str = ""
    """Its name with every option's value."""


def available(kind: Literal["attacks", "defenses", "models", "datasets", "measures"]) -> dict[str, str]:
    """Names and one-line descriptions. Plugins are read, not imported."""
    if kind == "models":
        described = SUMMARIES | summaries()
        return described | {name: "" for name in pretrained_names() if name not in described}
    if kind == "measures":
        return dict(MEASURES)
    if kind == "datasets":
        return {name: entry.summary for name, entry in CATALOG.items()}
    if kind not in ("attacks", "defenses"):
        raise unknown_name("kind", kind, [], "Choose attacks, defenses, models, datasets or measures.")
    return {entry.name: _summary(entry.module) for entry in sorted(entry_points(group=f"robustbench_clo.{kind}"))}


def load_attack(spec: str | Attack) -> Plugin[Attack]:
    return _load("attack", spec, Attack)


def load_defense(spec: str | Defense) -> Plugin[Defense]:
    return _load("defense", spec, Defense)


def _summary(module: str) -> str:
    spec = find_spec(module)
    if spec is None or not str(spec.origin).endswith(".py"):
        return ""
    return (ast.get_docstring(ast.parse(Path(str(spec.origin)).read_bytes())) or "").partition("\n")[0]


def _load(kind: Kind, spec: Any, protocol: type) -> Plugin[Any]:
    if isinstance(spec, str):
        plugin = _from_text(kind, spec)
    else:
        name = type(spec).__name__
        plugin = Plugin(spec, name, {"name": name, "source": source_digest([type(spec)]), "options": _pickled(spec)})
    if isinstance(plugin.instance, type) or not isinstance(plugin.instance, protocol):
        members = ", ".join(member for member in vars(protocol) if not member.startswith("_"))
        raise CloBenchError(f"{plugin.name} is no {kind}: that is an object with {members}. See docs/plugins.md.")
    plugin.identity["version"] = str(plugin.instance.version)  # type: ignore[attr-defined]
    if not type(plugin.instance).__module__.startswith("robustbench_clo."):  # ours raise their version
        plugin.identity["state"] = state_digest(plugin.instance)
    return plugin


def _pickled(instance: object) -> str:
    """A hash of an instance's attributes. One that cannot be hashed never meets stored records."""
    try:
        return hashlib.sha256(pickle.dumps(instance)).hexdigest()
    except pickle.PicklingError, AttributeError, TypeError:
        return uuid.uuid4().hex


def split_spec(spec: str) -> tuple[str, str | None]:
    """A plugin's name or `file.py:name`, and the text of its options."""
    user_file = r"(?:(?!:\s*\w+\s*=).)*?\.py(?::\w*|(?=,|$))"  # and not an option's value
    parts = re.fullmatch(rf"({user_file}|[^:,]*)(?:[:,](.*))?", spec.strip(), re.DOTALL)
    assert parts
    return parts[1], parts[2]


def is_file_plugin(spec: str) -> bool:
    return names_file(split_spec(spec)[0])


def _from_text(kind: Kind, spec: str) -> Plugin[Any]:
    name, text = split_spec(spec)
    if names_file(name):
        factory = load_object(name)
        identity = {"name": name.rpartition(":")[2], "source": source_digest([factory], name)}
    else:
        entries = entry_points(group=f"robustbench_clo.{kind}s")
        if name not in entries.names:
            raise unknown_name(kind, name, entries.names)
        with explained(f"The {kind} {name} cannot be imported"):
            factory = entries[name].load()
        identity = {"name": name}
    with explained(f"The {kind} {name} cannot be set up"):
        options = typed_options(name, factory, text)
        identity["options"] = options_identity(options)
        return Plugin(factory(**options), spec, identity, f"{name}:{options_text(options)}".rstrip(":"))
