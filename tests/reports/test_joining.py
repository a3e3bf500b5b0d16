"""Publishing a board, and verifying and joining it on another machine."""

import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from toys import linear, noise, tinted, write_folders, write_parquet
from typer.testing import CliRunner

import robustbench_clo as clo
from robustbench_clo.cli import app
from robustbench_clo.records.publishing import portable_plugin, rounded
from robustbench_clo.records.store import Store
from robustbench_clo.reports.commands import repeat_command, verify_command
from robustbench_clo.reports.results import find_evaluations

NET = """
import torch
def build():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 40))
"""
SIGNED = """
import torch
class Signed(torch.nn.Module):
    def forward(self, images):
        with open("sign") as file:
            return int(file.read()) * images.flatten(1)[:, :40]
"""
IMAGES = noise(80, 8)
LABELS = linear(8, 40)(IMAGES / 255).argmax(1).tolist()
OPTIONS = {"label_map": "numbers", "dataset": "mine"}


@pytest.fixture(scope="module")
def author(tmp_path_factory):
    """A board on a sample of a parquet file's images."""
    home = tmp_path_factory.mktemp("author")
    (home / "net.py").write_text(NET)
    order = np.argsort(LABELS)  # so that --limit samples
    write_parquet(home / "noise.parquet", IMAGES[order], np.array(LABELS)[order].tolist())
    for budget in ("1,2", "2x2"):
        options = {"budget": budget, "queries": 2, "limit": 30, "out": home / "runs"}
        clo.evaluate(f"{home}/net.py:build", home / "noise.parquet", "standard", **options)
    clo.leaderboard(home / "runs", publish_to=home / "board")
    return home


@pytest.fixture
def board(author):
    """The user has the board, the model's file, and the images in folders and in another order."""
    shutil.copytree(author / "board", "board")
    Path("net.py").write_text(NET)
    write_folders(Path("mine"), IMAGES.flip(0), LABELS[::-1])
    return clo.leaderboard("board").to_frame()


def run(command):
    result = CliRunner().invoke(app, shlex.split(command)[1:])
    assert result.exit_code == 0, result.output
    return result.stdout


def test_a_published_board_has_the_same_rows_and_no_paths_and_verifies_elsewhere(author, board):
    columns = ["board", "rank", "best_known_acc", "attack_acc", "attacked_f1", "evaluation"]
    assert board[columns].equals(clo.leaderboard(author / "runs").to_frame()[columns])
    assert not any(author.name.encode() in file.read_bytes() for file in Path("board").rglob("*.*"))
    verdicts = clo.verify("board", "net.py:build", "mine")
    assert [(each.problems, each.skipped) for each in verdicts] == [([], False)] * 2
    with pytest.raises(clo.CloBenchError, match="code runs only when you name it"):
        clo.verify("board", dataset="mine")
    store = Store("board")
    unit = store.read_manifest(verdicts[0].evaluation).units[0]
    records = store.unit_records(unit)
    records[0] = replace(records[0], attacked_scores=records[0].attacked_scores - 0.01)
    store.write_records(unit.key, records)
    [verdict] = clo.verify("board", "net.py:build", "mine", only=verdicts[0].evaluation[:8])
    assert "does not give the stored scores" in verdict.problems[0]


def test_a_model_joins_every_board_and_its_row_can_be_published(board):
    report = clo.evaluate(linear(8, 40, seed=1), board="board", out="runs", **OPTIONS)
    rows = report.leaderboard.to_frame()
    assert rows.groupby("board", sort=False).name.count().to_dict() == dict.fromkeys(board.board, 2)
    assert rows.p_next.count() == 3
    assert len(clo.leaderboard("runs", publish_to="board").rows) == 6
    verdicts = clo.verify("board", [linear(8, 40, seed=1), "net.py:build"], "mine")
    assert [(each.problems, each.skipped) for each in verdicts] == [([], False)] * 4


