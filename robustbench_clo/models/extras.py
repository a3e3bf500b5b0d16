"""The optional libraries that some model formats need."""

from importlib.util import find_spec

from robustbench_clo.core.errors import CloBenchError

EXTRAS = {"onnx": ("onnx", "onnx2pytorch", "onnxscript"), "transformers": ("transformers",)}


def require_extra(extra: str, needed_for: str) -> None:
    """Stop with the command that installs the extra, if any of its libraries is missing."""
    if missing := [name for name in EXTRAS[extra] if find_spec(name) is None]:
        raise CloBenchError(f"{needed_for} needs {', '.join(missing)}. Run: pip install 'robustbench-clo[{extra}]'")
