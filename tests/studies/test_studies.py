import json
import re
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from toys import noise, write_parquet
from typer.testing import CliRunner

import robustbench_clo as clo
from robustbench_clo.cli import app
from robustbench_clo.models.folder import read_config
from robustbench_clo.studies import api, running
from robustbench_clo.studies.definition import read_study, study_of
from robustbench_clo.training import schedule

ROOT = Path(__file__).parents[2]
GRID = """
seeds = 2
[grid]
measure = ["l1", "entropy"]
rate = 0.01
[defaults]
model = "mlp"
dataset = "data"
train = { steps = 3, batch_size = 8, learning_rate = "{rate}" }
[[arm]]
name = "plain"
[[arm]]
name = "by {measure}"
train.curriculum = "{measure}"
[[evaluate]]
attack = "npixel"
budget = 1
queries = 2
limit = 6
source = "arm:plain"
"""


@pytest.fixture(autouse=True)
def _data(monkeypatch):
    monkeypatch.setattr("robustbench_clo.training.folders.history_figure", lambda *_: b"")
    for split, count in (("train", 60), ("test", 12)):
        write_parquet(Path(f"data/{split}.parquet"), noise(count, 8, count), [0, 1, 2] * (count // 3), "abc", group=99)


def run(*arguments):
    return CliRunner().invoke(app, ["ablate", *arguments])


def test_the_four_arms_are_trained_alike_and_their_effects_follow_from_the_measurements():
    options = (
        "--model mlp --dataset data --seeds 2 --steps 4 --batch-size 8 --defense volumizer:2 --limit 6 --queries 3"
    )
    result = run(*options.split(), "--out", "out")
    assert (result.exit_code, "no verdict" in result.stdout, "training, s" in result.stdout) == (0, True, True)
    configs = [read_config(folder) for folder in Path("out/trained").glob("mlp*")]
    arms = {(bool(each.defense), each.curriculum["name"], each.seed) for each in configs}
    assert arms == {(defense, order, seed) for defense in (False, True) for order in ("none", "mi") for seed in (0, 1)}
    assert {(each.history[-1].step, each.settings["batch_size"], len(each.checks)) for each in configs} == {(4, 8, 0)}
    folder = next(Path("out/studies").glob("ablation-*"))
    measured, found = pd.read_csv(folder / "measurements.csv"), pd.read_csv(folder / "effects.csv")
    for metric in ("clean accuracy", "standard:quick at 1"):
        neither, ordered, cut, both = (
            measured[(measured.arm == arm) & (measured.metric == metric)].value.to_numpy() for arm in api.ARMS
        )
        expected = [
            (ordered - neither + both - cut) / 2,
            (cut - neither + both - ordered) / 2,
            both - cut - ordered + neither,
        ]
        assert np.allclose(found[found.metric == metric]["mean"], np.mean(expected, 1))
    assert pd.read_csv(folder / "leaderboard.csv").groupby("board").size().tolist() == [8]
    assert (folder / "figures/1-training.pdf").exists()
    assert "has not converged: it has under 50 validation images" in (folder / "leaderboard.html").read_text()


def test_arms_of_two_studies_that_have_one_name_are_not_averaged_together(monkeypatch):
    monkeypatch.setattr(api, "FORMATS", ())
    monkeypatch.setattr(api, "export", lambda *_: None)
    monkeypatch.setattr("robustbench_clo.reports.api.figures_of", lambda _: ())
    for steps, seeds in ((2, 2), (3, 2), (4, 1)):
        arm = {"name": "plain", "model": "mlp", "dataset": "data", "train": {"steps": steps, "batch_size": 8}}
        attack = {"attack": "standard", "budget": 1, "queries": 1, "limit": 4}
        clo.study({"seeds": seeds, "arm": [arm], "evaluate": [attack]})
    arms = clo.leaderboard("runs").to_frame().groupby("arm").model.agg(list)
    steps = {folder.name: read_config(folder).settings["steps"] for folder in Path("runs/trained").iterdir()}
    assert sorted([steps[name] for name in names] for names in arms) == [[2, 2], [3, 3], [4]]


def test_a_study_shows_its_size_resumes_and_shares_finished_work(monkeypatch):
    monkeypatch.setattr(api, "publish", lambda *arguments, caveats: None)
    Path("grid.toml").write_bytes(GRID.replace("\n", "\r\n").encode("utf-8-sig"))
    assert (
        "6 models to train, of which 0 are finished. 6 evaluations, with at most 72 passes"
        in run("grid.toml", "--dry-run").stdout
    )
    assert not Path("runs").exists()

    def interrupt(stage, share):
        if stage == "by entropy, seed 0: Training":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        clo.study("grid.toml", progress=interrupt)
    assert "of which 2 are finished" in run("grid.toml", "--dry-run").stdout
    whole = json.loads(run("grid.toml", "--json").stdout)
    assert {each["contrast"] for each in whole["effects"]} == {"by l1 − plain", "by entropy − plain"}
    records = {path: path.stat().st_mtime_ns for path in Path("runs/records").iterdir()}
    Path("grid.toml").write_text("contrast = []" + GRID)
    clo.study("grid.toml")
    assert {file.stem for file in Path("runs/studies/grid").glob("[!.]*")} == {"summary", "measurements", "training"}
    monkeypatch.setattr(schedule, "run", lambda *arguments: pytest.fail("trained again"))
    Path("other.toml").write_text(GRID.replace("by {measure}", "renamed {measure}"))
    part = json.loads(run("other.toml", "--set", "measure=l1", "--json").stdout)
    assert [each["mean"] for each in part["effects"]] == [
        each["mean"] for each in whole["effects"][: len(part["effects"])]
    ]
    assert records == {path: path.stat().st_mtime_ns for path in Path("runs/records").iterdir()}


def test_arms_that_are_only_evaluated_run_once(monkeypatch):
    monkeypatch.setattr(api, "publish", lambda *arguments, caveats: None)
    Path("mine.py").write_text("from toys import linear\ndef build():\n    return linear(8, 3)")
    definition = {
        "seeds": 2,
        "grid": {"filter": ["none", "median"]},
        "defaults": {"model": "mine.py:build", "dataset": "data"},
        "arm": [{"name": "{filter}", "defense": "{filter}"}, {"name": "fitted", "defense": "jujutsu", "train": {}}],
        "evaluate": [
            {"attack": "npixel", "budget": 1, "queries": 2, "source": "arm:fitted", "arms": ["median", "fitted"]}
        ],
    }
    findings = clo.study(definition)
    attacked = [(each.arm, each.seed) for each in findings.measurements if "npixel" in each.metric]
    assert (attacked, findings.effects) == ([("median", 0), ("fitted", 0), ("fitted", 1)], [])
    written = pd.read_csv(next(Path("runs").rglob("measurements.csv")))
    pd.testing.assert_frame_equal(findings.to_frame(), written)
    assert findings.effects_frame().query("verdict == 'higher'").empty
    assert findings._repr_html_().count("<table") == len(findings.tables)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("seeds", "seed", "seed: there is no such key"),
        ("steps = 3", "steps = 0", "Arm 'plain': --steps 0"),
        ("steps = 3", "steps = 3, epochs = 1", "not both"),
        ('"entropy"', '"entrpy"', "Did you mean entropy"),
        ("by {measure}", "by", "2 arms are named"),
        ('"{rate}"', '"{rat}"', "Did you mean rate"),
        ("rate = 0.01", "rate = []", "--set rate="),
        ("[[evaluate]]", "[evaluate]", "double brackets"),
        ("arm:plain", "arm:plan", "Did you mean plain"),
        ('"npixel"', '"patch"', "takes no pixel budget"),
        ('"mlp"', '"mpl"', "Unknown model"),
        ('"data"', '"date"', "Unknown dataset"),
        ('"arm:plain"', '"resnett18"', "Unknown model"),
        ("limit = 6", 'target = "z"', "not one class"),
        ("limit = 6", 'split = "tset"', "tset"),
        ("train.curriculum", 'defense = "prosis3d"\ntrain.curriculum', "convolution"),
        ("[grid]", "[grid", "cannot be read"),
        ('name = "plain"', 'name = "plain"\ntrain = false', "has no trained weights"),
    ],
)
def test_a_mistake_is_refused_before_any_work(old, new, message, monkeypatch):
    monkeypatch.setattr(running, "train", lambda **options: pytest.fail("trained"))
    Path("grid.toml").write_text(GRID.replace(old, new))
    result = run("grid.toml")
    assert (result.exit_code, message in result.stderr) == (2, True), result.stderr


