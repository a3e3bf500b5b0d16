"""Curricula inside a training run."""

import re
from pathlib import Path

import pytest
import torch
from toys import tinted
from training_runs import weights

import robustbench_clo as clo
from robustbench_clo.curricula.specs import CurriculumSpec

TESTS = Path(__file__).parents[1]


@pytest.mark.usefixtures("_no_plot")
def test_the_controllers_verdicts_and_its_rollback():
    def trained(curriculum):
        config = clo.train("small-cnn", "data", curriculum, curriculum=curriculum, steps=6, batch_size=16)
        return [(check.step, check.measure, check.verdict) for check in config.checks], weights(curriculum), config

    content = trained("mi:checks=2,span=2,tolerance=99")
    assert content[:2] == ([(0, "mi", "continue"), (3, "mi", "continue")], trained("mi:checks=0")[1])
    unfit = trained("mi:span=2,tolerance=-0.99,backups=l1+kl")
    assert unfit[:2] == ([(0, "mi", "rerun"), (0, "l1", "rerun"), (0, "kl", "terminate")], trained("none")[1])
    worse, _, better = sorted(unfit[2].checks, key=lambda check: -check.omega)
    between = (worse.omega + better.omega) / 2 - 1
    saved = trained(f"{worse.measure}:checks=1,span=2,tolerance={between:.9f},backups={better.measure}")
    assert saved[0] == [(0, worse.measure, "rerun"), (0, better.measure, "continue")]
    assert saved[1] == trained(f"{better.measure}:checks=0")[1] != trained("none")[1]


def test_pacing_reaches_all_images_within_any_budget():
    images, labels = tinted(300)
    samplers = [
        CurriculumSpec.parse("random").sampler(images, labels, 10, steps, 0, "cpu", None) for steps in (70, 3500)
    ]
    assert (
        [samplers[0].available(step) for step in (0, 11, 12)]
        == [samplers[1].available(step) for step in (0, 599, 600)]
        == [12, 298, 300]
    )


def test_the_documented_loop_runs():
    images, labels = tinted(256)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(768, 3))
    names = {"images": images, "labels": labels, "model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.02)}
    exec(re.search(r"```python\n(.*?)```", (TESTS.parent / "docs/curricula.md").read_text(), re.DOTALL)[1], names)
    assert (model(images / 255).argmax(1) == labels).float().mean() > 0.9
