import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import softmax
from scipy.stats import binom
from sklearn import metrics
from toys import Function, Scripted, linear, noise, write_folders
from typer.testing import CliRunner

import robustbench_clo as clo
from robustbench_clo.cli import app
from robustbench_clo.core.types import no_progress
from robustbench_clo.models.wrappers import Normalized
from robustbench_clo.reports.figure_sets import figure_sets
from robustbench_clo.reports.figures import figures
from robustbench_clo.reports.latex import as_latex
from robustbench_clo.reports.metrics import MetricCounts
from robustbench_clo.reports.panels import panels_of
from robustbench_clo.reports.ranking import rank
from robustbench_clo.reports.results import find_evaluations, read_results
from robustbench_clo.reports.tables import Cell, Table

HOSTILE = '=1+1 <img src=x onerror="document.title=1"> | 100% $x_1$ \\input{a} \x1b[31m'
CLASSES = ["<script>document.title=1</script>", "$\\frac$", "é", "d"]


def named(name, wobble=0.0):
    """They differ in a few images."""
    network = linear(8, 4)
    network[1].weight.data += wobble * torch.randn(4, 192, generator=torch.Generator().manual_seed(1))
    network[1].bias.data = -network[1].weight.data.sum(1) / 2
    return Normalized(network, name, {"input_size": (3, 8, 8), "mean": [0] * 3, "std": [1] * 3}, CLASSES)


IMAGES = noise(60, 8)
DATA = IMAGES, named("")(IMAGES / 255).argmax(1)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder, reports = tmp_path_factory.mktemp("results"), {}

    def add(key, model, attack="standard", data=DATA, place="a", **options):
        options = {"budget": "1,2", "queries": 30, "out": folder / place} | options
        reports[key] = clo.evaluate(model, data, attack, **options)

    add("exact", named("exact"))
    add("hostile", named(HOSTILE, 0.02), place="deep/b")
    add("voting", named("exact"), defense="volumizer:1")
    add("random", named("exact"), "npixel-random")
    add("longer", named("exact"), queries=40)
    add("fewer", named("exact"), data=(IMAGES[:20], DATA[1][:20]))
    add("others", named("exact"), data=(noise(60, 8, 3), DATA[1]))
    add("aimed", named("exact"), target=1)
    add("transfer", named("exact"), source=named("source", 0.1))
    return folder, reports


def test_the_metrics_are_scikit_learns():
    random = np.random.default_rng(0)
    labels = random.integers(5, size=400)
    scores = (3 * random.normal(size=(400, 6)) + 4 * np.eye(6)[labels]).astype(np.float32)
    tally = MetricCounts(1, 6)
    for part in np.split(np.arange(400), [7, 300]):
        tally.add(scores[None, part], labels[part])
    [found] = tally.metrics()
    expected = metrics.precision_recall_fscore_support(labels, scores.argmax(1), labels=range(5), average=None)
    assert np.allclose([[each.precision, each.recall, each.f1, each.n] for each in found.classes], np.array(expected).T)
    truth, shares = np.eye(6)[labels].ravel(), softmax(scores.astype(float), 1).ravel()
    assert found.auc == pytest.approx(metrics.roc_auc_score(truth, shares), abs=2e-4)
    assert np.trapezoid(found.roc[1], found.roc[0]) == pytest.approx(found.auc, abs=2e-3)


def test_only_equal_images_threats_and_efforts_are_ranked_together(stored):
    folder, reports = stored
    rows = pd.DataFrame(clo.leaderboard([folder, folder / "a"]).rows)
    assert len(rows) == 2 * len(reports)
    ranked, unranked = rows[rows["rank"].notna()], rows[rows["rank"].isna()]
    assert sorted(ranked.groupby("board").size()) == [1] * 6 + [3] * 2
    for _, board in ranked.groupby("board"):
        assert board["rank"].tolist() == board.best_known_acc.rank(method="min", ascending=False).tolist()
    assert unranked.unranked_because.value_counts().to_dict() == {
        "the attack did not search on this model": 4,
        "the attack aimed at one class": 2,
    }
    own = ranked[(ranked.model == HOSTILE) & (ranked.budget == 2)].iloc[0]
    row = reports["hostile"].rows[1]
    assert (own.attack_acc, own.beta_low, own.parameters) == (row.attack_acc, row.beta_ci[0], 772)
    assert own.latency_ms > 0


