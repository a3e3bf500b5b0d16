import itertools
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from toys import DEVICES, Function, Scripted, Wrapped, broken, defended, faintly_coloured, noise, small_cnn
from typer.testing import CliRunner

import robustbench_clo as clo
from robustbench_clo.cli import app
from robustbench_clo.core.threats import Patch, Pixels
from robustbench_clo.records.record import from_table, to_table
from robustbench_clo.slicing import cache, partitions
from robustbench_clo.slicing.certificates import UNSURE, certified

SIZE = (5, 6)
CUTS = [
    partitions.tiles(SIZE, 2),
    partitions.tiles(SIZE, 3),
    partitions.grids(SIZE, (2, 4)),
    partitions.grids(SIZE, (3, 3)),
    partitions.bands(SIZE, 1),
    partitions.bands(SIZE, 2),
    partitions.bands(SIZE, 3, 2),
]
THREATS = [Pixels(1), Pixels(2), Pixels(3), *(Patch(side, SIZE, "") for side in (1, 2, 3))]


def reachable(partition, threat):
    """Every set of slices that one edit changes, found by making the edits."""
    if isinstance(threat, Patch):
        edits = threat.positions(torch.cartesian_prod(*map(torch.arange, threat.places)))
    else:
        edits = torch.combinations(torch.arange(SIZE[0] * SIZE[1]), threat.count)
    marks = torch.zeros(len(edits), SIZE[0] * SIZE[1]).scatter(1, edits, 1).view(-1, 1, *SIZE)
    return partition.cut(marks).flatten(2).any(2).unique(dim=0)


@settings(max_examples=300)
@given(st.sampled_from(CUTS), st.sampled_from(THREATS), st.integers(0, 2), st.data())
def test_the_certificate_equals_brute_force(partition, threat, label, data):
    choices = st.sampled_from([label] * 8 + [0, 1, 2, UNSURE])
    votes = torch.tensor(data.draw(st.lists(choices, min_size=len(partition), max_size=len(partition))))
    holds = True
    for touched in reachable(partition, threat) | (votes == UNSURE):
        kept = votes[~touched].bincount(minlength=4)
        for changed in itertools.combinations_with_replacement(range(4), int(touched.sum())):
            holds = holds and (kept + torch.tensor(changed).bincount(minlength=4)).argmax() == label
    assert certified(votes[None], torch.tensor([label]), partition, [threat]).item() == holds


def test_a_tie_goes_to_the_lower_class():
    votes = torch.tensor([[1, 1, 1, 2], [1, 1, 1, 0], [1, 1, 1, 1]])
    found = certified(votes, torch.ones(3).long(), partitions.grids((4, 4), (2, 2)), [Pixels(1)])[:, 0]
    assert found.tolist() == [True, False, True]


@given(st.sampled_from(CUTS))
def test_a_partition_loses_no_pixel(partition):
    images = torch.rand(2, 3, *SIZE)
    assert torch.equal(partition.paste(partition.cut(images)), images)


def obeys(slices):
    """Any one pixel can choose a slice's vote: its brightest channel."""
    return slices.amax((2, 3))


@pytest.mark.parametrize("spec", ["volumizer:grid=2x3", "volumizer:tiles=2", "volumizer:bands=2", "volumizer:3"])
def test_the_certificate_equals_an_exhaustive_attack(spec):
    images = faintly_coloured()
    model = defended(spec, Function(obeys), (6, 6))
    labels, stands = model(images).argmax(1), torch.ones(60, dtype=torch.bool)
    for y, x, color in itertools.product(range(6), range(6), torch.eye(3)):
        edited = images.clone()
        edited[:, :, y, x] = color
        stands &= model(edited).argmax(1) == labels
    assert 5 < stands.sum() < 55
    assert torch.equal(model.certify(images, labels, Pixels(1)), stands)


@pytest.fixture
def tinted():
    labels = torch.arange(30) % 3
    images = noise(30) // 2
    images[torch.arange(30), labels] += torch.arange(30).byte()[:, None, None]
    return images, labels


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("defense", "budget"),
    [
        ("volumizer:3", "1,2,4"),
        ("volumizer:bands=2", "2x2,3x3"),
        ("prosis3d:patch=4,depth=1,vote=true", "1,2"),
        ("volumizer:tiles=3,resize=9", "2x2"),
    ],
)
def test_the_attack_meets_the_certificate_where_that_is_tight(defense, budget, device, tinted):
    report = clo.evaluate(
        Function(obeys), tinted, "standard:quick", defense=defense, budget=budget, device=device, out="out"
    )
    for row in report.rows:
        assert (row.flags, 0 < row.certified_acc < row.clean_acc) == ((), True)
        assert row.certified_acc <= row.attack_acc <= row.certified_acc + 0.07
    assert all(record.clean_scores.sum() in (9, 13, 16) for record in report.records())
    assert not clo.verify("out", Function(obeys), tinted, device=device)[0].problems


