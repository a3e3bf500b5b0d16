"""What the tests of training share."""

from pathlib import Path

from toys import overridden
from typer.testing import CliRunner

from robustbench_clo.cli import app


def weights(folder):
    return Path(folder, "model.safetensors").read_bytes()


def run(*arguments):
    return CliRunner().invoke(app, overridden(arguments))
