"""torchvision's and transformers' classifiers, compared with those libraries' own pipelines."""

import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import torchvision
import transformers
from torchvision.transforms.functional import to_pil_image

import robustbench_clo as clo

BLIND = {"attack": "npixel-random", "budget": 1, "queries": 1, "tuned": False}
PHOTO = (F.interpolate(torch.rand(1, 3, 9, 9), (150, 200), mode="bilinear") * 255).byte()


def test_torchvision_by_name(monkeypatch):
    weights = torchvision.models.SqueezeNet1_1_Weights.DEFAULT
    state = torchvision.models.squeezenet1_1().state_dict()
    monkeypatch.setattr(type(weights), "get_state_dict", lambda *args, **kwargs: state)
    expected = torchvision.models.squeezenet1_1(weights=weights).eval()(
        weights.transforms()(to_pil_image(PHOTO[0]))[None]
    )
    report = clo.evaluate("torchvision:squeezenet1_1", (PHOTO, [0]), **BLIND)
    assert next(report.records()).clean_scores.tolist() == pytest.approx(expected[0].tolist(), abs=1e-5)
    assert report.manifests[0].model == "torchvision:squeezenet1_1.IMAGENET1K_V1"
    with pytest.raises(clo.CloBenchError, match="Did you mean torchvision:resnet50"):
        clo.load_model("torchvision:resnet5O")


def test_a_torchvision_checkpoint():
    network, images = torchvision.models.squeezenet1_1(num_classes=3).eval(), torch.rand(2, 3, 32, 32)
    torch.save(network.state_dict(), "w.pt")
    assert torch.allclose(clo.load_model("torchvision:squeezenet1_1", "w.pt", mean=0, std=1)(images), network(images))


def saved(processor, kind=transformers.ResNetForImageClassification):
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], id2label={0: "bee", 1: "ant"})
    model = kind(config).eval()
    model.save_pretrained("saved")
    processor.save_pretrained("saved")
    return model


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ConvNext", {"size": {"shortest_edge": 40}}),
        ("ViT", {"size": {"height": 40, "width": 40}}),
        ("DeiT", {"size": {"height": 50, "width": 50}, "crop_size": {"height": 40, "width": 40}}),
        ("MobileViT", {"size": {"shortest_edge": 48}, "crop_size": {"height": 40, "width": 40}}),
    ],
)
def test_transformers_with_its_own_processor_and_labels(kind, settings):
    processor = getattr(transformers, f"{kind}ImageProcessor")(**settings)
    expected = saved(processor)(**processor(to_pil_image(PHOTO[0]), return_tensors="pt")).logits[0]
    report = clo.evaluate("saved", (PHOTO, [0]), out="runs", **BLIND)
    assert next(report.records()).clean_scores.tolist() == pytest.approx(expected.tolist(), abs=2e-4)
    assert not clo.verify("runs", dataset=(PHOTO, [0]))[0].problems
    assert clo.load_model("transformers:saved").class_names == ["bee", "ant"]


def test_a_backbone_without_a_head_is_refused():
    saved(transformers.ViTImageProcessor(), transformers.ResNetModel)
    with pytest.raises(clo.CloBenchError, match="no weights for classifier"):
        clo.load_model("saved")


def test_code_in_a_transformers_folder_never_runs():
    Path("own.py").write_text("open('ran', 'w')")
    Path("config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    with pytest.raises(clo.CloBenchError, match="code of its own"):
        clo.load_model("transformers:.")
    assert not Path("ran").exists()
