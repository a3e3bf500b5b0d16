"""Other libraries' pixel attacks on the plain fp32 model, judged as ours are.

pip install --no-deps torchattacks adv-lib
"""

import random
import sys
from collections.abc import Callable
from unittest.mock import MagicMock

import numpy as np
import torch
from common import Measurement
from torch import Tensor, nn

Peer = Callable[[nn.Module, Tensor, Tensor, int, int], Tensor]
"""Takes the model, images, labels, the pixel budget and the passes allowed per image."""


def one_pixel(model: nn.Module, images: Tensor, labels: Tensor, budget: int, passes: int) -> Tensor:
    from torchattacks import OnePixel

    population = max(1, 50 // (5 * budget)) * 5 * budget  # its own rounding of popsize=50
    return OnePixel(model, budget, steps=passes // (population + 1) - 1, popsize=50)(images, labels)


def art_pixel(model: nn.Module, images: Tensor, labels: Tensor, budget: int, passes: int) -> Tensor:
    from art.attacks.evasion import PixelAttack
    from art.estimators.classification import PyTorchClassifier

    # Its fitness is one class's output, which it expects to be a probability.
    classifier = PyTorchClassifier(
        nn.Sequential(model, nn.Softmax(1)),
        nn.CrossEntropyLoss(),
        images.shape[1:],
        10,
        clip_values=(0, 1),
        device_type="cpu",
    )
    # Its population is fixed at 400, so whole generations give it a little more than the passes allowed.
    attack = PixelAttack(classifier, th=budget, es=1, max_iter=-(-passes // 400) - 1, verbose=False)
    return torch.from_numpy(attack.generate(images.numpy(), np.eye(10)[labels]))


def l0_fmn(model: nn.Module, images: Tensor, labels: Tensor, budget: int, passes: int) -> Tensor:
    import foolbox

    attack, wrapped = foolbox.attacks.L0FMNAttack(steps=passes // 2), foolbox.PyTorchModel(model, (0, 1), "cpu")
    return torch.cat([attack(wrapped, *part, epsilons=None)[0] for part in _batches(images, labels)])


def sigma_zero(model: nn.Module, images: Tensor, labels: Tensor, budget: int, passes: int) -> Tensor:
    sys.modules.setdefault("visdom", MagicMock())  # adv-lib imports it for plots only
    from adv_lib.attacks import sigma_zero

    return torch.cat([sigma_zero(model, *part, num_steps=passes // 2) for part in _batches(images, labels)])


PER_BUDGET: dict[str, Peer] = {"torchattacks OnePixel": one_pixel, "ART PixelAttack": art_pixel}
MINIMAL: dict[str, Peer] = {"foolbox L0FMN": l0_fmn, "adv-lib sigma-zero": sigma_zero}
"""These seek the smallest edit, so one run serves every budget."""


def measure(peer: Peer, model: nn.Module, images: Tensor, labels: Tensor, budget: int, passes: int) -> Measurement:
    """The number of changed pixels of each 8-bit result that fools the model."""
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    with torch.no_grad():
        rows = (model(images).argmax(1) == labels).nonzero()[:, 0]
    attacked = peer(model, images[rows], labels[rows], budget, passes).detach()
    attacked = (attacked.clamp(0, 1) * 255).round() / 255
    with torch.no_grad():
        fooled = model.eval()(attacked).argmax(1) != labels[rows]
    return {"pixels": (attacked != images[rows]).any(1).sum((1, 2))[fooled].tolist()}


def _batches(images: Tensor, labels: Tensor) -> list[tuple[Tensor, Tensor]]:
    return list(zip(images.split(50), labels.split(50), strict=True))
