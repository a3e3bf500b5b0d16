"""Installed outside the checkout, the command runs. The libraries are borrowed from this environment."""

import json
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SHIPPED = "robustbench_clo", "attacks", "defenses"
OFFLINE = "--quiet", "--no-deps", "--no-build-isolation", "--no-index", "--disable-pip-version-check"


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def sources(package, root=ROOT):
    files = (root / package).rglob("*")
    return {file.relative_to(root / package) for file in files if file.is_file() and file.suffix != ".pyc"}


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_the_installed_command(route, tmp_path):
    for package in SHIPPED:
        shutil.copytree(ROOT / package, f"source/{package}", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, "source")
    if route == "git":
        for step in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "Test"]):
            run("git", *step, cwd="source")
        package = f"git+{(tmp_path / 'source').as_uri()}"
    else:
        run(sys.executable, "-m", "pip", "wheel", *OFFLINE, "./source")
        package = next(tmp_path.glob("*.whl"))
    venv.create("env")
    site = Path(sysconfig.get_path("purelib", "venv", {"base": tmp_path / "env"}))
    # A folder that is named in a .pth file does not run its own, so the editable install stays out of reach.
    (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    run("env/bin/python", "-m", "pip", "install", *OFFLINE, "--ignore-installed", "--no-compile", package)
    shutil.rmtree("source")
    plugins = {name / file for name in map(Path, SHIPPED[1:]) for file in sources(name)}
    assert sources("robustbench_clo", site) == sources("robustbench_clo") | plugins

    command = tmp_path / "env/bin/clo-bench"
    shutil.copytree(ROOT / "tests/model_format_1", "model")
    options = "--dataset", "shapes", "--label-map", "sorted", "--limit", 4, "--queries", 5, "--defense", "median"
    rows = json.loads(run(command, "evaluate", "--model", "model", *options, "--json"))
    assert [row["n"] for row in rows] == [4] * 5


def test_heavy_libraries_wait_until_they_are_needed():
    program = """
import sys, robustbench_clo as clo
clo.train("tiny-cnn", "shapes", "model", curriculum="mi:checks=0", limit=20, steps=1)
clo.evaluate("model", limit=2, queries=2, out="out")
print(*{"jinja2"} & set(sys.modules))
clo.leaderboard("out", "board.csv")
print(*{"timm", "torchvision", "sklearn"} & set(sys.modules))
"""
    assert run(sys.executable, "-c", program).split() == []