def test_the_shown_commands_repeat_and_verify_a_row_and_a_stronger_attack_lowers_it(board):
    [(store, manifest, _)] = [each for each in find_evaluations(["board"]) if each.manifest.budgets == ["1", "2"]]
    for command in (verify_command(store, manifest), repeat_command(store, manifest) + " --label-map numbers"):
        run(command.replace("noise.parquet", "mine"))
    [repeated] = find_evaluations(["runs"])
    assert repeated.manifest.key == manifest.key
    command = "clo-bench evaluate --board board --model net.py:build --dataset mine --attack npixel --queries 30"
    assert "best known" in run(command + " --label-map numbers")
    rows = clo.leaderboard(["board", "runs"]).to_frame()
    again = clo.evaluate("net.py:build", board="board", budget="1,2", out="runs", **OPTIONS).leaderboard.to_frame()
    assert again.best_known_acc.tolist() == rows.best_known_acc.tolist()
    lowered, stronger = rows.query("rank == 1 and threat == 'pixels'"), rows.query("attack == 'npixel'")
    assert lowered.attack_acc.tolist() == board.attack_acc[:2].tolist()
    assert (lowered.best_known_acc.to_numpy() <= stronger.attack_acc.to_numpy()).all()
    assert lowered.best_known_acc.sum() < board.best_known_acc[:2].sum()


def test_what_cannot_join_is_refused_before_any_attack(board, author):
    merged = {str(label): label // 2 for label in LABELS}
    for options, message in (
        ({"dataset": None}, "Name your copy of it with --dataset"),
        ({"dataset": (IMAGES // 2, LABELS)}, "lacks 30 of the 30 images"),
        ({"limit": 5}, "Leave out --limit"),
        ({"budget": 1}, "Give --budget 1,2,"),
        ({"label_map": merged}, "other classes"),
        ({"out": "board"}, "another --out"),
        ({"board": "mine"}, "holds no evaluations"),
    ):
        with pytest.raises(clo.CloBenchError, match=message):
            clo.evaluate("net.py:build", **{"board": "board", "out": "runs"} | OPTIONS | options)
    assert not Path("runs/records").exists()
    with pytest.raises(clo.CloBenchError, match="a folder of its own"):
        clo.leaderboard("board", publish_to=author / "runs")
    Path("board/board.toml").write_text('[models.x]\nlink = "javascript:alert(1)"')
    with pytest.raises(clo.CloBenchError, match="should match pattern"):
        clo.leaderboard("board")


def test_publishing_replaces_nothing_that_the_board_holds():
    Path("signed.py").write_text(SIGNED)
    for folder, limit, sign in (("first", 4, 1), ("second", 8, -1)):
        Path("sign").write_text(str(sign))  # no hash covers it
        clo.evaluate("signed.py:Signed", (IMAGES, LABELS), "standard", budget=1, queries=1, limit=limit, out=folder)
    assert [file.name for file in Path("first/models").glob("*.json")] == [
        file.name for file in Path("second/models").glob("*.json")
    ]
    clo.leaderboard("first", publish_to="board")
    held = {file: file.read_bytes() for file in Path("board").rglob("*.*")}
    notes = clo.leaderboard("second", publish_to="board").notes
    assert any("Not published" in note and "other outputs" in note for note in notes)
    assert {file: file.read_bytes() for file in Path("board").rglob("*.*")} == held


def test_a_trained_model_is_published_with_the_command_that_trains_it():
    for split, seed in (("train", 0), ("test", 1)):
        images, labels = tinted(24, seed)
        write_folders(Path("data", split), images, labels.tolist())
    clo.train("mlp", "data", "model", steps=3, batch_size=4, defense="median", seed=2, augment=False)
    clo.evaluate("model", attack="standard", budget=1, queries=1, out="runs")
    clo.leaderboard("runs", publish_to="board")
    weights = Path("model/model.safetensors").read_bytes()
    shutil.rmtree("model")
    [(store, manifest, _)] = find_evaluations(["board"])
    run(store.read_description(manifest.key).train_command)
    assert Path("model/model.safetensors").read_bytes() == weights
    assert [each.problems for each in clo.verify("board")] == [[]]
    clo.train("mlp", "data/test", "cheat", steps=1)
    with pytest.raises(clo.CloBenchError, match="trained on some of the board's images"):
        clo.evaluate("cheat", board="board")


def test_rounding_keeps_labels_votes_and_probabilities():
    logits = (3 * torch.randn(50, 1000, generator=torch.Generator().manual_seed(0))).numpy()
    logits[0, :20] = logits[0].max() + 1e-6 * np.arange(20)
    short = rounded(logits)
    assert (short.argmax(1) == logits.argmax(1)).all()
    assert 0 < (np.abs(short - logits).max(1) / logits.max(1)).max() <= 5e-4
    for exact in (logits.round().clip(0), torch.tensor(logits).softmax(1).numpy()):
        assert (rounded(exact) == exact).all()


def test_paths_leave_plugins():
    assert (
        portable_plugin("/a b/c.py:D:x=1 + median + e:file=/f/g.png,y=2")
        == "./c.py:D:x=1 + median + e:file=./g.png,y=2"
    )
