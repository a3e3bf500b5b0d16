import threading

import pytest
import timm
import torch
from torch import nn
from toys import CPU, Function, Wrapped, arena_for, linear, noise

import robustbench_clo as clo
from robustbench_clo import tuning
from robustbench_clo.edits import Edits
from robustbench_clo.engine import Engine, exact_cuda
from robustbench_clo.probing import tap_of
from robustbench_clo.tuning import Plan, build_engine, choose_plan


def calibrated(name, **options):
    torch.manual_seed(0)
    model = timm.create_model(name, num_classes=5, **options)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = None
            nn.init.uniform_(module.weight, 0.5, 1.5)
    model(torch.rand(8, 3, 64, 64))
    return model.eval()


@pytest.mark.parametrize("name", ["resnet18", "tf_efficientnet_b0", "mobilenetv3_small_050"])
def test_folding_removes_batch_norm_and_keeps_the_logits(name):
    original, images = Engine(calibrated(name), CPU, 4), torch.rand(4, 3, 64, 64)
    before = original.logits(images)
    fast = build_engine(original, Plan(batch_size=4, fold=True, channels_last=True), images)
    assert not any(isinstance(module, nn.BatchNorm2d) for module in fast.module.modules())
    assert torch.allclose(fast.logits(images), before, atol=1e-3)
    assert torch.equal(original.logits(images), before)


class SharedConvolution(nn.Module):
    """The convolution also feeds the shortcut, so folding would change the function."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)
        self.norm.weight.data = torch.tensor([5.0, -3, 2, 9])

    def forward(self, x):
        y = self.conv(x)
        return (self.norm(y) + y).amax((2, 3))


def test_an_unfaithful_step_is_dropped_however_fast(cnn):
    images = noise(8) / 255
    assert choose_plan(Engine(cnn, CPU, 8), images, 1).fold
    assert not choose_plan(Engine(SharedConvolution().eval(), CPU, 8), images, 1).fold


def test_reduced_precision_needs_an_error_below_a_pixels_effect(monkeypatch, cnn):
    monkeypatch.setattr(tuning, "_native_precision", lambda device: "bfloat16")
    images = noise(32) / 255
    plan = choose_plan(Engine(cnn, CPU, 32), images, 1)
    assert (plan.precision, plan.margin_error > 0) == ("bfloat16", True)
    coarse = linear(12)
    coarse[1].bias.data += torch.tensor([900.0, 600.0])
    assert choose_plan(Engine(coarse, CPU, 32), images, 1).precision == "float32"


def test_a_layer_that_insists_on_fp32_keeps_its_weights(monkeypatch, cnn):
    def in_fp32(inner, features):
        with torch.autocast("cpu", enabled=False):
            return inner(features.float())

    monkeypatch.setattr(tuning, "_native_precision", lambda device: "bfloat16")
    model = nn.Sequential(cnn[:8], Wrapped(in_fp32, cnn[8:])).eval()
    plan = choose_plan(Engine(model, CPU, 32), noise(32) / 255, 1)
    assert (plan.precision, plan.cast) == ("bfloat16", False)


def test_a_compiled_model_gives_the_same_logits_and_can_still_be_probed(cnn):
    original, images = Engine(Function(torch.neg, cnn).eval(), CPU, 8), noise(13) / 255
    fast = build_engine(original, Plan(batch_size=8, fold=True, channels_last=True, compile=True), images)
    assert torch.allclose(fast.logits(images), original.logits(images), atol=1e-4)
    assert tap_of(fast, images.shape[2:])


class Awkward(nn.Module):
    """Cannot be copied or traced, branches on its input, writes on it, and leaves torch on the way."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.lock = inner, threading.Lock()

    def forward(self, x):
        if x.sum() >= 0:
            x = x.mul_(2).view(len(x), -1).view(x.shape) / 2
        return torch.from_numpy(self.inner(x).numpy())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("wrap", [Awkward, torch.jit.script])
def test_awkward_models_still_run(wrap, cnn, data, monkeypatch):
    monkeypatch.setattr(tuning, "COMPILE_AFTER_SECONDS", 0)
    monkeypatch.setattr(torch, "compile", lambda *args, **kwargs: 1 / 0)
    row = clo.evaluate(wrap(cnn), data, budget=16, queries=100).rows[0]
    assert (row.n_correct, row.n_robust) == (22, 0)


def test_probes_are_exact_on_a_linear_model():
    model, images = linear(6), noise(1, 6)
    arena = arena_for(model, images, model(images / 255).argmax(1))
    white = Edits(torch.arange(36)[None], torch.ones(1, 36, 3))
    maps = arena.probe(torch.tensor([0]), Edits.empty(1), [white], lambda rows, logits: logits[:, 0])
    expected = (model[1].weight[0].view(3, 6, 6) * (1 - images[0] / 255)).sum(0)
    assert torch.allclose(maps[0, 0], expected, atol=1e-6)
    assert arena.passes.tolist() == [3]


@pytest.mark.parametrize(
    ("name", "options", "side"),
    [("resnet18", {}, 8), ("vit_tiny_patch16_224", {"img_size": 64, "patch_size": 4, "depth": 2}, 16)],
)
def test_the_tap_is_deep_and_on_no_side_branch(name, options, side):
    model = calibrated(name, **options)
    tap = tap_of(Engine(model, CPU, 2), torch.Size([64, 64]))
    assert 1 < tap.map_size[0] <= 2 * side
    path = next(path for path, module in model.named_modules() if module is tap.layer)
    assert not any(branch in path for branch in (".conv", ".bn", "downsample", "attn", "mlp"))


def test_no_tap_without_gradients(cnn):
    assert tap_of(Engine(Function(torch.Tensor.detach, cnn), CPU, 2), torch.Size([12, 12])) is None


def test_probes_survive_running_out_of_memory(cnn):
    def small_memory(logits):
        if logits.requires_grad and len(logits) > 2:
            raise torch.OutOfMemoryError
        return logits

    def maps(model):
        rows, white = torch.arange(7), Edits(torch.full((7, 1), 50), torch.ones(7, 1, 3))
        return arena_for(model, noise(7), cnn(noise(7) / 255).argmax(1)).probe(
            rows, Edits.empty(7), [white], lambda _, z: z[:, 0]
        )

    assert maps(cnn).any()
    assert torch.allclose(maps(Function(small_memory, cnn)), maps(cnn), atol=1e-5)


def test_tf32_is_off_inside_and_restored_after():
    with exact_cuda(torch.device("cuda")):
        assert (torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.fp32_precision) == (False, "ieee")
    assert torch.backends.cudnn.allow_tf32
