import json
import pickle
from pathlib import Path

import pytest
import timm
import torch
import torchvision
from safetensors.torch import save_file
from torch import nn
from toys import Function, linear, noise, write_folders

import robustbench_clo as clo


@pytest.fixture
def resnet():
    torch.manual_seed(0)
    return timm.create_model("resnet10t", num_classes=7).eval()


def normalised(images):
    return torchvision.transforms.functional.normalize(images, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


@pytest.mark.parametrize("file", ["w.safetensors", "w.pth"])
def test_a_checkpoint_brings_its_head_and_every_weight(file, resnet):
    save_file(resnet.state_dict(), "w.safetensors")
    torch.save({"state_dict": {f"module.{key}": value for key, value in resnet.state_dict().items()}}, "w.pth")
    images = torch.rand(2, 3, 32, 32)
    assert torch.allclose(clo.load_model("resnet10t", file)(images), resnet(normalised(images)), atol=1e-6)


def test_a_checkpoint_that_does_not_fit_is_refused(resnet):
    save_file({key: value for key, value in resnet.state_dict().items() if "layer4" not in key}, "w.safetensors")
    with pytest.raises(clo.CloBenchError, match=r"does not fit resnet10t.*Missing"):
        clo.load_model("resnet10t", "w.safetensors")


class Payload:
    def __reduce__(self):
        return open, ("ran", "w")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("content", [pickle.dumps(Payload()), b"<html>Sign in</html>"], ids=["pickle", "html"])
def test_a_file_that_is_no_checkpoint_is_refused_and_never_run(content, tmp_path):
    (tmp_path / "w.pth").write_bytes(content)
    with pytest.raises(clo.CloBenchError, match="cannot be read"):
        clo.load_model("resnet10t", "w.pth")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("classes", "names"), [(2, ["ant", "bee"]), (0, None)])
def test_a_timm_folder_brings_its_preprocessing_and_classes(classes, names, tmp_path):
    network = timm.create_model("resnet10t", num_classes=classes).eval()
    save_file(network.state_dict(), "model.safetensors")
    settings = {"input_size": [3, 40, 40], "mean": [0.5] * 3, "std": [0.25] * 3, "classifier": "fc"}
    config = {"architecture": "resnet10t", "num_classes": classes, "label_names": names, "pretrained_cfg": settings}
    (tmp_path / "config.json").write_text(json.dumps(config))
    if not classes:
        with pytest.raises(clo.CloBenchError, match="no classifier head"):
            clo.load_model(f"local-dir:{tmp_path}")
        return
    model, images = clo.load_model(f"local-dir:{tmp_path}"), torch.rand(1, 3, 40, 40)
    assert torch.allclose(model(images), network((images - 0.5) / 0.25))
    assert (model.class_names, tuple(model.preprocessing["input_size"])) == (names, (3, 40, 40))


def test_googlenet_equals_torchvisions_own_pipeline(monkeypatch):
    weights = torchvision.models.GoogLeNet_Weights.IMAGENET1K_V1
    torch.manual_seed(0)
    state = torchvision.models.googlenet(init_weights=False).state_dict()
    monkeypatch.setattr(type(weights), "get_state_dict", lambda *args, **kwargs: state)
    photo = noise(1, 300)[0]
    picture = torchvision.transforms.functional.to_pil_image(photo)
    expected = torchvision.models.googlenet(weights=weights).eval()(weights.transforms()(picture)[None])[0]
    report = clo.evaluate("googlenet", (photo[None], [0]), "npixel-random", budget=1, tuned=False)
    assert next(report.records()).clean_scores.tolist() == pytest.approx(expected.tolist(), abs=1e-6)


def test_untrained_and_unknown_names_are_refused():
    untrained = next(name for name in timm.list_models() if not timm.is_model_pretrained(name))
    with pytest.raises(clo.CloBenchError, match="no trained weights"):
        clo.load_model(untrained)
    with pytest.raises(clo.CloBenchError, match="Did you mean resnet50"):
        clo.load_model("resnet50x")


def test_the_users_module_runs_in_eval_mode_and_comes_back_as_it_was(cnn, data):
    model = nn.Sequential(nn.Dropout(0.9), cnn).train()
    before = {key: value.clone() for key, value in model.state_dict().items()}
    with torch.inference_mode():
        assert clo.evaluate(model, data, budget=1, queries=20).rows[0].n_correct == 22
    assert all(module.training and not module._forward_hooks for module in model.modules())
    assert all(torch.equal(value, before[key]) for key, value in model.state_dict().items())
    assert all(parameter.requires_grad and parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Function(lambda logits: logits * torch.nan, linear(12)), "NaN"),
        (Function(lambda logits: logits.argmax(1), linear(12)), "must return scores"),
        (Function(lambda logits: logits - logits.mean(), linear(12)), "across the batch"),
        (linear(8), "failed on images of shape"),
        (nn.Linear, "is a type"),
    ],
)
def test_broken_models(model, message):
    with pytest.raises(clo.CloBenchError, match=message):
        clo.evaluate(model, (noise(2), [0, 0]))


