"""Stored results that no run could have made fail `verify`, and honest ones are paired by content."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from toys import linear, noise
from typer.testing import CliRunner

import robustbench_clo as clo
from robustbench_clo.cli import app
from robustbench_clo.records.store import Store

MODEL = linear(8, 3)
MODEL[1].bias.data = -MODEL[1].weight.data.sum(1) / 2
IMAGES = noise(30, 8)
DATA = IMAGES, MODEL(IMAGES / 255).argmax(1)
OPTIONS = {"budget": "1,2", "queries": 40, "tuned": False, "out": "runs"}


def problems():
    return [problem for verdict in clo.verify("runs", MODEL, DATA) for problem in verdict.problems]


@pytest.mark.parametrize(
    "change",
    [
        {"attack": "standard"},
        {"defense": "median"},
        {"trained_with": "volumizer"},
        {"model": "vgg16.tv_in1k"},
        {"queries": 25_000},
        {"budgets": ["8", "16"]},
        {"images_key": "0" * 32},
        {"image_keys": ["0" * 16] * 30},
        {"parameters": 7},
        {"class_names": {"0": "cat"}},
        {"flags": ["random"]},
        {"chance": 0.001},
        {"converges": True},
        {"searches": False},
        {"latency_ms": -1.0},
        {"converges": None, "image_keys": []},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_changed_manifest_fails(change):
    clo.evaluate(MODEL, DATA, "sparse-rs", **OPTIONS)
    assert not problems()
    file = next(Path("runs/evaluations").iterdir())
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    assert problems()


def unbroken(record):
    return replace(record, attacked_scores=record.clean_scores, positions=[], colors=[], found_at=None)


@pytest.mark.parametrize(
    ("budget", "forge", "message"),
    [
        ("2", unbroken, "a smaller one broke it"),
        ("1", lambda record: replace(record, found_at=None), "found_at contradicts"),
        ("1", lambda record: replace(record, found_at=0), "none did"),
        ("1", lambda record: replace(record, passes=41), "outside the effort"),
        ("1", lambda record: replace(record, certified=True), "certified, yet"),
        ("1", lambda record: replace(record, positions=[], colors=[]), "without an edit"),
    ],
)
def test_impossible_records_fail_and_are_not_ranked(budget, forge, message):
    records = list(clo.evaluate(MODEL, DATA, "standard", **OPTIONS).records())
    victim = next(record.index for record in records if record.broken and record.budget == "1")
    forged = [forge(each) if (each.index, each.budget) == (victim, budget) else each for each in records]
    Store(Path("runs")).write_records(next(Path("runs/records").iterdir()).stem, forged)
    assert any(message in problem for problem in problems())
    clo.evaluate(MODEL, DATA, "sparse-rs", **OPTIONS)
    board = clo.leaderboard("runs")
    assert {row["attack"] for row in board.rows} == {"sparse-rs"}
    assert message in board.notes[1]


def test_a_skipped_evaluation_shows_in_the_exit_status():
    for name, seed in (("first", 0), ("second", 1)):
        Path(f"{name}.py").write_text(f"from toys import linear\ndef build(): return linear(32, 3, {seed})\n")
        clo.evaluate(f"{name}.py:build", "shapes", limit=4, **OPTIONS)
    result = CliRunner().invoke(app, ["verify", "runs", "--model", "first.py:build"])
    assert (result.exit_code, result.stdout.count("SKIPPED"), result.stdout.count("unchecked")) == (3, 1, 1)


def test_best_known_pairs_images_by_content():
    survivors = set(range(30))
    for seed in range(3):
        order = torch.randperm(30, generator=torch.Generator().manual_seed(seed))
        options = OPTIONS | {"budget": 1, "queries": 3, "seed": seed}
        report = clo.evaluate(MODEL, (IMAGES[order], DATA[1][order]), "sparse-rs", **options)
        survivors &= {int(order[record.index]) for record in report.records() if record.robust}
    assert len(survivors) < report.rows[0].n_robust
    assert {row["best_known_acc"] for row in clo.leaderboard("runs").rows} == {len(survivors) / 30}


def test_best_known_keeps_other_labels_apart():
    true = clo.evaluate(MODEL, DATA, "standard", **OPTIONS).rows[0]
    clo.evaluate(MODEL, (IMAGES, (DATA[1] + 1) % 3), "standard", **OPTIONS)
    row = next(row for row in clo.leaderboard("runs").rows if row["clean_acc"] == 1 and row["budget"] == 1)
    assert row["best_known_acc"] == true.attack_acc > 0
