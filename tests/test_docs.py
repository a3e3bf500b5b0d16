"""The manual's commands parse, its offline examples run, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest
from toys import overridden
from typer.main import get_command
from typer.testing import CliRunner

from robustbench_clo.cli import app
from robustbench_clo.plugins.chains import listed

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(page):
    text = "".join(blocks(page, "sh")).replace("\\\n", " ")
    return [
        shlex.split(line, comments=True) for line in re.findall(r"(?:^clo-bench|-m robustbench_clo) (.*)", text, re.M)
    ]


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.stem)
def test_commands_parse_and_those_on_shapes_run(page):
    trained = set()
    for name, *arguments in commands(page):
        options = get_command(app).commands[name].make_context(name, list(arguments)).params
        if options.get("dataset") == "shapes" or trained & set(listed(options.get("model"))):
            smaller = ["--limit", "200"] if name != "evaluate" else ["--limit", "4", "--queries", "10"]
            result = CliRunner().invoke(app, overridden([name, *arguments, *smaller]))
            assert result.exit_code == 0, result.stderr
            trained |= {str(options["out"])} if name == "train" else set()


@pytest.mark.parametrize("page", ["README.md", "docs/scale.md"])
def test_python_examples_run(page, cnn, data, capsys):
    exec(blocks(ROOT / page, "python")[0], {"model": cnn, "images": data[0][:6], "labels": data[1][:6]})
    assert capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], file