def kept(report, budget):
    return {record.index for record in report.records() if record.robust and record.budget == str(budget)}


def test_best_known_counts_every_edit_that_fits_and_ranks_are_by_it(cnn, data):
    options = {"queries": 2, "out": "runs"}
    reports = [clo.evaluate(cnn, data, "standard", budget=budget, **options) for budget in (4, "3x3")]
    reports += [clo.evaluate(cnn, data, budget=budget, queries=30, out="runs") for budget in (1, 2, 5, "2x2")]
    rival = clo.evaluate(cnn, data, "standard", budget=4, defense="pixel-repair:0.9", **options)
    fallen = [record for report in reports for record in report.records() if not record.robust]

    def survivors(fits):
        return set(range(24)) - {each.index for each in fallen if not each.clean_correct or fits(each.positions)}

    best = survivors(lambda positions: len(positions) <= 4)
    in_square = survivors(lambda positions: max(map(np.ptp, np.divmod(positions, 12))) < 3)
    first, second, patch = clo.leaderboard("runs").rows[:3]
    assert (first["defense"], second["rank"], second["best_known_queries"]) == ("pixel-repair:0.9", 2, 92)
    assert second["best_known_acc"] == len(best) / 24 < second["attack_acc"]
    assert patch["best_known_acc"] == len(in_square) / 24 < patch["attack_acc"]
    assert ("less-attacked" in (first["flags"] or "")) == (first["attack_acc"] <= second["attack_acc"])
    one, two = len(best - kept(rival, 4)), len(kept(rival, 4) - best)
    assert first["p_next"] == pytest.approx(min(1, 2 * binom.cdf(min(one, two), one + two, 0.5)))


def test_a_lead_that_comes_from_fewer_attacks_is_flagged():
    for name in ("left alone", "attacked further"):
        clo.evaluate(named(name, 1e-6 * len(name)), DATA, "standard", budget=2, queries=1, out="runs")
    clo.evaluate(named(name, 1e-6 * len(name)), DATA, "npixel", budget=2, queries=50, out="runs")
    idle = named("left alone", 1e-6 * len("left alone"))
    clo.evaluate(idle, DATA, Scripted(lambda arena: None), budget=2, queries=1000, out="runs")
    rows = clo.leaderboard("runs").rows[:2]
    assert [(row["name"], row["flags"]) for row in rows] == [("left alone", "less-attacked"), (name, None)]


class WronglyCertifying(Function):
    def certify(self, images, labels, threat):
        return torch.full((len(images),), threat.kind == "pixels")


def test_a_refuted_certificate_is_no_floor_for_other_rows():
    model = WronglyCertifying(lambda logits: logits, named("exact"))
    for budget in (4, "2x2"):
        clo.evaluate(model, DATA, "standard", budget=budget, queries=30, skip_certified=True, out="runs")
    patch, pixels = clo.leaderboard("runs").rows
    assert (patch["rank"], patch["certified_acc"], pixels["rank"]) == (1, 0, None)


def test_a_second_seed_is_not_ranked_twice_and_namesakes_are_told_apart():
    for seed, wobble in ((0, 0), (1, 0), (0, 0.05)):
        clo.evaluate(named("same", wobble), DATA, "standard", budget=1, queries=2, seed=seed, out="runs")
    rows = clo.leaderboard("runs").rows
    assert ([row["rank"] is None for row in rows], len({row["name"] for row in rows})) == ([False, False, True], 2)
    assert next(row for row in rows if row["name"] == rows[2]["name"])["attack_acc"] <= rows[2]["attack_acc"]


def test_models_with_other_units_of_work_share_a_board_and_training_images_are_not_ranked():
    write_folders(Path("data/train"), noise(12), [row % 4 for row in range(12)])
    options = {"attack": "standard", "budget": 1, "queries": 1, "out": "runs", "split": "train"}
    for size in (None, 300):
        clo.evaluate(torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(8), linear(8, 4)), "data", size=size, **options)
    clo.train("mlp", "data", "model", steps=1)
    clo.evaluate("model", **options)
    rows = clo.leaderboard("runs").rows
    assert (rows[0]["board"], rows[2]["unranked_because"]) == (
        rows[1]["board"],
        "the model was trained on some of these images",
    )


