"""Hardness of images, from a pretrained network's penultimate activations. Both steps are cached."""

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
"""Part of the cache's keys. It rises when a value changes."""
IMAGES_PER_FILE = 500


def image_hardness(
    measure: str,
    images: Tensor,
    labels: Any,
    network: str = INCEPTION,
    device: str | None = None,
    report: Callable[[float], None] = lambda share: None,
) -> Tensor:
    """One value for each of the images [n, 3, height, width], uint8 or in [0, 1]."""
    measure = measure_named(measure, HARDNESS_MEASURES)
    check_labels(labels)
    images, labels = checked_bytes(images), torch.from_numpy(np.unique(as_array(labels), return_inverse=True)[1])

    def compute() -> Tensor:
        by_class_size = measure in ("MV", "CB")
        features = torch.zeros(len(images), 1) if by_class_size else image_features(images, network, device, report)
        return torch.from_numpy(hardness(features, labels, [measure])[measure])

    return cached(
        key_of("hardness", VERSION, measure, _content_of(network), digest_of(images), digest_of(labels)), compute
    )


def image_features(
    images: Tensor,
    network: str = INCEPTION,
    device: str | None = None,
    report: Callable[[float], None] = lambda share: None,
) -> Tensor:
    """Stored in pieces, so that an interrupted run keeps what it has done."""
    images = checked_bytes(images)
    engine = cache(partial(_extractor, network, choose_device(device), images))
    parts: list[Tensor] = []
    content = _content_of(network)
    for part in images.split(IMAGES_PER_FILE):
        report(len(parts) * IMAGES_PER_FILE / len(images))
        key = key_of("features", VERSION, content, digest_of(part))
        parts.append(cached(key, partial(lambda part: engine().logits(to_unit(part)), part)))
    return torch.cat(parts)


def _content_of(network: str) -> object:
    """A folder's or a repository's weights may change under one name."""
    if not network.startswith(HUB_PREFIXES):
        return network
    model = load_backbone(network)
    return weights_digest(model), code_digest(model, None), model.preprocessing


def _extractor(name: str, device: torch.device, images: Tensor) -> Engine:
    model = load_backbone(name)
    network: Any = model.network
    if not hasattr(network, "reset_classifier"):
        raise CloBenchError(f"Features come from a timm model, and {name} is none.")
    network.reset_classifier(0)
    height, width = model.preprocessing["input_size"][1:]
    plain = Engine(resizing(model, (height, width)).eval().to(device), device, batch_size_for(device, height * width))
    return build_engine(plain, Plan(batch_size=plain.batch_size, channels_last=True), to_unit(images[:1]))
