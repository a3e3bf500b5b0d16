"""Users' Python files, named as `file.py:name`."""

import hashlib
import inspect
import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from robustbench_clo.errors import CloBenchError, explained, unknown_name


def names_file(spec: str) -> bool:
    return ".py:" in spec or spec.endswith(".py")


def load_object(spec: str) -> Any:
    """Run the file and return the object named after its colon."""
    stem, _, name = spec.rpartition(".py:")
    if not stem or not name:
        raise CloBenchError(f"{spec!r} does not say what to take from the file. Write it as file.py:name.")
    path = Path(f"{stem}.py").expanduser().resolve()
    if not path.is_file():
        raise CloBenchError(f"There is no file {path}.")
    module = ModuleType(f"clo_bench_user_{path.stem}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # the file may import its neighbours
    with explained(f"Running {path} failed"):
        # Not imported: cached bytecode misses an edit of equal length within the same second.
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    if not hasattr(module, name):
        public = [known for known in vars(module) if not known.startswith("_")]
        raise unknown_name("name", name, public, f"{path} does not define it.")
    return getattr(module, name)


def source_digest(objects: Iterable[Any]) -> str:
    """A hash of the files that define these classes or functions."""
    files = {getattr(inspect.getmodule(item), "__file__", None) for item in objects}
    contents = sorted(Path(file).read_bytes() for file in files if file and Path(file).is_file())
    return hashlib.sha256(b"\0".join(contents)).hexdigest()