def test_files_hold_numbers_as_numbers_and_names_as_text(stored):
    result = CliRunner().invoke(
        app, ["leaderboard", str(stored[0]), *(f"--out=b.{form}" for form in ("csv", "md", "TEX"))]
    )
    assert (result.exit_code, "\x1b" in result.stdout) == (0, False)
    table = pd.read_csv("b.csv")
    texts = {"board", "name", "model", "defense", "dataset", "threat", "attack", "source", "device", "unranked_because"}
    assert set(table.select_dtypes(exclude=["number", "bool"])) - {"flags"} == texts | {
        "arm",
        "p_against",
        "evaluation",
    }
    assert {name[:5] for name in table.model} == {"exact", "'=1+1"}
    markdown, latex = Path("b.md").read_text(), Path("b.TEX").read_text()
    assert not re.search(r"(?<!\\)[<$]", markdown)
    for block in (block for block in markdown.split("\n\n") if block.startswith("|")):
        assert len({len(re.findall(r"(?<!\\)\|", line)) for line in block.splitlines()}) == 1
    assert r"\textbar{} 100\% \$x\_1\$ \textbackslash{}input\{a\}" in latex.replace("\\\\", " ")
    assert r"\input" not in latex


def test_figures_are_exported_and_released_results_open():
    board = clo.leaderboard(Path(__file__).parents[1] / "format_1", figures="figures")
    assert (board.rows[0]["latency_ms"], "Nothing is ranked" in board.notes[-1]) == (None, True)
    assert Path("figures/1-roc.pdf").read_bytes().startswith(b"%PDF")
    assert Path("figures/1-budgets.png").read_bytes().startswith(b"\x89PNG")


def test_unfinished_damaged_and_missing_results(stored):
    shutil.copytree(stored[0], "copy")
    next(Path("copy/deep/b/records").iterdir()).unlink()
    assert "unfinished" in clo.leaderboard("copy").notes[-1]
    assert len(clo.leaderboard(["copy", stored[0]]).notes) == 1
    next(Path("copy/a/records").iterdir()).write_bytes(b"PAR1")
    for arguments, message in (
        (["copy"], "damaged"),
        (["nowhere"], "holds no evaluations"),
        (["copy", "--out", "board.xlsx"], "must end in"),
        (["copy", "--gallery", "2"], "HTML page"),
    ):
        result = CliRunner().invoke(app, ["leaderboard", *arguments])
        assert (result.exit_code, message in result.stderr) == (2, True)
    with pytest.raises(clo.CloBenchError, match="no longer holds"):
        clo.leaderboard(stored[0] / "deep", "board.html", gallery=1, dataset=(IMAGES.flip(0), DATA[1]))
    assert json.loads(CliRunner().invoke(app, ["leaderboard", "copy/deep/b", str(stored[0]), "--json"]).stdout)


def test_one_data_set_under_two_names_is_one_board_in_order():
    write_folders(Path("a"), IMAGES, [CLASSES[label][-1] for label in DATA[1]])
    shutil.copytree("a", "z")
    options = {"budget": 1, "queries": 3, "out": "runs", "label_map": {name[-1]: at for at, name in enumerate(CLASSES)}}
    for name, wobble, folder in (("worst", 0.3, "a"), ("best", 0, "z"), ("middle", 0.05, "a")):
        clo.evaluate(named(name, wobble), folder, "standard", **options)
    ranked = [(row["rank"], row["name"]) for row in clo.leaderboard("runs").rows]
    assert ranked == [(1, "best"), (2, "middle"), (3, "worst")]


def test_head_starts_label_maps_and_hidden_differences_are_kept_apart():
    options = {"attack": "standard", "queries": 2}
    for budget in ("2", "1,2"):
        clo.evaluate(named("m"), DATA, budget=budget, out="sweeps", **options)
    assert sorted(row["board"].partition("passes")[2] for row in clo.leaderboard("sweeps").rows) == [
        "",
        "",
        ", after 1",
    ]
    for turn in (0, 1):
        turned = {str(label): (label + turn) % 4 for label in range(4)}
        clo.evaluate(named("m"), DATA, budget=1, label_map=turned, out="maps", **options)
        shift = [turn]
        model = Function(lambda logits, shift=shift: logits.roll(shift[0], 1), named("m"))
        clo.evaluate(model, DATA, budget=1, out=f"hidden/{turn}", **options)
    Path("hidden/thesis/evaluations").mkdir(parents=True)
    Path("hidden/thesis/evaluations/scores.json").write_text("[]")
    for folder in ("maps", "hidden"):
        assert [(row["rank"], row["clean_acc"]) for row in clo.leaderboard(folder).rows] == [(1, 1), (2, 0)]


