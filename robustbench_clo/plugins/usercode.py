"""Loads and hashes users' Python files, which are named as `file.py:name`."""

import ast
import hashlib
import inspect
import sys
from collections.abc import Iterable
from contextlib import suppress
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

from robustbench_clo.core.errors import CloBenchError, explained, unknown_name

LIBRARIES = ("torch", "torchvision", "timm", "robustbench_clo")
"""These packages' files are not hashed, so that upgrading one does not invalidate stored records."""


def names_file(spec: str) -> bool:
    """Tell whether a spec refers to a Python file."""
    return ".py:" in spec or spec.endswith(".py")


def file_of(spec: str) -> Path:
    """Return the absolute path of the file in `file.py:name`, which must exist."""
    stem, _, name = spec.rpartition(".py:")
    if not stem or not name:
        raise CloBenchError(f"{spec!r} does not say what to take from the file. Write it as file.py:name.")
    path = Path(f"{stem}.py").expanduser().resolve()
    if not path.is_file():
        raise CloBenchError(f"There is no file {path}.")
    return path


def load_object(spec: str) -> Any:
    """Run the file as Python runs a script, and return the object named after its colon."""
    path, name = file_of(spec), spec.rpartition(":")[2]
    found = spec_from_file_location(f"clo_bench_user_{path.stem}", path)
    assert found
    module = module_from_spec(found)
    sys.modules[module.__name__] = module
    sys.path[:] = [str(path.parent), *(entry for entry in sys.path if entry != str(path.parent))]
    with explained(f"Running {path} failed"):
        # Another file's local modules, or older versions of these, may be loaded under the same names.
        local_modules = _local_imports(path)
        for loaded, loaded_module in list(sys.modules.items()):
            if loaded.partition(".")[0] in local_modules and "site-packages" not in repr(loaded_module):
                del sys.modules[loaded]
        # An import would use cached bytecode, which misses an edit of equal length within the same second.
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    if not hasattr(module, name):
        public = [known for known in vars(module) if not known.startswith("_")]
        raise unknown_name("name", name, public, f"{path} does not define it.")
    return getattr(module, name)


def files_digest(objects: Iterable[Any], spec: str | None = None) -> str:
    """Hash the files that define these classes or functions, and `spec`'s file with the local modules it imports."""
    modules = {inspect.getmodule(item) for item in objects}
    own = (module for module in modules if module and module.__name__.partition(".")[0] not in LIBRARIES)
    files = {Path(file) for module in own if (file := getattr(module, "__file__", None))}
    if spec and names_file(spec):
        files |= {file_of(spec)}.union(*_local_imports(file_of(spec)).values())
    return hashlib.sha256(b"\0".join(sorted(file.read_bytes() for file in files if file.is_file()))).hexdigest()


def _local_imports(script: Path) -> dict[str, list[Path]]:
    """Find the files of the modules and packages beside a script that it imports, directly or through each other."""
    found: dict[str, list[Path]] = {}
    unread = [script]
    while unread:
        nodes: Iterable[ast.AST] = ()
        with suppress(SyntaxError):  # a package may hold a broken file that nothing imports
            nodes = ast.walk(ast.parse(unread.pop().read_bytes()))
        for node in nodes:
            imported = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            if isinstance(node, ast.ImportFrom) and node.module and not node.level:
                imported = [node.module]
            for name in {name.partition(".")[0] for name in imported} - {*found, *LIBRARIES, *sys.stdlib_module_names}:
                if files := [*script.parent.glob(f"{name}.py"), *script.parent.glob(f"{name}/**/*.py")]:
                    found[name] = files
                    unread += files
    return found
