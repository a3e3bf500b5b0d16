import json
from pathlib import Path

import numpy as np
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from timm.models.vision_transformer import VisionTransformer
from torch import nn
from toys import CPU, Function, defended, noise, small_cnn, tinted
from typer.testing import CliRunner

import robustbench_clo as clo
from robustbench_clo.certification.records import with_smaller_budgets
from robustbench_clo.cli import app
from robustbench_clo.core.threats import Patch, Pixels
from robustbench_clo.core.types import no_progress
from robustbench_clo.evaluation.choosing import with_chosen_volumizer
from robustbench_clo.evaluation.racing import race
from robustbench_clo.models.spec import ModelSpec
from robustbench_clo.records.setup import Setup
from robustbench_clo.slicing.candidates import cuts_for


def colour(images):
    return images.mean((2, 3))


def faint(count, seed=0):
    """Noise with so slight a tint that some slices vote for another class."""
    images, labels = noise(count, 12, seed) // 2, torch.arange(count) % 3
    images[torch.arange(count), labels] += 16
    return images, labels


def test_the_rows_equal_a_count_by_hand():
    images, labels = faint(60)
    report = clo.certify(Function(colour), (images, labels), defense="volumizer:3", budget="2,4", out="out")
    slices = torch.stack([images[..., y::3, x::3].float().mean((2, 3)) for y in range(3) for x in range(3)], 1)
    counts = nn.functional.one_hot(slices.argmax(2), 3).sum(1)
    rivals = (counts + (torch.arange(3) < labels[:, None])).scatter(1, labels[:, None], 0).amax(1)
    radii = (counts[torch.arange(60), labels] - rivals) // 2
    assert [row.budget for row in report.rows] == [2, 4]
    assert [round(60 * row.certified_acc) for row in report.curve] == [(radii >= n).sum() for n in (1, 2, 3, 4)]
    assert (round(60 * report.rows[0].clean_acc), report.rows[0].median_radius) == (
        (radii >= 0).sum(),
        radii.sort().values[30],
    )
    assert 0 < report.rows[0].median_radius < 4
    assert len(list(Path("out").glob("certified-*.png"))) == 1


def test_the_choice_is_stored_and_joins_an_attack_on_the_leaderboard():
    model, data = Function(colour), faint(60)
    report = clo.certify(model, data, budget=2, limit=20, out="out")
    assert report.defense.startswith("volumizer:grid=")
    assert "40 other images" in report.notes[0]
    attacked = clo.evaluate(
        model, data, "standard:quick", defense=report.defense, budget=2, limit=20, queries=20, out="out"
    )
    assert 0 < attacked.rows[0].certified_acc == report.rows[0].certified_acc
    assert [verdict.problems for verdict in clo.verify("out", model, data, defense="volumizer")] == [[], []]
    board = clo.leaderboard("out").to_frame()
    assert (board["name"].nunique(), set(board[board["rank"].isna()]["attack"])) == (1, {"none"})


def test_no_scored_image_decides_the_choice(monkeypatch):
    images, labels = faint(110)
    seen = []
    monkeypatch.setattr(
        "robustbench_clo.evaluation.choosing.race", lambda _, images, *more: seen.append(images) or (0, "runoff")
    )
    # The training split has copies of all the test images.
    splits = {"train": (images[:60], labels[:60]), "test": (images[:30], labels[:30])}
    for dataset, spare in (((images, labels), slice(88, None)), (splits, slice(30, 60))):
        report = clo.certify(Function(colour), dataset)
        assert (report.rows[0].n, report.defense.endswith("vote=runoff")) == (spare.start, True)
        assert torch.equal(seen[-1].unique(dim=0), images[spare].unique(dim=0))
    assert "from the budget alone" in clo.certify(Function(colour), faint(10)).notes[0]
    assert len(seen) == 2


def test_the_race_finds_the_partition_that_certifies_the_most():
    images, labels = faint(200)
    models = [defended(f"volumizer:{grid},vote=plurality", Function(colour)) for grid in ("2x3", "3", "4", "12")]
    counts = [model.certify(images / 255, labels, Pixels(3)).sum() for model in models]
    assert race(models, images, labels, [Pixels(3)], CPU, lambda share: None)[0] == torch.stack(counts).argmax() > 0


@pytest.mark.parametrize(
    "threat", [Pixels(1), Pixels(16), Patch(2, (32, 32), "2x2"), Patch(9, (32, 32), "9x9")], ids=str
)
def test_every_candidate_certifies_a_unanimous_vote(threat):
    images = torch.eye(3)[2].view(1, 3, 1, 1).expand(1, 3, 32, 32)
    specs = [cut.spec(None, "runoff") for cut in cuts_for([threat], (32, 32), (1, 2))]
    assert specs
    assert all(defended(spec, Function(colour), (32, 32)).certify(images, torch.tensor([2]), threat) for spec in specs)


