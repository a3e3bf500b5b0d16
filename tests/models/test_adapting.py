"""Models of other shapes give the scores of their plain form."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.ao import quantization
from toys import Function, Wrapped, broken, linear, noise, small_cnn

import robustbench_clo as clo
from robustbench_clo.models.adapting import adapted, is_grey
from robustbench_clo.models.identity import weights_digest

IMAGES, SIZE = noise(5) / 255, (12, 12)


def test_a_plain_model_is_not_wrapped(cnn):
    assert adapted(cnn, SIZE) is cnn


@pytest.mark.parametrize(
    "call",
    [
        lambda net, x: (net[:-2](x), net(x)),
        lambda net, x: [net(x), net(x).softmax(1), x],
        lambda net, x: {"embedding": net[:-2](x), "out": net(x), "loss": None},
        lambda net, x: {"aux": -net(x), "Logits": net(x)},
        lambda net, x: net(x)[..., None, None],
        lambda net, x: net(x).squeeze(),
        lambda net, x: net(x).detach().numpy(),
    ],
)
def test_logits_are_found_in_the_output(call, cnn):
    assert torch.equal(adapted(Wrapped(call, cnn), SIZE)(IMAGES), cnn(IMAGES))


def test_two_heads_are_refused_unless_the_classes_tell_them_apart():
    model = Wrapped(lambda heads, x: tuple(head(x) for head in heads), nn.ModuleList([linear(12, 4), linear(12, 3)]))
    with pytest.raises(clo.CloBenchError, match="several tensors"):
        adapted(model, SIZE)
    model.class_names = "abc"
    assert torch.equal(adapted(model, SIZE)(IMAGES), model.inner[1](IMAGES))


@pytest.mark.parametrize(
    ("last", "scale"),
    [(nn.Identity(), 1), (torch.sigmoid, 500), (lambda z: 1 / (1 + (-z[:, 0]).exp()), 1), (torch.squeeze, 1)],
)
def test_one_output_keeps_its_logit(last, scale):
    logit = Function(lambda z: scale * z, linear(12, 1))
    scores = adapted(Function(last, logit), SIZE)(IMAGES)
    assert torch.allclose(scores.diff(dim=1), logit(IMAGES), atol=1e-4)


def test_a_logit_that_stays_between_0_and_1_is_no_probability():
    model = nn.Sequential(linear(12), nn.Tanh(), nn.Linear(2, 1))
    nn.init.constant_(model[2].weight, 0.05), nn.init.constant_(model[2].bias, 0.2)
    assert adapted(model, SIZE)(IMAGES).argmax(1).tolist() == [1] * 5


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("as_function", [False, True])
def test_other_precisions_verify_and_come_back_unchanged(dtype, as_function, cnn, data):
    digest, exact = weights_digest(cnn.to(dtype)), copy.deepcopy(cnn).float()
    model = (lambda images: cnn(images)) if as_function else cnn
    report = clo.evaluate(model, data, budget=2, queries=10, out="runs")
    assert next(report.records()).clean_scores.tolist() == pytest.approx(exact(data[0] / 255)[0].tolist(), abs=1e-4)
    assert not clo.verify("runs", model, data)[0].problems
    assert weights_digest(cnn) == digest


def test_a_model_that_casts_to_half_itself(cnn, data):
    model = Wrapped(lambda net, x: net(x.half()), cnn.half())
    clo.evaluate(model, data, budget=2, queries=5, out="runs")
    assert not clo.verify("runs", model, data)[0].problems


@pytest.mark.parametrize(
    "form", [lambda net: lambda x: net(x), lambda net: net.forward, partial(partial, nn.Module.__call__)]
)
def test_a_function_is_attacked_like_its_network_in_eval_mode(form, cnn, data):
    expected = broken(clo.evaluate(cnn, data, budget=2, queries=30), 2)
    assert broken(clo.evaluate(form(cnn.train()), data, budget=2, queries=30), 2) == expected
    assert cnn[1].training


def test_functions_that_differ_in_a_constant_have_other_keys(cnn, data):
    def key(limit):
        model = lambda x: cnn(x.clamp(max=limit))  # noqa: E731
        return clo.evaluate(model, data, budget=1, queries=1, out="runs").manifests[0].key

    assert key(2) == key(2) != key(3)


def test_a_grey_model_that_flattens_its_input():
    model = Wrapped(lambda net, x: net(x.view(-1, 144)), nn.Linear(144, 3))
    assert is_grey(classifier := adapted(model, SIZE))
    assert torch.equal(classifier(IMAGES[:, :1].repeat(1, 3, 1, 1)), model(IMAGES[:, :1].clone()))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("static", [False, True])
def test_int8_results_verify_with_their_own_weights_only(static, data):
    def quantised(seed):
        model = small_cnn(seed)[:-1]
        if not static:
            return quantization.quantize_dynamic(model, {nn.Linear})
        model = quantization.QuantWrapper(model).eval()
        model.qconfig = quantization.get_default_qconfig()
        quantization.prepare(model, inplace=True)(data[0] / 255)
        return quantization.convert(model)

    clo.evaluate(quantised(0), data, budget=2, queries=10, out="runs")
    assert not clo.verify("runs", quantised(0), data)[0].problems
    assert "other weights" in clo.verify("runs", quantised(1), data)[0].problems[0]


def test_an_adapted_model_serves_as_a_source_and_behind_a_defense(cnn, data):
    model, options = Function(lambda logits: {"logits": logits}, cnn), {"budget": 2, "queries": 5, "defense": "median"}
    expected = broken(clo.evaluate(cnn, data, source="undefended", **options), 2)
    for source in ("undefended", model):
        assert broken(clo.evaluate(model, data, source=source, **options), 2) == expected


def test_an_adapted_model_can_be_trained(cnn, data):
    model = Function(lambda logits: (logits,), cnn)
    clo.train(model, data, "trained", steps=1)
    assert clo.load_model(model, "trained")(IMAGES).shape == (5, 4)
