"""Masked slices against a count by hand, and against every edit of small images."""

import itertools

import pytest
import torch
from test_rules import counted, elections
from toys import Function, defended, faintly_coloured, noise

import robustbench_clo as clo
from robustbench_clo.core.threats import Patch, Pixels
from robustbench_clo.slicing.masked import masked_grids
from robustbench_clo.slicing.partitions import grids
from robustbench_clo.slicing.rules import MaskedKnockout


def brightest(slices):
    return slices.amax((2, 3))


@pytest.mark.parametrize(("size", "steps", "masks"), [((8, 8), (2, 2), 16), ((7, 11), (2, 3), 4), ((9, 5), (4, 2), 3)])
def test_a_pixel_reaches_one_grid_and_not_under_all_its_masks(size, steps, masks):
    partition, pixels = masked_grids(grids(size, steps), masks), size[0] * size[1]
    one_pixel = torch.eye(pixels).view(pixels, 1, *size)
    slices = partition.cut(one_pixel)
    reached = slices.flatten(2).any(2).view(pixels, -1, masks)
    assert reached.any(2).sum(1).eq(1).all()
    assert not reached.all(2).any()
    chosen = torch.randint(len(partition), (pixels, 5), generator=torch.Generator().manual_seed(0))
    assert torch.allclose(partition.cut(one_pixel, chosen), slices[torch.arange(pixels)[:, None], chosen])


def test_the_winner_equals_a_count_by_hand():
    logits = elections(200, 12, 4)[0].round()  # with ties

    def match(slices, low, high):
        for_high = sum(all(each[high] > each[low] for each in grid) for grid in slices)
        return high if for_high > sum(all(each[high] <= each[low] for each in grid) for grid in slices) else low

    expected = [match(each, match(each, 0, 1), match(each, 2, 3)) for each in logits.view(-1, 4, 3, 4).tolist()]
    assert MaskedKnockout(masked_grids(grids((12, 12), (2, 2)), 3)).winners(logits).tolist() == expected


@pytest.mark.parametrize(("side", "grid", "pixels"), [(6, "2", 1), (5, "1x2", 1), (4, "1x3", 2), (4, "2", 2)])
def test_no_edit_of_a_small_image_breaks_a_certificate(side, grid, pixels):
    images = faintly_coloured()[..., :side, :side].contiguous()
    model = defended(f"volumizer:{grid},masks=4", Function(brightest), (side, side))
    labels, stands = model(images).argmax(1), torch.ones(60, dtype=torch.bool)
    for places in itertools.combinations(range(side**2), pixels):
        for color in itertools.permutations([0.8, 0.9, 1.0]):
            edited = images.flatten(2).clone()
            edited[..., places] = torch.tensor(color)[:, None]
            stands &= model.join(model.parts(edited.view_as(images))).argmax(1) == labels
    proven = model.certify(images, labels, Pixels(pixels))
    assert not (proven & ~stands).any()
    assert 5 < proven.sum() <= stands.sum() < 60


@pytest.mark.parametrize("side", [1, 2, 3])
def test_no_patch_on_a_small_image_breaks_a_certificate_of_bands(side):
    """The masks hide a patch of 2×2, and the largest patch can turn a band's vote around."""
    generator = torch.Generator().manual_seed(0)
    images = torch.rand(60, 3, 8, 12, generator=generator) / 5 + 0.5
    images[torch.arange(60), torch.arange(60) % 3] += torch.linspace(0, 0.06, 60)[:, None, None]
    model = defended("volumizer:bands=2,masks=3,patch=2x2", Function(brightest), (8, 12))
    labels, stands = model(images).argmax(1), torch.ones(60, dtype=torch.bool)
    for y, x, color in itertools.product(range(9 - side), range(13 - side), itertools.permutations([0.8, 0.9, 1.0])):
        edited = images.clone()
        edited[:, :, y : y + side, x : x + side] = torch.tensor(color)[:, None, None]
        stands &= model.join(model.parts(edited)).argmax(1) == labels
    proven = model.certify(images, labels, Patch(side, (8, 12), ""))
    assert not (proven & ~stands).any()
    assert 20 < 0.7 * stands.sum() < proven.sum() < 60