def test_the_curve_has_at_most_32_budgets():
    counts = [threat.count for threat in with_smaller_budgets([Pixels(7), Pixels(100)], (32, 32))]
    assert (len(counts) <= 32, counts[-1], 7 in counts, counts == sorted(set(counts))) == (True, 100, True, True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"defense": "median"}, "gives no certificate"),
        ({"defense": ["median", "volumizer"]}, "volumizer first"),
        ({"defense": ["median", "volumizer:2"]}, "step before or after"),
        ({"budget": 100}, "Lower --budget"),
        ({"figure": "curve.txt"}, "ends in one of"),
        ({"choose_on": faint(10)}, "not scored"),
        ({"choose_on": faint(30), "defense": "volumizer:2"}, "Leave out --choose-on"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(clo.CloBenchError, match=message):
        clo.certify(Function(colour), faint(10), **options)


def test_results_of_the_volumizer_without_options_still_mean_four_grids():
    assert len(defended("volumizer", Function(colour)).partition) == 16
    assert len(defended("volumizer:stride=1,sample=1", Function(colour)).partition) == 16


def test_evaluate_gets_the_same_choice_for_a_volumizer_without_options():
    model, data = Function(colour), faint(60)
    setup = Setup(model=None, dataset=None, limit=20, selection=3)
    chosen = with_chosen_volumizer(setup, CPU, ModelSpec.parse(model), data, "volumizer", ["3"], no_progress)
    assert chosen[0].defense == chosen[1][0] == clo.certify(model, data, budget=3, limit=20).defense


def test_evaluate_says_when_no_partition_can_certify_the_budget():
    with pytest.warns(UserWarning, match="No partition can certify"):
        report = clo.evaluate(Function(colour), faint(60), defense="volumizer", budget=100, limit=4, queries=2)
    assert (report.rows[0].defense, report.rows[0].certified_acc) == ("volumizer:grid=4", 0)


def test_a_transformer_takes_slices_of_another_size():
    vit = VisionTransformer(16, 4, num_classes=3, embed_dim=8, depth=1, num_heads=1, dynamic_img_size=True).eval()
    fixed = VisionTransformer(16, 4, num_classes=3, embed_dim=8, depth=1, num_heads=1).eval()
    fixed.load_state_dict(vit.state_dict())
    found, expected = (
        defended("volumizer:2,resize=12", each, (16, 16)).parts(noise(2, 16) / 255) for each in (fixed, vit)
    )
    assert torch.allclose(found, expected, atol=1e-6)
    assert fixed.patch_embed.img_size == (16, 16)


def test_training_for_a_budget_to_an_export():
    def run(*arguments):
        result = CliRunner().invoke(app, arguments)
        assert result.exit_code == 0, result.output
        return result.stdout

    data = {"train": tinted(90, side=8), "test": tinted(12, seed=1, side=8)}
    options = {"budget": 2, "steps": 10, "batch_size": 16}
    config = clo.train("mlp", data, "model", **options)
    assert config.test_accuracy is None
    assert clo.train("mlp", data, "model", **options).seconds == config.seconds
    assert clo.certify("model", data, budget=2).rows[0].certified_acc > 0.8
    run("export", "--model", "model", "--out", "model.onnx")
    images = noise(50, 8) / 255
    scores = torch.from_numpy(ReferenceEvaluator("model.onnx").run(None, {"images": images.numpy()})[0])
    assert torch.equal(scores, clo.load_model("model")(images))
    assert len(scores.unique(dim=0)) == 3
    with pytest.raises(clo.CloBenchError, match="chooses the defense"):
        clo.train("mlp", data, "other", defense="median", **options)
    with pytest.raises(clo.CloBenchError, match="defense of its own"):
        clo.certify("model", data, defense="volumizer")


def test_an_export_does_not_swap_the_chosen_volumizer_for_the_default_cut():
    with pytest.raises(clo.CloBenchError, match="that `certify` printed"):
        clo.export(Function(colour), "model.pt2", defense="volumizer", size=12)


def test_the_command():
    Path("net.py").write_text(
        "import torch\nnet = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())"
    )
    images, labels = tinted(30, side=12)
    np.savez("data.npz", images=images.numpy(), labels=labels.numpy())
    command = ["certify", "--model", "net.py:net", "--dataset", "data.npz", "--budget", "2x2", "--limit", "9"]
    (row,) = json.loads(CliRunner().invoke(app, [*command, "--json"]).stdout)
    assert (row["clean_acc"], row["certified_acc"], row["side"], row["defense"][:9]) == (1, 1, 2, "volumizer")
    assert "at least a patch of 2×2" in CliRunner().invoke(app, command).stdout


@pytest.mark.parametrize(
    "defense",
    [
        "volumizer:2x3,resize=12,scaling=nearest,vote=runoff",
        "volumizer:2,resize=12,scaling=both,vote=knockout",
        "band-smoothing:3",
        "volumizer:2,masks=3",
        "volumizer:bands=2,masks=2,patch=2x2",
        "covering:2,parts=2",
        "patchcleanser:2x2,masks=3",
    ],
)
def test_an_export_gives_the_same_scores(defense):
    network, images = small_cnn(), noise(60) / 255
    clo.export(network, "model.pt2", defense=defense, size=12)
    program, expected = torch.export.load("model.pt2").module(), defended(defense, network)(images)
    assert torch.allclose(program(images), expected, atol=1e-5)
    assert torch.allclose(program(images[:1]), expected[:1], atol=1e-5)


def test_an_onnx_export_with_batch_norm_loads_again():
    network = torch.nn.Sequential(torch.nn.BatchNorm2d(3), small_cnn()).eval()
    network[0].running_mean += 0.3
    clo.export(network, "model.onnx", size=12)
    images = noise(4) / 255
    assert torch.allclose(clo.load_model("model.onnx", mean=0, std=1)(images), network(images), atol=1e-4)
