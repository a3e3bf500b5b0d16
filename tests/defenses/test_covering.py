"""Covering masks against brute force: the design, the label, and every edit of small images."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from toys import Function, defended, noise

import robustbench_clo as clo
from robustbench_clo.core.threats import Patch, Pixels
from robustbench_clo.slicing.coverings import USUAL, Covering
from robustbench_clo.slicing.interpolation import interpolated

SMALL = [Covering(1, 1, 2), Covering(1, 1, 3), Covering(1, 1, 5), Covering(2, 1, 2), Covering(2, 2, 3)]
IN_PARTS = [Covering(3, 2, 2), Covering(3, 4, 2), Covering(2, 3, 3), Covering(1, 4, 2)]


def brightest(images):
    """Any one pixel that is shown can choose the class."""
    return images.amax((2, 3))


def spec(design):
    return f"covering:pixels={design.pixels},parts={design.parts},order={design.order}"


@pytest.mark.parametrize("design", SMALL + IN_PARTS, ids=spec)
def test_any_2n_groups_lie_under_one_mask(design):
    assert design.shown.shape == (design.masks, design.groups)
    every = torch.tensor([*itertools.combinations(range(design.groups), 2 * design.pixels)])
    assert (~design.shown[:, every].any(2)).any(0).all()


@pytest.mark.parametrize("pixels", USUAL)
def test_the_usual_designs_hide_random_pixels_and_leave_their_share(pixels):
    design = Covering(pixels, *USUAL[pixels])
    shown = design.shown[:, design.layout((120, 120))].flatten(1)
    edits = torch.randint(120**2, (20_000, 2 * pixels), generator=torch.Generator().manual_seed(0))
    assert design.is_affordable
    assert (~shown[:, edits].any(2)).any(0).all()
    assert torch.allclose(shown.float().mean(1), torch.tensor((1 - 1 / design.order) / design.parts))


def test_interpolation_ignores_hidden_pixels_and_restores_a_ramp():
    design = Covering(2, 1, 2)
    known = design.shown[:, None, design.layout((24, 24))]
    ramp = (torch.arange(24)[:, None] / 60 + torch.arange(24) / 40).expand(len(known), 3, -1, -1)
    filled = interpolated(ramp, known)
    assert torch.equal(filled, interpolated(torch.where(known, ramp, noise(len(known), 24) / 255), known))
    assert torch.equal(torch.where(known, ramp, filled), filled)
    assert (filled - ramp)[..., 4:-4, 4:-4].abs().max() < 0.005


@pytest.mark.parametrize("design", [Covering(1, 1, 3), Covering(2, 1, 2), Covering(3, 2, 2)], ids=spec)
def test_no_votes_of_the_masks_that_show_an_edit_change_a_unanimous_label(design):
    model, generator = defended(spec(design), Function(brightest)), torch.Generator().manual_seed(0)
    edits = torch.tensor([*itertools.combinations_with_replacement(range(design.groups), design.pixels)])
    taken = design.shown.T[edits].any(1)
    for label, rivals in ((0, [10]), (5, [4]), (10, range(11)), (6, [6, 6, 7])):
        forged = torch.tensor(rivals)[torch.randint(len(rivals), taken.shape, generator=generator)]
        logits = torch.where(taken[..., None], 50.0 * F.one_hot(forged, 11), F.one_hot(torch.tensor(label), 11))
        assert model._scores(logits).argmax(1).eq(label).all()


def test_the_label_equals_a_plain_search_over_guesses():
    design, generator = Covering(2, 2, 2), torch.Generator().manual_seed(0)
    logits = (torch.randn(300, design.masks, 5, generator=generator) + torch.randn(300, 1, 5, generator=generator)) / 9
    logits[:, :2] = 9 * torch.randn(300, 2, 5, generator=generator)  # so that the mean can differ from the votes
    expected, overruled = [], 0
    for each in logits:
        guesses = itertools.combinations(range(design.groups), 2)
        votes = (set(each[~design.shown[:, guess].any(1)].argmax(1).tolist()) for guess in guesses)
        agreed, means = {min(found) for found in votes if len(found) == 1}, each.softmax(1).mean(0)
        expected.append(max(agreed or range(5), key=means.__getitem__))
        overruled += expected[-1] != means.argmax()
    assert defended(spec(design), Function(brightest))._scores(logits).argmax(1).tolist() == expected
    assert overruled > 5


@pytest.mark.parametrize("design", [Covering(1, 1, 3), Covering(2, 2, 2)], ids=spec)
def test_no_edit_of_a_small_image_breaks_a_certificate(design):
    images = torch.rand(12, 3, 4, 4, generator=torch.Generator().manual_seed(0)) / 4
    images[torch.arange(12), torch.arange(12) % 3] += torch.linspace(0, 0.25, 12)[:, None, None]
    model = defended(spec(design), Function(brightest), (4, 4))
    labels, stands = model(images).argmax(1), torch.ones(12, dtype=torch.bool)
    for places, color in itertools.product(itertools.combinations(range(16), design.pixels), torch.eye(3)):
        edited = images.flatten(2).index_copy(2, torch.tensor(places), color[:, None].expand(12, -1, len(places)))
        stands &= model(edited.view_as(images)).argmax(1) == labels
    proven = model.certify(images, labels, Pixels(design.pixels))
    assert not (proven & ~stands).any()
    assert 3 < proven.sum() <= stands.sum() < 12
    assert torch.equal(model.certify(images, labels, Patch(1, (4, 4), "")), proven)
    assert not any(model.certify(images, labels, each).any() for each in (Pixels(3), Patch(2, (4, 4), "")))


def tinted():
    labels, images = torch.arange(6) % 3, noise(6) // 8
    images[torch.arange(6), labels] += 100
    return images, labels


def test_standard_breaks_the_bare_model_and_nothing_that_is_certified():
    options = {"attack": "standard", "budget": 2, "queries": 40}
    assert clo.evaluate(Function(brightest), tinted(), **options).rows[0].attack_acc < 0.2
    row = clo.evaluate(Function(brightest), tinted(), defense="covering:2", **options).rows[0]
    assert (row.certified_acc, row.attack_acc, row.flags) == (1, 1, ())


def test_the_classes_are_restricted_before_the_masks_vote():
    wider = Function(lambda images: F.pad(brightest(images), (0, 1), value=9.0))
    assert clo.certify(wider, tinted(), defense="covering", restrict_classes=True).rows[0].certified_acc == 1


@pytest.mark.parametrize(
    ("options", "message"), [("order=4", "2, 3, 5 or 7"), ("pixels=4,parts=1", "510 masks"), ("pixels=6", "pixels")]
)
def test_impossible_designs_are_refused(options, message):
    with pytest.raises(clo.CloBenchError, match=message):
        defended(f"covering:{options}", Function(brightest))


def test_certify_fits_the_masks_to_the_budget_and_evaluate_names_their_limit():
    report = clo.certify(Function(brightest), tinted(), defense="covering", budget="1,2")
    assert (report.defense, report.rows[1].certified_acc) == ("covering:pixels=2", 1)
    report = clo.evaluate(Function(brightest), tinted(), defense="covering", budget=2, queries=1)
    assert any("no more than 1 pixel." in note for note in report.notes)


def test_a_network_that_mixes_only_later_images_gets_no_certificate():
    images, labels = tinted()
    images[3:] += 120

    def leaky(images):
        return brightest(images) + images.mean() * (images.amin((1, 2, 3)) > 0.4)[:, None]

    with pytest.raises(clo.CloBenchError, match="influence each other"):
        clo.certify(Function(leaky), (images, labels), defense="covering")


def test_the_fill_is_finite_in_float16():
    design = Covering(5, 3, 2)
    known = design.shown[:, None, design.layout((32, 32))]
    with torch.autocast("cpu", torch.float16):
        assert interpolated(noise(len(known), 32) / 255, known).isfinite().all()
