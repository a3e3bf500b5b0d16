from pathlib import Path
from statistics import median

import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from torch import nn
from toys import Scripted, linear, noise

import robustbench_clo as clo
from robustbench_clo.models.wrappers import ToGrey

MASK = torch.zeros(12, 12, dtype=torch.bool)
MASK[7:11, 1:5] = True
PIXEL_ATTACKS = ["npixel", "npixel:gradients=false", "sparse-rs", "spgd", "npixel-de:10", "npixel-random", "standard"]


def labelled(model, images):
    return images, model(images / 255).argmax(1)


@pytest.mark.parametrize(
    ("attack", "budget"),
    [*((each, 4) for each in PIXEL_ATTACKS), ("sparse-rs", 20), *((each, "3x3") for each in ("patch", "patch-rs"))],
)
def test_edits_stay_in_the_region(attack, budget, cnn, data):
    records = list(clo.evaluate(cnn, data, attack, budget=budget, queries=40, region=MASK, out="runs").records())
    assert any(record.broken for record in records)
    assert all(MASK.flatten()[record.positions].all() for record in records)
    assert clo.verify("runs", cnn, data)[0].problems == []


@pytest.mark.parametrize(("attack", "queries"), [("npixel", 20), ("npixel:gradients=false", 800)])
def test_a_linear_model_falls_exactly_where_the_best_pixels_of_the_region_suffice(attack, queries):
    model = linear(12).requires_grad_(False)
    images, labels = labelled(model, noise(40))
    slopes = (model[1].weight[1 - labels] - model[1].weight[labels]).view(-1, 3, 12, 12)
    gains = (slopes * ((slopes > 0).float() - images / 255)).sum(1)[:, MASK].topk(2).values.sum(1)
    expected = gains > model(images / 255).diff().abs()[:, 0]
    report = clo.evaluate(model, (images, labels), attack, budget=2, queries=queries, region=MASK)
    assert 5 < expected.sum() < 35
    assert [record.broken for record in report.records()] == expected.tolist()
    assert report.rows[0].region == 16 / 144


def test_a_plugin_that_ignores_the_region_cannot_leave_it(cnn, data):
    def whiten_the_first_row(arena):
        rows = arena.open()
        arena.margins(rows, clo.Edits(torch.arange(12).repeat(len(rows), 1), torch.ones(len(rows), 12, 3)))

    free, held = (
        clo.evaluate(cnn, data, Scripted(whiten_the_first_row), budget=12, region=each) for each in (None, MASK)
    )
    assert free.rows[0].n_robust < held.rows[0].n_robust == 22


def test_verify_refuses_an_edit_outside_the_region(cnn, data):
    clo.evaluate(cnn, data, budget=1, queries=20, out="free")
    clo.evaluate(cnn, data, budget=1, queries=20, out="runs", region=MASK)
    pq.write_table(pq.read_table(next(Path("free/records").iterdir())), next(Path("runs/records").iterdir()))
    assert "outside the region" in clo.verify("runs", cnn, data)[0].problems[0]


@pytest.mark.parametrize(("mode", "white"), [("1", 255), ("L", 1), ("RGB", 255), ("P", 255), ("RGBA", 255)])
def test_masks_as_people_save_them(mode, white, cnn, data):
    Image.fromarray(MASK.byte().numpy() * white).convert(mode).save("mask.png")
    reports = [clo.evaluate(cnn, data, budget=1, queries=2, region=each) for each in ("mask.png", MASK.numpy())]
    assert reports[0].manifests[0].key == reports[1].manifests[0].key


def test_a_mask_of_the_photos_size_is_cropped_with_them():
    mask = torch.zeros(160, 320, dtype=torch.bool)
    mask[:, 160:] = True
    photos = noise(2, 320)[:, :, :160], [0, 1]
    report = clo.evaluate(linear(16), photos, budget=1, queries=2, size=16, region=mask)
    assert torch.equal(report.manifests[0].region.mask, (torch.arange(16) >= 8).expand(16, 16))


@pytest.mark.parametrize(("mask", "message"), [(MASK[:8], "8×12"), (MASK & False, "no white"), ("no.png", "no.png")])
def test_a_mask_that_cannot_be_used(mask, message, cnn, data):
    with pytest.raises(clo.CloBenchError, match=message):
        clo.evaluate(cnn, data, region=mask)


@pytest.mark.parametrize("attack", ["npixel", "sparse-rs", "foolbox:L0FMN"])
@pytest.mark.parametrize("rule", ["runner-up", "random"])
def test_each_image_has_its_own_target(rule, attack, cnn, data):
    report = clo.evaluate(cnn, data, attack, budget=16, queries=60, target=rule, out="runs")
    records = list(report.records())
    assert all(record.target != record.label for record in records)
    assert len({record.target for record in records}) > 2
    if rule == "runner-up":
        assert all(each.target == each.clean_scores.argsort()[-2] for each in records if each.clean_correct)
    hits = sum(each.attacked_scores.argmax() == each.target for each in records if each.clean_correct)
    assert (report.rows[0].target, report.rows[0].target_success) == (rule, hits / report.rows[0].n_correct)
    assert report.rows[0].n_correct < 24
    assert hits > (12 if attack == "npixel" else 2)
    assert clo.verify("runs", cnn, data)[0].problems == []


def test_random_targets_follow_the_seed_and_not_the_attack(cnn, data):
    def targets(attack, seed):
        report = clo.evaluate(cnn, data, attack, budget=1, queries=1, target="random", seed=seed)
        return [record.target for record in report.records()]

    assert targets("npixel", 0) == targets("sparse-rs", 0) != targets("npixel", 1)


def test_success_rate_and_median_pixels(cnn, data):
    report = clo.evaluate(cnn, data, ["npixel", "npixel-random"], budget="1,2,4,8", queries=30)
    for row in report.rows:
        own = [each for each in report.records(row.attack) if each.budget == str(row.budget) and each.clean_correct]
        needed = median(len(each.positions) if each.broken else float("inf") for each in own)
        assert row.median_pixels == (needed if needed < float("inf") else None)
        assert row.success_rate == sum(each.broken for each in own) / 22
    assert {row.median_pixels is None for row in report.rows} == {True, False}


def test_edits_on_a_grey_model_are_grey():
    torch.manual_seed(0)
    model = nn.Sequential(ToGrey(), nn.Flatten(), nn.Linear(144, 3))
    data = labelled(model, noise(8)[:, :1].repeat(1, 3, 1, 1))
    records = list(clo.evaluate(model, data, "sparse-rs", budget=4, queries=50).records())
    assert any(record.broken for record in records)
    assert all(each.colors[::3] == each.colors[1::3] == each.colors[2::3] for each in records)


@pytest.mark.parametrize(
    "mask", [3 + 250 * MASK.byte(), 0.01 + 0.98 * MASK[None], Image.fromarray((3 + 250 * MASK.byte()).numpy())]
)
def test_a_mask_in_memory_is_read_as_a_file_is(mask, cnn, data):
    assert clo.evaluate(cnn, data, "npixel-random", budget=1, region=mask).rows[0].region == 16 / 144