def test_certified_images_can_be_left_out(tinted):
    options = {"defense": "volumizer:3", "budget": "1,2", "queries": 200, "out": "out"}
    whole, quick = (clo.evaluate(Function(obeys), tinted, skip_certified=skip, **options) for skip in (False, True))
    assert [row.certified_acc for row in whole.rows] == [row.certified_acc for row in quick.rows]
    assert {record.passes for record in quick.records() if record.certified} == {0}
    assert {record.passes for record in whole.records() if record.certified} == {200}


class Mixes(nn.Module):
    """Looks at the other slices of its image, and at no other image."""

    def forward(self, slices):
        logits = obeys(slices)
        if len(logits) % 9:
            return logits
        return (logits.view(-1, 9, 3) + logits.view(-1, 9, 3).mean(1, keepdim=True)).flatten(0, 1)


def by_place(slices):
    return obeys(slices) + 0.01 * F.one_hot(torch.arange(len(slices)) % 3, 3)


class Boasts(nn.Module):
    def forward(self, images):
        return obeys(images)

    def certify(self, images, labels, threat):
        return self(images).argmax(1) == labels


class Smoothed(Boasts):
    def forward(self, images):
        return obeys(images + 0.1 * torch.randn_like(images))

    def search_scores(self, images):
        return obeys(images)


def hooked(model):
    model.register_forward_pre_hook(lambda layer, inputs: F.avg_pool2d(inputs[0], 3, 1, 1))
    return model


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda vote: nn.Sequential(nn.AvgPool2d(3, 1, 1), vote), "step before or after"),
        (lambda vote: nn.Sequential(nn.Upsample(24), nn.Upsample(12, mode="bilinear"), vote), "step before or after"),
        (lambda vote: Wrapped(lambda inner, images: inner(images) + torch.arange(3), vote), "step before or after"),
        (hooked, "step before or after"),
        (lambda _: defended("volumizer:3", Mixes()), "influence each other"),
        (lambda _: defended("volumizer:3", Function(lambda each: obeys(each + torch.rand_like(each)))), "random"),
        (lambda _: defended("volumizer:3", Function(lambda each: (1e4 * each).softmax(1), Mixes())), "influence"),
        (lambda _: defended("volumizer:3", Function(by_place)), "depend on their place"),
        (lambda _: Smoothed(), "random"),
        (lambda _: defended("prosis3d:4,vote=true", small_cnn()), "influence each other"),
        (lambda _: defended("prosis3d:4,depth=1", Function(obeys)), "only a vote"),
    ],
)
def test_no_certificate_without_independent_slices(build, reason, tinted):
    report = clo.evaluate(build(defended("volumizer:3", Function(obeys))), tinted, budget=1, queries=2, limit=4)
    assert report.rows[0].certified_acc is None
    assert any("no certificate" in note and reason in note for note in report.notes)


def test_a_vote_behind_a_filter_is_still_searched_on_smooth_scores(tinted):
    model = nn.Sequential(nn.AvgPool2d(3, 1, 1), defended("volumizer:3", Function(obeys)))
    report = clo.evaluate(model, tinted, budget=4, queries=100)
    assert (report.rows[0].flags, len(broken(report, 4)) > 10) == ((), True)


def test_a_search_goes_on_where_only_its_smooth_scores_are_fooled(tinted):
    class Timid(Function):
        def search_scores(self, images):
            return obeys(images) + torch.tensor([0.3, 0, 0])

    records = clo.evaluate(Timid(obeys), tinted, budget=1, queries=300).records()
    assert not any(record.robust and record.passes < 300 for record in records)


def test_a_batch_of_slices_is_not_taken_for_the_models_logits():
    """Four images of nine large slices run in pieces of 8, and the last has the shape of four images' logits."""
    images = noise(2, 224)
    model = defended(
        "volumizer:bands=56,stride=28", nn.Sequential(Function(lambda each: each.mean((2, 3)))), (224, 224)
    )
    assert clo.evaluate(model, (images, model(images / 255).argmax(1)), budget="9x9", queries=4).rows[0].flags == ()


