"""The hardness of images, from a pretrained network's penultimate activations. Features and scores are cached."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from robustbench_clo.core.edits import to_unit
from robustbench_clo.core.errors import CloBenchError
from robustbench_clo.core.files import cached, digest_of, key_of
from robustbench_clo.data.images import checked_bytes
from robustbench_clo.hardness import as_array, check_labels, hardness
from robustbench_clo.measures.names import HARDNESS_MEASURES, measure_named
from robustbench_clo.models.identity import code_digest, weights_digest
from robustbench_clo.models.pretrained import load_backbone
from robustbench_clo.models.spec import HUB_PREFIXES
from robustbench_clo.models.tuning import Plan, build_engine
from robustbench_clo.models.wrappers import resizing
from robustbench_clo.runtime.devices import batch_size_for, choose_device
from robustbench_clo.runtime.engine import Engine

INCEPTION = "inception_v3.tv_in1k"
VERSION = 1
"""A part of the cache's keys. Raise it when a change to the code alters the features or the scores."""
IMAGES_PER_FILE = 500


def image_hardness(
    measure: str,
    images: Tensor,
    labels: Any,
    network: str = INCEPTION,
    device: str | None = None,
    report: Callable[[float], None] = lambda share: None,
) -> Tensor:
    """Compute the instance hardness of each image from a pretrained network's features, and cache it on disk.

    Args:
        measure: The name of a hardness measure, such as "kDN".
        images: The images [n, 3, height, width], as uint8 or in [0, 1].
        labels: The class of each image. There must be at least two classes, with at least five images each.
        network: The timm model whose penultimate activations are the features.
        device: "cpu", "cuda" or "cuda:N". The default is CUDA if it is present.
        report: A function that is called with the share of the features that is done.

    Returns:
        One value for each image. Higher is harder.

    Example:
        >>> images, labels = torch.rand(20, 3, 32, 32), torch.arange(20) % 2
        >>> image_hardness("kDN", images, labels, network="resnet18").shape
        torch.Size([20])
    """
    measure = measure_named(measure, HARDNESS_MEASURES)
    check_labels(labels)
    images, labels = checked_bytes(images), torch.from_numpy(np.unique(as_array(labels), return_inverse=True)[1])

    def compute() -> Tensor:
        by_class_size = measure in ("MV", "CB")
        features = torch.zeros(len(images), 1) if by_class_size else image_features(images, network, device, report)
        return torch.from_numpy(hardness(features, labels, [measure])[measure])

    key = key_of("hardness", VERSION, measure, _identity_of(network), digest_of(images), digest_of(labels))
    return cached(key, compute)


def image_features(
    images: Tensor,
    network: str = INCEPTION,
    device: str | None = None,
    report: Callable[[float], None] = lambda share: None,
) -> Tensor:
    """Return the network's penultimate activations. They are cached in pieces, so an interrupted run can resume."""
    images = checked_bytes(images)
    engine = cache(partial(_extractor, network, choose_device(device), images))
    parts: list[Tensor] = []
    identity = _identity_of(network)
    for part in images.split(IMAGES_PER_FILE):
        report(len(parts) * IMAGES_PER_FILE / len(images))
        key = key_of("features", VERSION, identity, digest_of(part))
        parts.append(cached(key, partial(lambda part: engine().logits(to_unit(part)), part)))
    return torch.cat(parts)


def _identity_of(network: str) -> object:
    """Identify a network for the cache: by name, or by content if it is a folder or repository that may change."""
    if not network.startswith(HUB_PREFIXES):
        return network
    model = load_backbone(network)
    return weights_digest(model), code_digest(model, None), model.preprocessing


def _extractor(name: str, device: torch.device, images: Tensor) -> Engine:
    model = load_backbone(name)
    network: Any = model.network
    if not hasattr(network, "reset_classifier"):
        raise CloBenchError(f"Features come from a timm model, and {name} is not one.")
    network.reset_classifier(0)
    height, width = model.preprocessing["input_size"][1:]
    plain = Engine(resizing(model, (height, width)).eval().to(device), device, batch_size_for(device, height * width))
    return build_engine(plain, Plan(batch_size=plain.batch_size, channels_last=True), to_unit(images[:1]))
