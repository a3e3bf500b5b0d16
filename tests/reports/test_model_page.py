"""The page of `--report`."""

import base64
import html
import io
import json
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from browser import needs_browser, opened
from PIL import Image
from toys import Scripted, linear, write_folders
from typer.testing import CliRunner

import robustbench_clo as clo
from robustbench_clo.cli import app
from robustbench_clo.plotting.close_ups import close_up
from robustbench_clo.reports.evidence import Evidence

HOSTILE = "<img src=x onerror=\"document.title='1'\"> $x$ {{ 1 }}"


def text_of(element, file="page.html"):
    return html.unescape(re.search(rf'id="{element}">(.*?)</(p|pre|ul|table)>', Path(file).read_text(), re.DOTALL)[1])


@needs_browser
def test_the_page_shows_the_records_loads_nothing_and_fits_a_phone(cnn, data):
    cnn.class_names = [HOSTILE, "b", "c", "d"]
    report = clo.evaluate(cnn, data, ["npixel", "sparse-rs"], budget="1,2", queries=6, report="page.html")
    worst = report.rows[-2:]
    with opened("page.html") as (page, trouble):
        assert f"2 pixels of each image cut the model's accuracy from 92% to {worst[1].attack_acc:.0%}" in (
            page.inner_text("#verdict")
        )
        cells = page.locator("#budgets tbody td:nth-child(3)").all_inner_texts()
        assert cells == ["92%", *(f"{'≤' * (not row.converged)}{row.attack_acc:.0%}" for row in worst)]
        assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * (2 + 6 * 3)
        assert HOSTILE in page.inner_text("#classes")
        assert "A sample of 24 images is small" in page.inner_text("#cautions")
        assert "This page holds images from that data set" in page.inner_text("body")
        assert page.inner_text("#command").startswith("robustbench_clo.evaluate(model=model, dataset=dataset, attack=[")
        page.set_viewport_size({"width": 360, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        assert (page.title(), trouble) == ("Robustness report: Sequential", [])
        number = int(re.search(r"\(image (\d+)\)", page.inner_text("#examples"))[1])
        source = page.locator("#examples img").first.get_attribute("src")
    shown = Image.open(io.BytesIO(base64.b64decode(source.partition(",")[2]))).resize((12, 12), Image.NEAREST)
    assert np.array_equal(shown, data[0][number].permute(1, 2, 0))


@pytest.mark.parametrize(
    ("options", "phrases"),
    [
        ({"attack": "sparse-rs", "queries": 5}, ["a stronger search may cut it further", "Perhaps not"]),
        ({"attack": "npixel-random"}, ["without tailoring", "does not show robustness"]),
        ({"source": linear(12, 4)}, ["without tailoring", "made on another model"]),
        ({"attack": Scripted(lambda arena: None)}, ["did not lower", "a stronger search might"]),
        ({"target": "random"}, ["It aimed at a random wrong class"]),
        ({"budget": "4x4", "region": np.arange(144).reshape(12, 12) < 60}, ["4×4 square of each image within"]),
    ],
)
def test_the_verdict_claims_no_more_than_was_shown(options, phrases, cnn, data):
    clo.evaluate(cnn, data, **{"budget": 2, "queries": 5} | options, report="page.html")
    assert [phrase for phrase in phrases if phrase not in text_of("verdict") + text_of("cautions")] == []


def test_a_useless_model_is_not_called_robust(cnn, data):
    clo.evaluate(cnn, (data[0][2:], (data[1][2:] + 1) % 4), budget=1, queries=2, report="page.html")
    assert "says nothing about its robustness" in text_of("verdict")
    assert "holds images" not in Path("page.html").read_text()


def test_the_command_repeats_the_run_in_a_real_shell(data):
    folder = "it's $(my)\tdata"
    write_folders(Path(folder), data[0], data[1].tolist())
    Path("my net.py").write_text("from toys import small_cnn\n")
    options = {"attack": ["sparse-rs:p_init=0.3", "npixel"], "budget": range(1, 3), "queries": 4, "seed": 3}
    options |= {"limit": 9, "tuned": False, "mean": [0.01, 0, -0.01], "std": 1, "restrict_classes": True}
    report = clo.evaluate("my net.py:small_cnn", Path(folder), **options, report="page.html")
    words = subprocess.check_output(["bash", "-c", f"printf '%s\\0' {text_of('command')}"], text=True).split("\0")
    again = json.loads(CliRunner().invoke(app, [*words[1:-1], "--json"]).stdout)
    assert [(row["n_robust"], row["passes"]) for row in again] == [(row.n_robust, row.passes) for row in report.rows]
    assert {file.stem for file in Path("runs/evaluations").iterdir()} == {each.key for each in report.manifests}


def test_the_map_counts_each_images_smallest_success(cnn, data):
    report = clo.evaluate(cnn, data, budget="1,4", queries=12)
    first = report.records_frame().query("broken").sort_values("budget").drop_duplicates("index")
    expected = np.bincount(np.concatenate(first.positions.tolist()), minlength=144).reshape(12, 12)
    assert np.array_equal(Evidence(report.records(), (12, 12), "1").edit_counts, expected)


@pytest.mark.parametrize("size", [(4, 4), (40, 300), (500, 400)])
def test_a_close_up_shows_the_edit_wherever_it_lies(size):
    clean = Image.new("RGB", size)
    attacked = clean.copy()
    attacked.putpixel((size[0] - 1, size[1] - 1), (0, 0, 255))
    (*_, enlarged), shown = close_up(clean, attacked, [size[0] * size[1] - 1], False)
    assert (shown, (np.array(enlarged) == (0, 0, 255)).all(2).sum() >= 25) == (1, True)
