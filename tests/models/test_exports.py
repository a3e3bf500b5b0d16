"""ONNX files and exported programs, compared with the modules that they were exported from."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import timm
import torch
from onnx.reference import ReferenceEvaluator
from torch import nn
from toys import CPU, Function, Wrapped, noise, small_cnn, write_folders

import robustbench_clo as clo
from robustbench_clo.models import extras
from robustbench_clo.runtime.engine import Engine
from robustbench_clo.search.probing import probe_layer_of

pytestmark = pytest.mark.filterwarnings("ignore")
FREE = torch.export.Dim.DYNAMIC


def export(network, example, file="model.pt2", free=None):
    program = torch.export.export(network.eval(), (example,), dynamic_shapes=free and (dict.fromkeys(free, FREE),))
    if file.endswith("onnx"):
        torch.onnx.export(program, f=file, verbose=False)
    else:
        torch.export.save(program, file)
    return file


def assert_alike(loaded, network, side=12):
    for count in (1, 7):
        images = torch.rand(count, 3, side, side, requires_grad=True)
        found, expected = loaded(images), network(images)
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
        gradients = (torch.autograd.grad(each[:, 0].sum(), images)[0] for each in (found, expected))
        torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(("file", "batch", "free"), [("m.onnx", 1, None), ("m.pt2", 4, None), ("m.pt2", 2, [0])])
def test_an_export_has_the_scores_gradients_and_survey_of_its_source(file, batch, free, cnn):
    loaded = clo.load_model(export(cnn, torch.rand(batch, 3, 12, 12), file, free))
    assert_alike(loaded, cnn)
    ours, theirs = (probe_layer_of(Engine(each, CPU, 8), torch.Size([12, 12])) for each in (loaded, cnn))
    assert (ours.map_size, ours.reach) == (theirs.map_size, pytest.approx(theirs.reach, abs=1e-3))


@pytest.mark.parametrize("file", ["m.onnx", "m.pt2"])
def test_a_transformer_with_a_fixed_batch(file):
    torch.manual_seed(0)
    network = timm.create_model("test_vit", num_classes=3, img_size=32, patch_size=4, depth=1)
    loaded = clo.load_model(export(network, torch.rand(1, 3, 32, 32), file))
    assert_alike(loaded, network, 32)
    assert probe_layer_of(Engine(loaded, CPU, 8), torch.Size([32, 32])).map_size == (8, 8)


def writes_into_zeros(network, images):
    canvas = torch.zeros(1, 3, 12, 12)
    canvas[:, :2] = images[:, :2]
    return network(canvas)


@pytest.mark.parametrize(
    "call",
    [
        lambda network, images: network(images - images.mean()),
        lambda network, images: network(images[0][None]),
        writes_into_zeros,
    ],
)
def test_a_graph_for_one_image_never_mixes_a_batch(call, cnn):
    loaded = clo.load_model(export(Wrapped(call, cnn), torch.rand(1, 3, 12, 12)))
    assert_alike(loaded, lambda images: torch.cat([call(cnn, image[None]) for image in images]))


def test_channels_last_bytes_and_named_outputs(cnn):
    def call(network, pixels):
        images = pixels.permute(0, 3, 1, 2).float() / 255
        return {"features": images.flatten(1), "logits": network(images)}

    assert_alike(clo.load_model(export(Wrapped(call, cnn), torch.zeros(1, 12, 12, 3, dtype=torch.uint8))), cnn)


def test_a_half_precision_export_runs_in_float32(cnn):
    loaded = clo.load_model(export(cnn.half(), torch.rand(1, 3, 12, 12).half()))
    assert_alike(loaded, cnn.float())


def test_a_grey_onnx_file_from_another_exporter():
    model = onnx.parser.parse_model("""
        <ir_version: 7, opset_import: ["" : 13]>
        grey (float[1, 8, 8, 1] x) => (float[1, 3] y) <int64[2] shape = {1, -1}> {
            flat = Reshape(x, shape)
            logits = MatMul(flat, weights)
            y = Softmax(logits)
        }""")
    weights = np.random.default_rng(0).normal(size=(64, 3)).astype(np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "weights"))
    onnx.save(model, "grey.onnx")
    images = torch.rand(5, 1, 8, 8)
    expected = [ReferenceEvaluator(model).run(None, {"x": each.reshape(1, 8, 8, 1).numpy()})[0][0] for each in images]
    assert np.allclose(clo.load_model("grey.onnx")(images.expand(-1, 3, -1, -1)).detach(), expected, atol=1e-5)


def test_a_quantised_onnx_file_verifies(data):
    model = onnx.parser.parse_model("""
        <ir_version: 7, opset_import: ["" : 13]>
        int8 (float[n, 3, 12, 12] x) => (float[n, 4] y) {
            flat = Flatten(x)
            bytes, scale, zero = DynamicQuantizeLinear(flat)
            sums = MatMulInteger(bytes, weights, zero)
            floats = Cast<to = 1>(sums)
            y = Mul(floats, scale)
        }""")
    weights = np.random.default_rng(0).integers(-9, 9, (432, 4), np.int8)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "weights"))
    onnx.save(model, "int8.onnx")
    record = next(clo.evaluate("int8.onnx", data, budget=2, queries=10, out="runs").records())
    (expected,) = ReferenceEvaluator(model).run(None, {"x": (data[0][:1] / 255).numpy()})
    assert np.allclose(record.clean_scores, expected[0], atol=1e-3)
    assert not clo.verify("runs", dataset=data)[0].problems


def test_an_open_size_is_that_of_the_data(data):
    network = nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    file = export(network, torch.rand(2, 3, 20, 20), free=[0, 2, 3])
    record = next(clo.evaluate(file, data, budget=1, queries=2, out="runs", mean=0, std=1).records())
    assert record.clean_scores.tolist() == pytest.approx(network(data[0][:1] / 255)[0].tolist(), abs=1e-5)
    assert not clo.verify("runs", file, data)[0].problems
    with pytest.raises(clo.CloBenchError, match="--size"):
        clo.load_model(file)


def test_verify_loads_a_program_only_when_it_is_named(cnn, data, tmp_path, monkeypatch):
    file, images = export(cnn, torch.rand(1, 3, 12, 12)), write_folders(tmp_path / "images", noise(4), "0123")
    clo.evaluate(file, images, budget=2, queries=20, out="runs")
    assert not clo.verify("runs", file)[0].problems
    monkeypatch.setattr(torch.export, "load", lambda file: pytest.fail("loaded"))
    with pytest.raises(clo.CloBenchError, match=r"add --model .*model\.pt2"):
        clo.verify("runs")


def test_an_export_with_one_sigmoid(data):
    network = Function(lambda logits: logits[:, 0].sigmoid(), small_cnn())
    report = clo.evaluate(export(network, torch.rand(1, 3, 12, 12)), (data[0], [0, 1] * 12), budget=1, queries=5)
    assert [record.clean_scores.argmax() for record in report.records()] == (network(data[0] / 255) > 0.5).tolist()


def test_exports_that_cannot_be_used(cnn, monkeypatch):
    torch.export.save(
        torch.export.export(nn.Sequential(cnn, nn.Dropout()), (torch.rand(2, 3, 12, 12),)), "training.pt2"
    )
    export(Function(lambda logits: logits - logits.mean(0), cnn), torch.rand(2, 3, 12, 12), "flat.pt2")
    Path("page.onnx").write_text("<html>Sign in</html>")
    for file, message in [("training.pt2", r"model\.eval"), ("page.onnx", "cannot be read"), ("no.onnx", "no file")]:
        with pytest.raises(clo.CloBenchError, match=message):
            clo.load_model(file)
    with pytest.raises(clo.CloBenchError, match="batch"):
        clo.load_model("flat.pt2")
    monkeypatch.setattr(extras, "find_spec", lambda name: None)
    with pytest.raises(clo.CloBenchError, match=r"pip install 'robustbench-clo\[onnx\]'"):
        clo.load_model("page.onnx")
