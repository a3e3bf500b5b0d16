"""A study's intervals and verdicts, and its test of convergence."""

import math
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import binomtest, ttest_1samp
from toys import tinted, write_parquet

import robustbench_clo as clo
from robustbench_clo.models.folder import HistoryPoint, ModelConfig, read_config
from robustbench_clo.studies import api
from robustbench_clo.studies.convergence import too_weak
from robustbench_clo.studies.definition import Contrast
from robustbench_clo.studies.effects import effects
from robustbench_clo.studies.measuring import Measurement
from robustbench_clo.studies.summary import sentences

SMALL = "no effect larger than 2 points"


def first_of(images, *counts):
    """For each seed, outcomes in which that many of the first images are correct."""
    return np.arange(images) < np.array(counts)[:, None]


def measured(arm, outcomes, images="same", **fields):
    return {
        Measurement(arm, seed, "score", row.mean(), len(row), images=images, **fields): row
        for seed, row in enumerate(outcomes)
    }


def effect_of(first, second, unconverged=(), **fields):
    both = measured("a", first) | measured("b", second, **fields)
    return next(effects([Contrast(name="gain", weights={"a": 1, "b": -1})], both, unconverged))


def test_an_interval_joins_scipys_over_seeds_and_over_images():
    first, second = first_of(1000, 550, 730, 660), first_of(1000, 500, 680, 605)
    gains, effect = first.astype(float) - second, effect_of(first, second)
    radii = [ttest_1samp(gains.mean(axis), 0).confidence_interval().high - gains.mean() for axis in (0, 1)]
    radius = math.hypot(*radii, binomtest(0, 1000).proportion_ci(method="wilson").high)
    assert (effect.low, effect.high) == pytest.approx((gains.mean() - radius, gains.mean() + radius))
    assert (effect.verdict, effect_of(second, first).verdict) == ("higher", "lower")
    assert list(sentences([effect])) == ["Distinguishable from noise: gain on score (+5.2 points)."]
    assert effect_of(first, second[::-1]).verdict == "within noise"


def test_equal_seeds_leave_the_uncertainty_of_the_images():
    assert effect_of(first_of(100, 53, 53, 53), first_of(100, 50, 50, 50)).verdict == "within noise"
    nothing = effect_of(first_of(100, 0, 0, 0), first_of(100, 0, 0, 0))
    assert nothing.high == -nothing.low == pytest.approx(binomtest(0, 100).proportion_ci(method="wilson").high)
    assert (nothing.verdict, nothing.reason) == ("within noise", "every arm is at zero")


def test_a_small_effect_gets_its_verdict_only_if_the_same_images_are_correct():
    first, second = first_of(1000, 501, 500, 502), first_of(1000, 500, 501, 501)
    paired = effect_of(first, second)
    assert (paired.verdict, effect_of(first, second[:, ::-1]).verdict) == (SMALL, "within noise")
    assert list(sentences([paired]))[-1] == "No effect larger than 2 points: gain on score."


@pytest.mark.parametrize(("by_seed", "by_image"), [(0, 0), (0.5, 0), (0, 2), (0.2, 1)])
def test_intervals_cover_a_true_effect_of_zero(by_seed, by_image):
    random = np.random.default_rng(0)

    def arm():
        skill = by_seed * random.normal(size=(3, 1)) + by_image * random.normal(size=200)
        return skill + random.normal(size=(3, 200)) > 0

    found = [effect_of(arm(), arm()) for _ in range(300)]
    assert np.mean([each.low <= 0 <= each.high for each in found]) > 0.93


def test_a_verdict_needs_seeds_convergence_and_equal_images():
    first, second = first_of(1000, 900, 900), first_of(1000, 100, 100)
    doubtful = (
        effect_of(first[:1], second[:1]),
        effect_of(first, second, ["b"]),
        effect_of(first, second, images="other"),
        effect_of(first, second, is_source=True),
    )
    assert (effect_of(first, second).verdict, {each.verdict for each in doubtful}) == ("higher", {"no verdict"})


def test_a_contrast_spans_data_sets_only_as_differences_within_each():
    both = measured("a", first_of(1000, 520, 530, 540)) | measured("b", first_of(1000, 500, 500, 500))
    both |= measured("c", first_of(500, 420, 420, 415), "other") | measured("d", first_of(500, 400, 400, 400), "other")
    weights = (0.5, -0.5, 0.5, -0.5), (0.5, 0.5, -0.5, -0.5)
    contrasts = [Contrast(name="", weights=dict(zip("abcd", each, strict=True))) for each in weights]
    within, across = effects(contrasts, both, ())
    assert (within.mean, within.verdict, across.verdict) == (pytest.approx(0.1 / 3), "higher", "no verdict")


@pytest.mark.parametrize(
    ("accuracy", "steps", "images", "doubt"),
    [(0.7, 100, 500, ""), (0.1, 100, 500, "guessing"), (0.9, 20, 500, "epoch"), (0.9, 100, 49, "validation images")],
)
def test_runs_that_are_too_weak_to_have_converged(accuracy, steps, images, doubt):
    sizes = {"images": {"training": 500, "validation": images}, "settings": {"batch_size": 10, "steps": steps}}
    history = [HistoryPoint.model_construct(validation_accuracy=accuracy)]
    found = too_weak([ModelConfig.model_construct(history=history, majority=0.1, **sizes)])
    assert (doubt in found, bool(found)) == (True, bool(doubt))


def test_an_arm_whose_curve_flattens_only_as_its_rate_falls_has_not_converged(monkeypatch):
    monkeypatch.setattr("robustbench_clo.training.folders.history_figure", lambda *_: b"")
    monkeypatch.setattr(api, "_write", lambda *_: None)
    for split, count in (("train", 300), ("test", 210)):
        images, labels = tinted(count, count, side=4)
        write_parquet(Path(f"data/{split}.parquet"), images, labels.tolist(), "rgb", group=300)
    findings = clo.study(
        {
            "seeds": 2,
            "defaults": {"model": "mlp", "dataset": "data", "train": {"steps": 20, "validation": 0.4}},
            "arm": [
                {"name": "done"},
                {"name": "longer", "train": {"steps": 40}},
                {"name": "slow", "train": {"learning_rate": 2e-5}},
            ],
        }
    )
    configs = [read_config(folder) for folder in Path("runs/trained").iterdir()]
    assert sorted(each.settings["steps"] for each in configs) == [10, 10, 20, 20, 20, 20, 40, 40]
    slow = [each.history for each in configs if each.settings["learning_rate"] == 2e-5 and len(each.history) == 20]
    assert abs(np.mean([each[-1].validation_accuracy - each[-3].validation_accuracy for each in slow])) <= 0.02
    converged = [row[-1].text for row in findings.tables[1].rows]
    assert (converged[:2], "half the steps" in converged[2]) == (["yes", "yes"], True)
    clean = findings.effects_frame().query("metric == 'clean accuracy'")
    assert clean.verdict.tolist() == [SMALL, "no verdict"]
