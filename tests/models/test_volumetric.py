from functools import cache

import pytest
import timm
import torch
import torch.nn.functional as F
from timm.layers import StdConv2d
from torch import nn
from toys import DEVICES

import robustbench_clo as clo
from robustbench_clo.models.counterparts import TESTED, summaries, untrained
from robustbench_clo.models.strides import StrideAdapted
from robustbench_clo.models.volumetric import DepthConv


def parameters(network):
    return sum(parameter.numel() for parameter in network.parameters())


@cache
def listed():
    return summaries()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("depth", [2, 3, 5])
@pytest.mark.parametrize("options", [{}, {"groups": 4, "stride": 2}, {"groups": 2, "dilation": 2}])
def test_shifted_taps_equal_conv3d(depth, options, device):
    torch.manual_seed(0)
    layer = DepthConv(nn.Conv2d(4, 8, 3, padding=1, **options), depth, 6).to(device).double()
    for tap in layer.sides:
        nn.init.normal_(tap.weight)
    taps = dict(zip([0, *layer.shifts], [layer.centre, *layer.sides], strict=True))
    kernel = torch.stack([taps[shift].weight for shift in sorted(taps)], 2)
    volumes = torch.randn(2, 4, 6, 7, 7, device=device, dtype=torch.double, requires_grad=True)
    padded = F.pad(volumes, (1, 1, 1, 1, (depth - 1) // 2, depth // 2))
    geometry = (1, *layer.centre.stride), 0, (1, *layer.centre.dilation), layer.centre.groups
    expected = F.conv3d(padded, kernel, layer.centre.bias, *geometry)
    found = layer(volumes.transpose(1, 2).flatten(0, 1)).unflatten(0, (2, 6)).transpose(1, 2)
    assert torch.allclose(found, expected)
    assert torch.allclose(*(torch.autograd.grad(each.square().sum(), volumes)[0] for each in (found, expected)))


@pytest.mark.parametrize("name", TESTED)
@torch.no_grad()
def test_each_slice_starts_with_the_2d_output(name):
    torch.manual_seed(0)
    network = untrained(name).eval()
    for layer in network.modules():  # residual branches start switched off
        if isinstance(layer, nn.BatchNorm2d | nn.Conv2d) and not layer.weight.any():
            nn.init.normal_(layer.weight, std=0.3)
    for side, count in ((4, 64), (8, 16), (16, 4), (56, 4)):
        slices, flat = torch.rand(count, 3, side, side), StrideAdapted(network, (side, side))
        converted = clo.to_3d(network, (side, side), count)
        logits, expected = converted(slices), (flat if flat.padded else network)(slices)
        assert logits.shape == (count, 1000)
        assert (logits - expected).abs().max() < 1e-3 * (logits[0] - logits[-1]).abs().max()
    assert f"{parameters(network) / 1e6:.1f}M parameters" in listed()[name]
    assert listed()[name].endswith(f"{parameters(converted) / 1e6:.1f}M")


def test_the_parameters_that_the_method_gives():
    assert clo.available("models")["resnet50"].endswith("72.5M")
    assert listed()["vgg19"].endswith("183.7M")  # 143.7M, and twice the 20.0M of its convolutions


def test_a_network_that_is_too_deep_for_the_slice_loses_no_pixel():
    torch.manual_seed(0)
    layers = [layer for _ in range(4) for layer in (nn.Conv2d(3, 3, 3, 2), nn.AvgPool2d(2))]
    slices = torch.rand(1, 3, 6, 4, requires_grad=True)
    logits = StrideAdapted(nn.Sequential(*layers, nn.Flatten()), (6, 4))(slices)
    assert torch.autograd.grad(logits.sum(), slices)[0].abs().min() > 0


def test_slices_meet_only_in_their_own_volume_and_only_with_depth():
    torch.manual_seed(0)
    network = nn.Sequential(StdConv2d(3, 4, 3), nn.GroupNorm(2, 4), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    converted, slices = clo.to_3d(network, (5, 5), 4), torch.rand(8, 3, 5, 5, requires_grad=True)
    before = converted(slices)
    before[:, 0].sum().backward()
    torch.optim.SGD(converted.parameters(), 0.001).step()
    assert 0 < (converted(slices) - before).abs().max() < 0.1
    assert torch.equal(network(slices), before)

    def reached(model):
        return torch.autograd.grad(model(slices)[3, 0], slices)[0].flatten(1).any(1).nonzero()[:, 0].tolist()

    assert (reached(converted), reached(clo.to_3d(network, (5, 5), 4, depth=1))) == ([2, 3], [3])


class Odd(nn.Conv2d):
    pass


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: timm.create_model("test_vit"), "pos_embed"),
        (lambda: nn.Sequential(nn.Conv2d(3, 3, 1), nn.ConvTranspose2d(3, 3, 2)), r"1 \(ConvTranspose2d\)"),
        (lambda: nn.Sequential(nn.ReLU(), Odd(3, 3, 1)), r"1 \(Odd\)"),
        (lambda: nn.Sequential(nn.Flatten(), nn.Linear(192, 2)), r"1 \(Linear\).*no convolution"),
        (lambda: nn.Sequential(nn.Conv2d(3, 3, 1), nn.Flatten(), nn.Linear(3072, 2)), r"2 \(Linear\) cannot take"),
    ],
)
def test_what_cannot_be_converted_is_refused_by_its_layer(build, message):
    with pytest.raises(clo.CloBenchError, match=message):
        clo.to_3d(build(), (8, 8), 16)
