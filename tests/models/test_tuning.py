import shutil
import subprocess
import sys
import threading

import pytest
import timm
import torch
from torch import nn
from toys import CPU, Function, Wrapped, arena_for, linear, noise

import robustbench_clo as clo
from robustbench_clo.core.edits import Edits
from robustbench_clo.models import tuning
from robustbench_clo.models.tuning import Plan, build_engine, choose_plan
from robustbench_clo.runtime.engine import Engine
from robustbench_clo.search.probing import probe_layer_of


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


def test_a_network_that_runs_several_times_in_a_pass_is_folded(cnn):
    original = Engine(Wrapped(lambda inner, images: inner(images) + inner(images.flip(3)), cnn).eval(), CPU, 4)
    fast = build_engine(original, Plan(batch_size=4, fold=True), images := noise(4) / 255)
    assert not any(isinstance(module, nn.BatchNorm2d) for module in fast.module.modules())
    assert torch.allclose(fast.logits(images), original.logits(images), atol=1e-3)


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
    assert choose_plan(Engine(coarse, CPU, 32), images, 1).precision == "bfloat16"  # the last layer stays in fp32
    coarse.append(nn.Linear(2, 2))
    assert choose_plan(Engine(coarse, CPU, 32), images, 1).precision == "float32"


def test_reduced_precision_may_shift_an_images_margins_and_its_noise_may_grow_with_the_budget(monkeypatch, cnn):
    def precision(error, pixels):
        def blurred(inner, images):
            return inner(images)[:, :2] + torch.is_autocast_enabled("cpu") * error(len(images))

        return choose_plan(Engine(Wrapped(blurred, cnn), CPU, 32), noise(32) / 255, 1, pixels).precision

    def noisy(count):
        return effect * torch.randn(count, 2)

    monkeypatch.setattr(tuning, "_native_precision", lambda device: "bfloat16")
    changed = (images := noise(32) / 255).clone()
    changed[:, :, 5, 5] = 1
    effect = float((cnn(changed) - cnn(images)).detach().std())
    assert precision(lambda count: 10 * effect * torch.arange(2), 1) == "bfloat16"
    assert (precision(noisy, 1), precision(noisy, 256)) == ("float32", "bfloat16")


def test_reduced_precision_does_not_hide_a_wrong_fold(monkeypatch):
    monkeypatch.setattr(tuning, "_native_precision", lambda device: "bfloat16")
    plan = choose_plan(Engine(SharedConvolution().eval(), CPU, 8), noise(8) / 255, 1, pixels=10**6)
    assert (plan.fold, plan.precision) == (False, "bfloat16")


def test_a_layer_that_insists_on_fp32_keeps_its_weights(monkeypatch, cnn):
    def in_fp32(inner, features):
        with torch.autocast("cpu", enabled=False):
            return inner(features.float())

    monkeypatch.setattr(tuning, "_native_precision", lambda device: "bfloat16")
    model = nn.Sequential(cnn[:8], Wrapped(in_fp32, cnn[8:]), nn.Linear(4, 4)).eval()
    plan = choose_plan(Engine(model, CPU, 32), noise(32) / 255, 1)
    assert (plan.precision, plan.cast) == ("bfloat16", False)


def test_a_compiled_model_gives_the_same_logits_and_can_still_be_probed(cnn):
    original, images = Engine(Function(torch.neg, cnn).eval(), CPU, 8), noise(13) / 255
    fast = build_engine(original, Plan(batch_size=8, fold=True, channels_last=True, compile=True), images)
    assert torch.allclose(fast.logits(images), original.logits(images), atol=1e-4)
    assert probe_layer_of(fast, images.shape[2:])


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
def test_awkward_models_still_run(cnn, data, monkeypatch):
    monkeypatch.setattr(tuning, "COMPILE_AFTER_SECONDS", 0)
    monkeypatch.setattr(torch, "compile", lambda *args, **kwargs: 1 / 0)
    row = clo.evaluate(Awkward(cnn), data, budget=16, queries=100).rows[0]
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
    tap = probe_layer_of(Engine(model, CPU, 2), torch.Size([64, 64]))
    assert 1 < tap.map_size[0] <= 2 * side
    path = next(path for path, module in model.named_modules() if module is tap.layer)
    assert not any(branch in path for branch in (".conv", ".bn", "downsample", "attn", "mlp"))


def test_no_tap_without_gradients(cnn):
    assert probe_layer_of(Engine(Function(torch.Tensor.detach, cnn), CPU, 2), torch.Size([12, 12])) is None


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


PRECISION_PROGRAM = """
import itertools, torch
from robustbench_clo.runtime.engine import exact_fp32
b = torch.backends
cuda, cpu = [b.cudnn.conv, b.cudnn.rnn, b.cuda.matmul], [b.mkldnn.conv, b.mkldnn.rnn, b.mkldnn.matmul]
def state():
    return [level.fp32_precision for level in (b, b.cudnn, b.mkldnn, *cuda, *cpu)], b.cudnn.benchmark
def check():
    before = state()
    for device, levels in (("cuda", cuda), ("cpu", cpu)):
        with exact_fp32(torch.device(device)):
            assert {level.fp32_precision for level in levels} <= {"none", "ieee"}, (device, before, state())
            assert device == "cpu" or (b.cudnn.deterministic and not b.cudnn.benchmark)
        assert state() == before, (device, before, state())
check()
with exact_fp32(torch.device("cuda")):
    assert not b.cudnn.allow_tf32
b.cudnn.benchmark = True
for b.fp32_precision in ("tf32", "ieee", "bf16", "none"):
    check()
assert b.cuda.matmul.fp32_precision == b.mkldnn.conv.fp32_precision == "none", "they must still inherit"
torch.set_float32_matmul_precision("medium")
check()
for level, value in itertools.product([b.cudnn, *cuda, *cpu], ("tf32", "ieee")):
    level.fp32_precision = value
    check()
"""


def test_fp32_is_exact_inside_and_a_users_settings_return():
    """In a process of its own, since torch's public interface cannot undo these settings."""
    subprocess.run([sys.executable, "-c", PRECISION_PROGRAM], check=True)


@pytest.mark.parametrize(("native", "expected"), [(True, True), (False, False)])
def test_bfloat16_needs_avx512_on_x86(native, expected, monkeypatch):
    """Without it, oneDNN says yes on recent Intel processors, and then has no backward pass."""
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"architecture": "x86_64", "avx512_bf16": native})
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: True)
    assert tuning.has_bfloat16(CPU) == expected


def test_a_precision_without_a_backward_pass_is_dropped(monkeypatch, cnn):
    def forward_only(logits):
        if logits.requires_grad and torch.is_autocast_enabled("cpu"):
            logits.register_hook(lambda gradient: 1 / 0)
        return logits

    monkeypatch.setattr(tuning, "_native_precision", lambda device: "bfloat16")
    assert choose_plan(Engine(Function(forward_only, cnn), CPU, 32), noise(32) / 255, 1).precision == "float32"


def test_a_run_that_moves_to_a_processor_without_bfloat16_is_planned_again(monkeypatch, cnn, data):
    def precision(native):
        monkeypatch.setattr(tuning, "_native_precision", lambda device: native)
        return clo.evaluate(cnn, data, budget=1, queries=4, out="out").manifests[0].plan.precision

    assert precision("bfloat16") == precision(None) == "bfloat16"
    shutil.rmtree("out/records")
    assert precision(None) == "float32"
