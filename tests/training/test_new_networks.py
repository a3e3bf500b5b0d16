"""The stem, the head and the weights with which a network starts."""

import pytest
import torch
from toys import noise

import robustbench_clo as clo
from robustbench_clo.data.catalog import open_image_set
from robustbench_clo.models.architectures import build_network
from robustbench_clo.plugins.chains import Chain
from robustbench_clo.training.new_network import new_network_for


@pytest.mark.usefixtures("_no_plot")
@pytest.mark.parametrize(
    ("defense", "sides"), [(None, (160, None)), ("prosis2d", (16, (160, 160))), ("volumizer:2", (16, (8, 8)))]
)
def test_fine_tuning_starts_from_the_weights_and_upscales_inside_a_defense(defense, sides, monkeypatch):
    import timm

    create, published = timm.create_model, timm.create_model("test_resnet")

    def offline(name, pretrained, **options):
        network = create(name, **options)
        if pretrained:
            network.conv1.load_state_dict(published.conv1.state_dict())
        return network

    monkeypatch.setattr(timm, "create_model", offline)
    config = clo.train("test_resnet", "data", "m", defense=defense, pretrained=True, steps=2, batch_size=4)
    assert (config.architecture, config.small_stem, config.settings["optimizer"]) == (
        "test_resnet.r160_in1k",
        False,
        "adam",
    )
    assert (config.preprocessing["input_size"][1], config.network_size) == sides
    assert torch.allclose(next(clo.load_model("m").parameters()), published.conv1[0].weight, atol=3e-3)
    assert clo.evaluate("m", budget=1, queries=1).rows[0].clean_acc == config.test_accuracy


@pytest.mark.parametrize(("name", "cells"), [("resnet18", 16), ("efficientnet_b0", 4), ("vit_tiny_patch16_224", 65)])
def test_the_stem_suits_small_images(name, cells):
    start = new_network_for(name, False, None, open_image_set("shapes"), Chain())
    features = start.build(noise(2, 32)).network.forward_features(torch.zeros(2, 3, 32, 32))
    assert (start.size, features[0, 0].numel() if features.ndim == 4 else features.shape[1]) == ((32, 32), cells)


@pytest.mark.parametrize("name", ["efficientnet_b0", "test_resnet"])
def test_a_new_head_has_the_size_that_torch_gives_a_dense_layer(name):
    head = build_network(name, 10, (8, 8), small_stem=True).get_classifier()
    assert head.weight.std().item() == pytest.approx(torch.nn.Linear(head.in_features, 10).weight.std().item(), rel=0.1)