def test_a_unanimous_vote_withstands_twice_the_pixels():
    images, labels = torch.eye(3)[2].view(1, 3, 1, 1).expand(1, 3, 12, 12), torch.tensor([2])
    threats = [*map(Pixels, (4, 5, 8, 9)), Patch(2, (12, 12), ""), Patch(3, (12, 12), "")]
    plain, masked = (defended(f"volumizer:3,{each}", Function(brightest)) for each in ("vote=knockout", "masks=4"))
    assert plain.certify_each(images, labels, threats)[0].tolist() == [True, False, False, False, True, False]
    assert masked.certify_each(images, labels, threats)[0].tolist() == [True, True, True, False, True, False]


def test_stopping_early_changes_no_verdict():
    partition, threats = masked_grids(grids((12, 12), (3, 3)), 3), [Pixels(1), Pixels(3)]
    rule = MaskedKnockout(partition)
    logits, labels = elections(400, len(partition), 5)
    count = counted(logits, partition, ran := [])
    assert torch.equal(count.winners(rule).argmax(1), rule.winners(logits))
    assert torch.equal(count.certified(rule, labels, threats), rule.proven(logits, labels, partition, threats))
    assert sum(ran) < logits.shape[:2].numel()


def test_standard_breaks_no_certificate_and_most_other_images():
    images, defense = (255 * faintly_coloured()[:20]).byte(), "volumizer:2,masks=4"
    labels = defended(defense, Function(brightest), (6, 6))(images / 255).argmax(1)
    row = clo.evaluate(Function(brightest), (images, labels), "standard", defense=defense, budget=2, queries=60).rows[0]
    assert 0 < row.certified_acc <= row.attack_acc < (1 + row.certified_acc) / 2


@pytest.mark.parametrize(
    "options", ["tiles=2,masks=4", "grid=2,masks=4,patch=2x2", "grid=2,masks=4,vote=runoff", "grid=12,masks=8"]
)
def test_masks_are_refused_where_they_prove_nothing_or_are_too_many(options):
    with pytest.raises(clo.CloBenchError, match=r"masks are for grids|patch is for bands|1,152 slices"):
        defended(f"volumizer:{options}", Function(brightest))(noise(1) / 255)


@pytest.mark.parametrize("threat", [Pixels(1), Patch(2, (6, 12), "")], ids=str)
def test_strided_bands_keep_a_certified_label_when_every_changed_slice_turns(threat):
    model = defended("volumizer:bands=3,stride=2,masks=3,patch=2x2", Function(brightest), (6, 12))
    (logits, labels), side = elections(300, len(model.partition), 3), getattr(threat, "side", 1)
    proven = model.rule.proven(logits, labels, model.partition, [threat])[:, 0]
    assert 30 < proven.sum() < 270
    for y, x, shift in itertools.product(range(7 - side), range(13 - side), (1, 2)):
        marks = torch.zeros(1, 1, 6, 12)
        marks[..., y : y + side, x : x + side] = 1
        changed = (model.partition.cut(marks) != model.partition.cut(0 * marks)).flatten(2).any(2)
        assert torch.equal(model.partition.holding(marks), changed)
        against = (torch.eye(3)[(labels + shift) % 3] - torch.eye(3)[labels])[:, None]
        assert torch.equal(model.rule.winners(torch.where(changed[..., None], against, logits))[proven], labels[proven])


def test_probabilities_are_certified_as_their_logits_are():
    model, threats = defended("volumizer:3,masks=4", Function(brightest)), [Pixels(1), Pixels(3)]
    logits, labels = elections(200, len(model.partition), 5)
    found = [model.rule.proven(each, labels, model.partition, threats) for each in (logits, (9 * logits).softmax(2))]
    assert 50 < found[0].sum() == found[1].sum()


def test_a_model_in_training_mode_is_refused():
    with pytest.raises(clo.CloBenchError, match="training mode"):
        defended("volumizer:3", Function(brightest)).train().certify(noise(1) / 255, torch.tensor([0]), Pixels(1))