def test_a_gallery_without_its_images_costs_no_table(stored):
    notes = clo.leaderboard(stored[0], "board.html", gallery=2).notes
    assert "has no gallery, since it was scored on a Python object" in notes[-1]
    assert 'class="gallery"' not in Path("board.html").read_text()


def test_a_long_latex_table_goes_on_over_pages_with_every_row():
    rows = [{"model": Cell(f"model {number}"), "clean": Cell("9", 9, "(8–10)")} for number in range(50)]
    latex = as_latex([Table.of("Board", rows)], []).decode()
    assert re.findall(r"model (\d+)", latex) == list(map(str, range(50)))
    assert re.findall(r"caption\{(.*)\}", latex) == ["Board", "Board, continued", "Board, continued"]


def test_regions_are_kept_apart_even_if_they_are_equally_large(cnn, data):
    top = torch.arange(144).view(12, 12) < 18
    options = {"budget": 2, "queries": 20, "out": "runs"}
    alone = [clo.evaluate(cnn, data, "standard", region=each, **options).rows[0] for each in (None, top, top.flip(0))]
    clo.evaluate(cnn, data, "npixel-random", region=top, **options | {"queries": 1})
    board = clo.leaderboard("runs", "board.csv")
    ranked = board.to_frame().query("rank == 1")
    assert alone[0].attack_acc < alone[1].attack_acc
    assert sorted(ranked.best_known_acc) == sorted(row.attack_acc for row in alone)
    assert ranked.board.nunique() == 3
    assert ranked.board.str.contains("within a region of 12.5% of the image").tolist() == ranked.region.notna().tolist()
    assert "region" in board.tables[-1].header
    shown = figure_sets(rank(read_results(find_evaluations(["runs"]), no_progress)[0]))
    assert len({each.title for each in shown}) == 3
    whole = pd.read_csv("board.csv").query("region.isna()").iloc[0]
    assert whole.success_rate == pytest.approx(1 - alone[0].beta)
    assert {"median_pixels", "success_rate_low"} <= set(whole.index)


def test_figures_mark_the_points_that_tables_mark(cnn, data):
    report = clo.evaluate(cnn, data, budget="1,2,100", queries=12, out="runs")
    [figure_set] = figure_sets(rank(read_results(find_evaluations(["runs"]), no_progress)[0]))
    accuracy, delta, _ = dict(figures(figure_set))["budgets"].axes
    unconverged = [row for row in report.rows if not row.converged]
    assert 0 < len(unconverged) < 3
    assert [(each.get_text(), each.xy[1]) for each in accuracy.texts] == [("≤", row.attack_acc) for row in unconverged]
    assert {each.get_text() for each in delta.texts} == {"≥"}


def test_a_board_is_a_data_frame_and_an_escaped_table_in_a_notebook(stored):
    board = clo.leaderboard(stored[0], "board.csv")
    frame, written = board.to_frame(), pd.read_csv("board.csv", dtype={"attack_version": str})
    pd.testing.assert_frame_equal(frame.select_dtypes("number"), written.select_dtypes("number"))
    assert re.search(r'",1,exact,', Path("board.csv").read_text())  # not 1.0, though some rows have no rank
    shown = board._repr_html_()
    assert (shown.count("<table"), "<img" in shown, "\x1b" in shown) == (len(board.tables), False, False)
    assert "&lt;img src=x" in shown


def test_plots_of_nothing_are_left_out(cnn, data):
    clo.evaluate(cnn, data, budget=144, queries=30, out="broken")
    clo.evaluate(cnn, data, Scripted(lambda arena: None), budget=1, queries=1, out="unharmed")
    titles = {}
    for folder in ("broken", "unharmed"):
        [shown] = figure_sets(rank(read_results(find_evaluations([folder]), no_progress)[0]))
        titles[folder] = {panel.title.split(" at ")[0] for panel in panels_of(shown.curves)}
    assert titles["broken"] - titles["unharmed"] == {"δ, accuracy lost", "Success against queries"}
    assert titles["unharmed"] - titles["broken"] == {"β, share kept", "Recall, attacked"}
