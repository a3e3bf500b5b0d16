"""The architectures that `to_3d` is tested on, and the parameter counts of their 3D counterparts."""

import timm
import torch
import torchvision
from torch import nn

from robustbench_clo.core.files import cached, key_of
from robustbench_clo.models.spec import GOOGLENET
from robustbench_clo.models.volumetric import spatial_convolutions

TESTED = (
    "vgg16",
    "vgg19",
    "resnet18",
    "resnet50",
    "resnext50_32x4d",
    "resnetv2_50x1_bit",
    "efficientnet_b0",
    "tf_efficientnet_b7",
    "tf_efficientnetv2_s",
    "inception_v3",
    GOOGLENET,
    "mobilenetv1_100",
    "mobilenetv3_large_100",
)
DEPTH = 3


def untrained(name: str) -> nn.Module:
    if name == GOOGLENET:
        return torchvision.models.googlenet(aux_logits=False, init_weights=False)  # type: ignore[no-any-return]
    return timm.create_model(name, num_classes=1000)


def summaries() -> dict[str, str]:
    """For each tested architecture, the line that `clo-bench list models` shows."""
    key = key_of("counterparts", TESTED, DEPTH, timm.__version__, torchvision.__version__)
    counts = cached(key, lambda: torch.tensor([_parameter_counts(name) for name in TESTED])) / 1e6
    summary = "{:.1f}M parameters; its 3D counterpart, --defense prosis3d, has {:.1f}M"
    return {name: summary.format(*millions) for name, millions in zip(TESTED, counts.tolist(), strict=True)}


def _parameter_counts(name: str) -> tuple[int, int]:
    with torch.device("meta"):  # shapes alone, with no memory or arithmetic
        network = untrained(name)
    in_2d = sum(parameter.numel() for parameter in network.parameters())
    return in_2d, in_2d + (DEPTH - 1) * sum(layer.weight.numel() for layer in spatial_convolutions(network))