def test_a_huge_grid_is_refused_at_once_and_options_do_not_mix():
    started = time.perf_counter()
    with pytest.raises(clo.CloBenchError, match="limit is 10,000"):
        study_of({"grid": {axis: list(range(99)) for axis in "abcde"}, "arm": [{"name": "{a}{b}{c}{d}{e}"}]}, {})
    assert time.perf_counter() - started < 5
    assert "is for the four arms" in run("grid.toml", "--steps", "3").stderr
    assert "or a study file" in run("--model", "mlp").stderr


def test_a_transfer_from_one_of_the_arms_compared_gets_no_verdict():
    Path("grid.toml").write_text(GRID)
    findings = clo.study("grid.toml", "runs")
    transfers = [each for each in findings.measurements if "from plain" in each.metric]
    assert {each.arm for each in transfers if each.is_source} == {"plain"} < {each.arm for each in transfers}


def test_the_documented_study_is_sound():
    Path("study.toml").write_text(re.search(r"```toml\n(.*?)```", (ROOT / "docs/studies.md").read_text(), re.S)[1])
    assert "15 models to train" in run("study.toml", "--dry-run").stdout


@pytest.mark.parametrize("path", sorted(ROOT.glob("results/*.toml")), ids=lambda path: path.stem)
def test_the_committed_studies_can_be_read(path):
    needed = re.findall(r"^(data|resnet20) = \[\]", path.read_text(), re.MULTILINE)
    assert read_study(path, dict.fromkeys(needed, "given")).arm
