"""Recipes, precision and the training step."""

from pathlib import Path

import pytest
import torch
from toys import noise, tinted

import robustbench_clo as clo
from robustbench_clo.training import schedule
from robustbench_clo.training.settings import choose_settings
from robustbench_clo.training.small_maps import SmallMapsAsProducts


@pytest.mark.usefixtures("_no_plot")
def test_a_diverging_run_stops_and_a_lower_rate_may_follow(monkeypatch):
    monkeypatch.setattr(schedule, "CHECKPOINT_SECONDS", 0)
    with pytest.raises(clo.CloBenchError, match=r"diverged.*--learning-rate"):
        clo.train("mlp", "data", "m", optimizer="sgd", learning_rate=1e3, steps=30)
    assert clo.train("mlp", "data", "m", steps=2).history


def test_the_published_recipes():
    def settings(recipe, shuffled=False):
        return choose_settings(
            recipe, {}, images=800, pixels=1024, batch_norm=False, pretrained=False, shuffled=shuffled
        )

    assert [settings("dissertation").rate(step) for step in (0, 99, 200)] == pytest.approx([0.01, 0.01, 0.01 * 0.94**2])
    assert (settings("hardness").steps, settings("hardness").rate(250)) == (3500, pytest.approx(0.03 / 1.1**2))
    assert settings("hardness", shuffled=True).rate(700) == pytest.approx(0.035 / 1.8)


@pytest.mark.usefixtures("_no_plot")
@pytest.mark.parametrize(("defense", "precision"), [(None, "bfloat16"), ("prosis3d:patch=2", "float32")])
def test_a_cpu_trains_in_fp32_where_a_stride_exceeds_its_map(defense, precision):
    config = clo.train(
        "test_resnet", "data", "m", defense=defense, steps=1, batch_size=4, precision="bfloat16", device="cpu"
    )
    assert config.settings["precision"] == precision


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("size", [(1, 1), (2, 2), (1, 3), (4, 2)])
@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 3, "padding": 1},
        {},
        {"kernel_size": 5, "padding": 2, "groups": 4, "stride": 2, "bias": False},
        {"kernel_size": (3, 7), "padding": (2, 3), "groups": 2, "dilation": (2, 1), "stride": (1, 2)},
    ],
)
def test_products_on_small_maps_equal_the_convolution_and_its_gradients(options, size, layout):
    torch.manual_seed(0)
    layer = torch.nn.Conv2d(4, 8, **options or {"kernel_size": size}).double().to(memory_format=layout)
    maps = torch.randn(3, 4, *size).double().to(memory_format=layout).requires_grad_()
    with SmallMapsAsProducts():
        found = layer(maps)
    expected, inputs = layer(maps), [maps, *layer.parameters()]
    assert "Convolution" not in found.grad_fn.name()
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each.sin().sum(), inputs) for each in (found, expected)))


@pytest.mark.usefixtures("_no_plot")
def test_adam_updates_a_weight_with_gaps_in_memory_like_any_other():
    # Only a factory keeps the gaps, since a module is copied.
    Path("mine.py").write_text(
        "from toys import linear\n"
        "def dense():\n"
        "    return linear(16, 3)\n"
        "def gaps():\n"
        "    model = dense()\n"
        "    model[1].weight.data = model[1].weight.data.repeat_interleave(2, 1)[:, ::2]\n"
        "    return model\n"
    )
    trained = []
    for name in ("dense", "gaps"):
        clo.train(f"mine.py:{name}", tinted(40), name, steps=3, batch_size=8)
        trained.append(clo.load_model("mine.py:dense", name)(noise(4, 16) / 255))
    torch.testing.assert_close(*trained)


@pytest.mark.usefixtures("_no_plot")
def test_the_test_outcomes_are_stored_and_added_to_an_older_folder():
    config = clo.train("mlp", "data", "m", steps=1, learning_rate=1e-6)
    records = clo.evaluate("m", attack="npixel-random", budget=1).records()
    assert config.test_outcomes.tolist() == [record.clean_correct for record in records]
    assert 0 < config.test_accuracy < 1
    Path("m/config.json").write_text(config.model_dump_json(exclude={"test_hits"}))
    assert clo.train("mlp", "data", "m", steps=1, learning_rate=1e-6) == config
