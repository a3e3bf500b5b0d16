"""Adapts a network to take RGB images in float32 and return logits. One that does so already is left as it is."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.ao.nn.quantized import dynamic

from robustbench_clo.core.errors import CloBenchError, explained
from robustbench_clo.core.randomness import seeded
from robustbench_clo.core.types import Size
from robustbench_clo.models.identity import fixed_images
from robustbench_clo.models.modes import copy_if_possible, frozen
from robustbench_clo.models.outputs import TwoClasses, with_logits
from robustbench_clo.models.wrappers import Described, Normalized, Standardized, ToGrey

CPU = torch.device("cpu")
HALVES = torch.float16, torch.bfloat16
SCALED_PER_BATCH = dynamic.Linear, dynamic.Conv1d, dynamic.Conv2d, dynamic.LSTM, dynamic.GRU


class Cast(nn.Module):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def forward(self, images: Tensor) -> Tensor:
        return images.to(self.dtype)

    def extra_repr(self) -> str:
        return str(self.dtype)


class OneByOne(nn.Module):
    """Runs each image alone, for a network whose rounding would otherwise depend on the rest of the batch."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> Any:
        return torch.cat([self.network(image.clone()) for image in images.split(1)])


def adapted(network: nn.Module, size: Size, device: torch.device = CPU) -> nn.Module:
    """Wrap the network as it needs to classify images of this size. The given object stays as it is.

    A network that fails in every form is returned as it is, so that its first real pass reports its own error.
    """
    if isinstance(network, Described) and network.history:
        return network
    names, refusals = getattr(network, "class_names", None), []
    for form, rounds in _forms(network):
        with torch.inference_mode(False), frozen(form, device), torch.no_grad(), seeded(0, device):
            if not _runs(form, images := fixed_images(size).to(device)):
                continue
            try:
                with explained(f"The model failed on images of {size[0]}×{size[1]}"):
                    classifier = with_logits(form, images, len(names) if names else None)
            except CloBenchError as error:  # a grey network that flattens its input gives three rows for one image
                refusals.append(error)
                continue
        _refuse_colours(network, grey=classifier)
        if rounds or any(isinstance(layer, SCALED_PER_BATCH) for layer in classifier.modules()):
            classifier = OneByOne(classifier)
        if classifier is not network:
            classifier.class_names = names  # type: ignore[assignment]
        return classifier
    if isinstance(network, Standardized):
        _refuse_colours(network, grey=adapted(network.network, size, device))
    if refusals:
        raise refusals[0]
    return network


def notes_on_adapting(network: nn.Module, classifier: nn.Module) -> Iterator[str]:
    """Yield the choices that were made in loading and adapting the network."""
    yield from network.notes if isinstance(network, Described) else ()
    if has_half_weights(network) and not has_half_weights(classifier):
        yield "The model's 16-bit weights were run in float32, where its scores do not depend on the processor."
    for layer in classifier.modules():
        if isinstance(layer, TwoClasses):
            kind = "probability" if layer.is_probability else "logit"
            yield f"The model's one output was read as the {kind} of class 1."


def has_half_weights(network: nn.Module) -> bool:
    return any(tensor.dtype in HALVES for tensor in (*network.parameters(), *network.buffers()))


def _forms(network: nn.Module) -> Iterator[tuple[nn.Module, bool]]:
    """Yield the forms in which the network may run, the plainest first, and whether each computes in 16 bits."""

    def precisions() -> Iterator[tuple[nn.Module, torch.dtype | None, bool]]:
        is_half = has_half_weights(network)
        # 16-bit weights are exact in float32, where scores do not change with the batch or the processor.
        if is_half and (copied := copy_if_possible(network)) is not network:
            yield copied.float(), None, False
        yield network, None, is_half
        yield from ((network, dtype, dtype in HALVES) for dtype in (torch.float64, *HALVES))

    for inner, dtype, rounds in precisions():
        for grey in ([], [ToGrey()]):
            steps: list[nn.Module] = [*grey, *([Cast(dtype)] if dtype else [])]
            yield nn.Sequential(*steps, inner) if steps else inner, rounds


def _runs(network: nn.Module, images: Tensor) -> bool:
    with suppress(CloBenchError), explained("The network does not take these images"):
        network(images[:1].clone())
        return True
    return False


def is_grey(classifier: nn.Module) -> bool:
    return any(isinstance(layer, ToGrey) for layer in classifier.modules())


def _refuse_colours(network: nn.Module, grey: nn.Module) -> None:
    """Refuse a normalisation of three channels if the adapted network turns out to be grey."""
    is_coloured = isinstance(network, Normalized | Standardized) and network.mean.numel() * network.std.numel() > 1
    if is_coloured and is_grey(grey):
        raise CloBenchError("The model takes grey images. Give --mean and --std one number each.")
