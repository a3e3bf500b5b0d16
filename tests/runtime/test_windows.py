"""Windowed recomputation against whole passes."""

import math

import pytest
import timm
import torch
import torchvision
from torch import nn
from toys import CPU, Function

from robustbench_clo.runtime.engine import Engine
from robustbench_clo.runtime.windows.passes import WindowedPass
from robustbench_clo.search.windows import window_cost

SIDE = 3


class Unusual(nn.Module):
    """Dilation, uneven kernels, in-place sums, branches that shift differently, and a step that has no rule."""

    def __init__(self):
        super().__init__()
        self.wide, self.tall = nn.Conv2d(3, 4, (1, 5), padding=(0, 2)), nn.Conv2d(3, 4, 3, padding=2, dilation=2)
        self.even, self.head = nn.Conv2d(8, 4, 2, 2), nn.Linear(4, 5)

    def forward(self, x):
        y = self.wide(x)
        y.add_(self.tall(x)).tanh_()
        y = self.even(torch.cat([y, nn.functional.avg_pool2d(y, 3, 1, 1)], 1))
        return self.head(y.flip(3).flatten(2).amax(2))


def small(name, **options):
    return timm.create_model(name, num_classes=5, **options)


MODELS = {
    "resnet": lambda: small("test_resnet"),
    "depthwise, padded as in TensorFlow": lambda: small("tf_mobilenetv3_small_minimal_100"),
    "convnext": lambda: small("test_convnext", ls_init_value=1.0),
    "vgg": lambda: nn.Sequential(
        torchvision.models.vgg.make_layers([4, "M", 8, 8, "M"], True), nn.Conv2d(8, 5, 7), nn.Flatten()
    ),
    "inception": lambda: nn.Sequential(
        nn.Conv2d(3, 8, 3, 2),
        torchvision.models.inception.InceptionA(8, 8),
        torchvision.models.inception.InceptionB(232),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
    ),
    "unusual": Unusual,
}


def engine_of(model):
    torch.manual_seed(0)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = None
            nn.init.uniform_(layer.weight, 0.5, 1.5)
    model(torch.rand(4, 3, 64, 72))
    return Engine(model.eval().requires_grad_(False), CPU, 8)


def variants_of(count):
    images = torch.rand(2, 3, 64, 72)
    corners = torch.stack([torch.randint(62, (count, 2)), torch.randint(70, (count, 2))], 2)
    corners[0] = torch.tensor([[0, 0], [61, 69]])
    return images, corners


def pasted(images, corners, contents):
    whole = images.repeat(len(corners), 1, 1, 1)
    for image, (y, x), content in zip(whole.unbind(), corners.flatten(0, 1), contents.flatten(0, 1), strict=True):
        image.data[:, y : y + SIDE, x : x + SIDE] = content
    return whole


@pytest.mark.parametrize("name", MODELS)
def test_uncut_windows_equal_the_whole_pass_and_its_gradients(name):
    engine = engine_of(MODELS[name]())
    images, corners = variants_of(4)
    windows = WindowedPass(engine, images, corners, SIDE, math.inf, reused=True)
    for _ in range(2):  # the second run has only the cache
        contents = (4 * torch.rand(4, 2, 3, SIDE, SIDE)).requires_grad_()
        whole = pasted(images, corners, contents.detach()).requires_grad_()
        expected, found = engine.forward(whole), windows.logits(contents).flatten(0, 1)
        effect = float((expected.detach() - engine.logits(images).repeat(4, 1)).abs().max())
        torch.testing.assert_close(found, expected, atol=effect / 200, rtol=0)
        slopes = torch.autograd.grad(expected[:, 0].sum(), whole)[0]
        places = corners.flatten(0, 1)
        slopes = torch.stack([each[:, y : y + SIDE, x : x + SIDE] for each, (y, x) in zip(slopes, places, strict=True)])
        own = torch.autograd.grad(found[:, 0].sum(), contents)[0].flatten(0, 1)
        assert (own - slopes).norm() < 0.02 * slopes.norm()
    torch.testing.assert_close(windows.base_logits, engine.logits(images))
    assert windows.cost < 0.9


def test_a_gate_is_held_at_the_base_value():
    torch.manual_seed(0)
    conv, gate, head = nn.Conv2d(3, 4, 3), timm.layers.SqueezeExcite(4), nn.Linear(4, 5)
    model = nn.Sequential(conv, gate, nn.AdaptiveAvgPool2d(1), nn.Flatten(), head).requires_grad_(False)
    (images, corners), contents = variants_of(1), 50 * torch.rand(1, 2, 3, SIDE, SIDE)
    found = WindowedPass(Engine(model, CPU, 8), images, corners, SIDE, math.inf, reused=False).logits(contents)
    gates = gate(conv(images)).mean((2, 3)) / conv(images).mean((2, 3))
    torch.testing.assert_close(found[0], head(conv(pasted(images, corners, contents)).mean((2, 3)) * gates))


def test_only_models_that_gain_get_windows():
    def cost(model, side=64):
        return window_cost(Engine(model.eval().requires_grad_(False), CPU, 8), torch.Size([side, side]), SIDE)

    network = small("test_resnet")
    assert cost(network, 160) < 0.2
    assert cost(network, 32) is None
    assert cost(nn.Sequential(nn.Upsample(160), network), 160) is None
    assert cost(Function(lambda logits: torch.from_numpy(logits.numpy()), network), 160) is None
    assert cost(Function(lambda logits: logits if logits.sum() > 0 else -logits, network), 160) is None
