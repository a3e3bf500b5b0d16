"""Transfer, universal patches and stickers, and the worst case of several attacks."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch import nn
from toys import (
    CPU,
    Function,
    Scripted,
    broken,
    linear,
    noise,
    picture,
    sealed,
    small_cnn,
    write_folders,
    write_parquet,
)

import robustbench_clo as clo
from robustbench_clo.attacks.patch_universal import UniversalPatch, _windows
from robustbench_clo.attacks.shared.placing import Placing
from robustbench_clo.core.threats import Patch
from robustbench_clo.data.labels import Vocabulary
from robustbench_clo.models.wrappers import Normalized
from robustbench_clo.runtime.engine import Engine
from robustbench_clo.search.protocols import PatchTraining

UNIVERSAL = {"attack": "patch-universal:steps=60", "budget": "6x6", "target": 2}


def edits(report):
    return [(record.positions, record.colors) for record in report.records()]


def test_a_transfer_learns_nothing_from_the_scored_model(cnn, data):
    options = {"budget": "2,4", "queries": 30, "tuned": False}
    own, other = (clo.evaluate(model, data, source=cnn, **options) for model in (cnn, small_cnn(1)))
    assert edits(own) == edits(other)
    assert {record.passes for record in own.records()} == {30}  # it goes on past its first success
    assert (other.rows[0].setting, other.rows[0].source) == ("non-adaptive", "Sequential")
    assert own.rows[1].beta < 0.3
    for record in other.records():
        logits = small_cnn(1)(record.paint(data[0][record.index] / 255)[None])[0]
        assert logits.tolist() == pytest.approx(record.attacked_scores, abs=1e-4)
    assert edits(clo.evaluate(cnn, data, source=cnn, **options | {"budget": 4})) == edits(own)[24:]


def test_a_transfer_from_the_undefended_model_flatters_a_defense(cnn, data):
    class Clip:
        version = 1

        def wrap(self, classifier):
            return nn.Sequential(Function(lambda x: torch.where((x == 0) | (x == 1), 0.5, x)), classifier)

    options = {"defense": Clip(), "budget": "4x4", "queries": 100, "out": "out"}
    blind, adaptive = (clo.evaluate(cnn, data, source=source, **options).rows[0] for source in ("undefended", None))
    assert (adaptive.setting, adaptive.source) == ("adaptive", None)
    assert adaptive.attack_acc < blind.attack_acc


def test_a_defense_that_works_in_place_changes_neither_the_source_nor_the_users_model(cnn, data):
    class Hook:
        version = 1

        def wrap(self, classifier):
            classifier.register_forward_pre_hook(lambda module, inputs: inputs[0].flip(3))
            return classifier

    options = {"budget": 2, "queries": 12, "tuned": False}
    assert edits(clo.evaluate(cnn, data, defense=Hook(), source="undefended", **options)) == edits(
        clo.evaluate(cnn, data, source=cnn, **options)
    )
    assert not cnn._forward_pre_hooks


def test_a_source_gets_small_images_at_their_own_size_and_is_checked(cnn, data):
    large = Normalized(small_cnn(), "large", {"mean": [0], "std": [1], "input_size": (3, 48, 48)}, None)
    assert not any(
        "source" in flag for flag in clo.evaluate(large, data, source=cnn, budget=1, queries=3).rows[0].flags
    )
    report = clo.evaluate(cnn, data, source=Function(lambda logits: -logits, small_cnn()), budget=1, queries=3)
    assert report.rows[0].flags == ("source-chance",)
    assert any("The source's clean accuracy" in note for note in report.notes)


def test_another_source_never_reuses_records(cnn, data):
    first, second = (clo.evaluate(cnn, data, source=small_cnn(seed), budget=2, queries=9, out="out") for seed in (1, 2))
    assert edits(first) != edits(second)


def test_a_source_needs_the_same_classes(cnn, data):
    with pytest.raises(clo.CloBenchError, match="5 classes"):
        clo.evaluate(cnn, data, source=small_cnn(classes=5))
    other = small_cnn()
    cnn.class_names, other.class_names = "abcd", "abdc"
    with pytest.raises(clo.CloBenchError, match="other classes"):
        clo.evaluate(cnn, data, source=other)


def test_the_worst_case_is_per_image(cnn, data):
    report = clo.evaluate(cnn, data, ["sparse-rs", "npixel-de:population=3"], budget="2,4", queries=6)
    for budget, row in zip((2, 4), report.rows[4:], strict=True):
        each = [broken(report, budget, attack) for attack in ("sparse-rs", "npixel-de:population=3")]
        assert each[0] - each[1]
        assert each[1] - each[0]
        assert broken(report, budget, "worst-case") == each[0] | each[1]
        assert (row.attack, row.n_robust, row.queries) == ("worst-case", 22 - len(each[0] | each[1]), 12)


def test_a_universal_patch_reaches_its_target_and_works_as_a_sticker(cnn, data):
    others = noise(64, seed=7), [0] * 64
    row = clo.evaluate(cnn, data, **UNIVERSAL, train_data=others, out="out").rows[0]
    assert (row.setting, row.passes <= 24, Image.open(row.patch_file).size) == ("non-adaptive", True, (6, 6))
    assert row.target_success >= 0.5
    again = clo.evaluate(cnn, data, f"sticker:{row.patch_file}", budget="6x6", target=2).rows[0]
    assert again.target_success == row.target_success


def test_a_patch_is_trained_once_for_all_models_that_it_is_tried_on(cnn, data):
    options = {**UNIVERSAL, "limit": 12, "source": cnn, "out": "out"}
    file = Path(clo.evaluate(small_cnn(1), data, **options).rows[0].patch_file)
    written = file.stat().st_mtime_ns
    assert clo.evaluate(sealed(small_cnn(2)), data, **options).rows[0].patch_file == str(file)
    assert file.stat().st_mtime_ns == written


def training_images(*arguments, **options):
    attack, seen = Scripted(lambda arena: None), []
    attack.train_patch = lambda training: seen.append(training.images) or torch.ones(4, 2, 2)
    clo.evaluate(*arguments, attack, budget="2x2", **options)
    return seen[0]


def same_images(first, second):
    return sorted(first.flatten(1).tolist()) == sorted(second.flatten(1).tolist())


def test_training_images_are_drawn_from_all_of_a_sorted_set(cnn, data, monkeypatch):
    monkeypatch.setattr("robustbench_clo.evaluation.patch_store.MAX_IMAGES", 40)
    ramp = torch.arange(200, dtype=torch.uint8).view(-1, 1, 1, 1).expand(-1, 3, 12, 12)
    drawn = training_images(cnn, data, train_data=(ramp, torch.arange(200) // 50))[:, 0, 0, 0]
    assert (len(drawn), set((drawn[:20] // 50).tolist())) == (40, {0, 1, 2, 3})


def test_training_images_need_no_class_folders(cnn, data, tmp_path):
    write_folders(tmp_path, noise(3, seed=9), ["flat"] * 3)
    assert same_images(training_images(cnn, data, train_data="flat"), noise(3, seed=9))


def test_training_never_sees_a_scored_image(cnn, data, tmp_path):
    assert same_images(training_images(cnn, data, limit=10), data[0][10:])
    overlapping = torch.cat([data[0], noise(3, seed=9)]), [0] * 27
    assert same_images(training_images(cnn, data, train_data=overlapping), noise(3, seed=9))
    write_parquet(tmp_path / "set/test.parquet", data[0], data[1].tolist())
    write_parquet(tmp_path / "set/train.parquet", noise(5, seed=8), [0] * 5)
    assert same_images(training_images(cnn, "set", limit=10), noise(5, seed=8))
    assert same_images(training_images(cnn, "set", split="train", limit=2), noise(5, seed=8)[2:])


@pytest.mark.parametrize(
    ("preset", "index"), [("toaster", 859), ("goldfish", 1), ("school bus", 779), ("lipstick", 629), ("pineapple", 953)]
)
def test_presets(preset, index):
    assert Vocabulary(None, 1000).index_of(UniversalPatch(preset).target) == index


def test_crops_are_used_only_where_the_model_sees_them_at_their_own_scale():
    def windows(model):
        images = F.interpolate(noise(8, 16).float(), 128, mode="bilinear").byte()
        generator = torch.Generator().manual_seed(0)
        return set(
            _windows(PatchTraining(images, Patch(20, (128, 128), ""), 0, generator, None, Engine(model, CPU, 8)), 40)
        )

    edges = nn.Sequential(Function(lambda x: x.diff().abs()), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    assert windows(edges) == {(64, 64), (96, 96), (128, 128)}
    assert windows(nn.Sequential(nn.Upsample(128, mode="bilinear"), edges)) == windows(linear(128)) == {(128, 128)}


@given(st.floats(0, 180), st.floats(0.1, 1), st.integers(0, 99))
def test_turning_shrinks_a_picture_to_fit_and_cuts_nothing_off(rotation, scale, seed):
    posed = Placing(rotation, scale).pose(torch.ones(1, 4, 64, 64), torch.Generator().manual_seed(seed))
    turn, shrink = torch.rand(2, generator=torch.Generator().manual_seed(seed))
    angle = torch.deg2rad(rotation * (2 * turn - 1))
    side = (1 - (1 - scale) * shrink) / (angle.cos().abs() + angle.sin().abs())
    assert posed[0, 3].mean().item() == pytest.approx(side.item() ** 2, abs=0.03)


def test_a_sticker_is_pasted_exactly_and_keeps_its_transparency(cnn, data):
    colors = noise(1, 4, seed=4)[0]
    alpha = torch.full((1, 4, 4), 255, dtype=torch.uint8)
    alpha[0, 3] = 0
    picture(torch.cat([colors, alpha])).save("A.PNG")
    for record in clo.evaluate(cnn, data, "sticker:.", budget="4x4").records():
        if record.clean_correct:
            y, x = divmod(record.positions[0], 12)
            expected = data[0][record.index].clone()
            expected[:, y : y + 3, x : x + 4] = colors[:, :3]
            assert torch.equal(record.paint(data[0][record.index]), expected)


def test_a_changed_sticker_never_reuses_records(cnn, data):
    def run(color):
        Image.new("RGB", (9, 5), color).save("sticker.png")
        return edits(clo.evaluate(cnn, data, "sticker:sticker.png", budget="4x4", out="out"))

    assert run("red") != run("blue")