def test_restricted_slices_vote_among_the_allowed_classes(tinted):
    network = Function(lambda slices: F.pad(obeys(slices), (0, 1), value=9.0))
    options = {"defense": "volumizer:3", "budget": 1, "queries": 50}
    row = clo.evaluate(network, tinted, restrict_classes=True, **options).rows[0]
    plain = clo.evaluate(Function(obeys), tinted, **options).rows[0]
    assert (row.clean_acc, row.certified_acc) == (plain.clean_acc, plain.certified_acc)


def test_a_broken_certificate_stops_the_run(tinted):
    with pytest.raises(clo.CloBenchError, match="certificate is wrong"):
        clo.evaluate(Boasts(), tinted, budget=1, queries=50)


def test_verify_notices_a_forged_certificate(tinted):
    clo.evaluate(Function(obeys), tinted, defense="volumizer:3", budget=2, queries=1, out="out")
    (path,) = Path("out/records").iterdir()
    table = to_table(from_table(pq.read_table(path)))
    pq.write_table(table.drop_columns("certified").append_column("certified", pa.array([True] * 30)), path)
    assert any("stored certificate" in each for each in clo.verify("out", Function(obeys), tinted)[0].problems)


def test_nan_in_one_slice_is_an_error_and_no_vote(tinted):
    network = Function(lambda slices: obeys(slices) / (slices.amax((1, 2, 3))[:, None] < 1))
    with pytest.raises(clo.CloBenchError, match="NaN"):
        clo.evaluate(network, tinted, defense="volumizer:3", budget=1, queries=50)


def test_smooth_scores_have_the_winner_of_the_vote():
    model, images = defended("volumizer:2", small_cnn()), (noise(300) / 255).requires_grad_()
    votes, scores = model(images), model.search_scores(images)
    assert (votes.topk(2).values.diff() == 0).sum() > 10
    assert torch.equal(votes.argmax(1), scores.argmax(1))
    assert torch.autograd.grad(scores[:, 0].sum(), images)[0].flatten(1).any(1).all()
    saturated = defended("volumizer:2", Function(lambda logits: logits.softmax(1), small_cnn()))
    assert torch.allclose(saturated.search_scores(images), scores, atol=1e-3)


@pytest.mark.parametrize("capacity", [cache.MAX_SLICES, 0])
def test_a_query_runs_only_the_slices_that_it_touches(capacity, monkeypatch):
    monkeypatch.setattr(cache, "MAX_SLICES", capacity)
    ran, images = [], noise(4)
    network = Function(lambda logits: ran.append(len(logits)) or logits, small_cnn())
    model = defended("volumizer:tiles=4", network)

    def run(arena):
        rows = arena.open()
        arena.margins(rows, clo.Edits.empty(len(rows)))
        edits = clo.Edits(torch.tensor([[0, 1, 143]] * len(rows)), arena.colors_at(rows, torch.tensor([[0, 1, 143]])))
        edits.colors[:] = (edits.colors + 2 / 255) % 1
        ran.clear()
        logits, sparing = arena.logits(rows, edits), ran[0]
        loss = lambda rows, logits: logits[:, 0]  # noqa: E731
        ran.clear()
        focused, focusing = arena.gradients(rows, edits, loss, edited_only=True)[1], ran[0]
        whole = arena.gradients(rows, edits, loss)[1]
        assert (sparing, focusing) == ((8, 8) if capacity else (36, 28))
        assert torch.allclose(logits, model.search_scores(edits.canonical().paint(arena.images, rows)), atol=1e-5)
        assert torch.allclose(*(each.flatten(2)[..., [0, 1, 143]] for each in (focused, whole)), atol=1e-6)
        ran.append("checked")

    clo.evaluate(model, (images, model(images / 255).argmax(1)), Scripted(run), budget=3, tuned=False)
    assert "checked" in ran


def test_the_table_and_json_show_the_certificate(monkeypatch):
    def run(*arguments):
        return CliRunner().invoke(app, list(arguments))

    options = ["--dataset", "shapes", "--limit", "60", "--steps", "3", "--batch-size", "8", "--out", "m"]
    assert run("train", "--model", "mlp", "--defense", "volumizer:grid=8", *options).exit_code == 0
    evaluation = ["evaluate", "--model", "m", "--limit", "20", "--queries", "2", "--budget", "1,16"]
    few, many = json.loads(run(*evaluation, "--json").stdout)
    assert few["defense"].startswith("volumizer:grid=8")
    assert few["attack_acc"] >= few["certified_acc"] >= many["certified_acc"] >= 0
    assert "certified" in run(*evaluation).stdout
    assert run("verify", "runs").exit_code == 0
    monkeypatch.setattr("robustbench_clo.defenses.volumizer.Volumizer.version", 99)
    run(*evaluation)
    assert len(list(Path("runs/evaluations").iterdir())) == 2