def test_only_imagenet_models_run_without_a_data_set(cnn):
    with pytest.raises(clo.CloBenchError, match="--dataset"):
        clo.evaluate(cnn)


def test_restricting_classes_is_an_option_and_is_recorded():
    model = Function(lambda x: torch.tensor([1.0, 2, 3]).repeat(len(x), 1))
    data = noise(2), [0, 1]
    assert clo.evaluate(model, data, budget=1, queries=5).rows[0].clean_acc == 0
    row = clo.evaluate(model, data, budget=1, queries=5, restrict_classes=True).rows[0]
    assert (row.clean_acc, row.restricted_classes) == (0.5, True)
    assert clo.evaluate(model, data, budget=1, queries=5, restrict_classes=True, limit=1).rows[0].n == 1
    with pytest.raises(clo.CloBenchError, match="none of the classes"):
        clo.evaluate(model, data, restrict_classes=True, target=2)


def test_a_transformer_checkpoint_of_another_size():
    network = timm.create_model("test_vit", num_classes=3, img_size=32).eval()
    save_file(network.state_dict(), "w.safetensors")
    report = clo.evaluate("test_vit", (noise(2, 32), [0, 1]), checkpoint="w.safetensors", size=32, budget=1, queries=2)
    expected = network(noise(2, 32) / 127.5 - 1)[0]
    assert next(report.records()).clean_scores.tolist() == pytest.approx(expected.tolist(), abs=1e-5)


def timm_folder(architecture, classes, settings=None, **config):
    network = timm.create_model(architecture, num_classes=classes)
    save_file(network.state_dict(), "model.safetensors")
    settings = timm.get_pretrained_cfg(architecture).to_dict(remove_source=True) | (settings or {})
    config |= {"architecture": architecture, "num_classes": classes, "pretrained_cfg": settings}
    Path("config.json").write_text(json.dumps(config))
    return "local-dir:."


BLIND = {"attack": "npixel-random", "budget": 1, "tuned": False}


def test_size_reaches_a_vision_transformer():
    report = clo.evaluate(timm_folder("test_vit", 2), (noise(2, 200), [0, 1]), size=64, out="runs", **BLIND)
    assert report.manifests[0].framing.size == (64, 64)
    assert not clo.verify("runs", "local-dir:.", (noise(2, 200), [0, 1]))[0].problems


@pytest.mark.parametrize(
    ("options", "side", "crop"), [({}, 40, 0.9), ({"test_size": True}, 56, 1.0), ({"crop": 0.5}, 40, 0.5)]
)
def test_timms_test_size_and_crop(options, side, crop):
    sizes = {"input_size": [3, 40, 40], "crop_pct": 0.9, "test_input_size": [3, 56, 56], "test_crop_pct": 1.0}
    report = clo.evaluate(timm_folder("resnet10t", 2, sizes), (noise(2, 200), [0, 1]), **BLIND, **options)
    assert (report.manifests[0].framing.size[0], report.manifests[0].framing.crop["crop_pct"]) == (side, crop)


def test_an_image_text_tower_is_no_classifier(monkeypatch):
    tower = timm.create_model("test_vit", num_classes=512)
    monkeypatch.setattr(timm, "create_model", lambda *names, **options: tower)
    with pytest.raises(clo.CloBenchError, match="no classifier head"):
        clo.load_model("vit_base_patch32_clip_224.openai")


def test_label_descriptions_name_the_classes(tmp_path):
    names = {"label_names": ["c1", "c2"], "label_descriptions": {"c1": "bee", "c2": "ant"}}
    data = write_folders(tmp_path / "insects", noise(2, 32), ["ant", "bee"])
    report = clo.evaluate(timm_folder("resnet10t", 2, **names), data, size=32, **BLIND)
    assert [record.label for record in report.records()] == [1, 0]


def test_a_checkpoint_from_before_torch_1_6_is_explained():
    Path("old.pth").write_bytes(pickle.dumps(torch.serialization.MAGIC_NUMBER, 2) + pickle.dumps(1001, 2))
    with pytest.raises(clo.CloBenchError, match=r"before torch 1\.6.*save it again"):
        clo.load_model("resnet10t", "old.pth")
