"""Eleven measures that compare batches of images or patches with a reference, and the orders that they give."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from robustbench_clo.core.errors import CloBenchError
from robustbench_clo.data.images import checked_bytes
from robustbench_clo.measures.names import IMAGE_MEASURES, measure_named

PSEUDO_COUNT = 0.5
"""This is added to every bin for the KL divergence, which an empty bin would make infinite."""
MAX_PSNR = 100
EXACT_TERMS = 256
"""A sum of this many squared bytes still fits the 24 bits that a float32 holds exactly."""
VALUES_AT_ONCE = 2**20
"""Images are measured in chunks of about this many values, which stay in the processor's cache."""


@dataclass(frozen=True)
class Measure:
    """A measure in two steps, so that a chain prepares each image once however often it compares it."""

    prepare: Callable[[Tensor, int], Tensor]
    """Takes uint8 images [..., 3, height, width] and the number of bins, and returns vectors [..., values]."""
    compare: Callable[[Tensor, Tensor, int], Tensor]
    """Takes the prepared images, the prepared reference and the number of bins, and returns one value an image."""
    high_is_similar: bool = False


def measure(name: str, images: Tensor, reference: Tensor | None = None, bins: int | None = None) -> Tensor:
    """Measure each image of a set against a reference image.

    Args:
        name: One of the image measures in `clo-bench list measures`, such as `entropy`, `mi` or `ssim`.
        images: Images [..., n, 3, height, width], as uint8 or in [0, 1]. Leading dimensions are separate sets.
        reference: One image [..., 3, height, width] for each set, which `entropy` ignores. The default is the set's
            image of lowest entropy, though `mi` passes over images of zero entropy.
        bins: The number of grey levels in histograms, from 2 to 256. The default is the square root of the number of
            pixels.

    Returns:
        The values [..., n].

    Example:
        >>> images = torch.zeros(2, 3, 8, 8)
        >>> images[1, :, :4] = 1  # half white and half black, which is one bit
        >>> measure("entropy", images).tolist()
        [0.0, 1.0]
    """
    method, images, bins = _checked(name, images, bins)
    if reference is None and method is BY_NAME["entropy"]:
        reference = images[..., 0, :, :, :]  # entropy ignores the reference
    elif reference is None:
        lowest = _lowest_entropy(method, images, bins)
        reference = images.take_along_dim(lowest[..., None, None, None, None], -4).squeeze(-4)
    reference = checked_bytes(reference, "The reference").to(images.device)
    if (shape := tuple(reference.shape[-3:])) != images.shape[-3:]:
        raise CloBenchError(f"The reference is {shape} and the images {tuple(images.shape[-3:])}.")
    prepared = method.prepare(reference, bins).unsqueeze(-2)
    parts = images.split(max(1, VALUES_AT_ONCE * images.shape[-4] // images.numel()), -4)
    return torch.cat([method.compare(method.prepare(part, bins), prepared, bins) for part in parts], -1)


def order(
    name: str,
    images: Tensor,
    *,
    chain: bool = False,
    reverse: bool = False,
    reference: Tensor | None = None,
    bins: int | None = None,
) -> Tensor:
    """Sort a set of images so that the most similar to the reference, or the lowest in entropy, comes first.

    Args:
        name: One of the image measures in `clo-bench list measures`.
        images: Images [..., n, 3, height, width], as uint8 or in [0, 1]. Leading dimensions are separate sets.
        chain: Whether each image that is chosen becomes the reference for choosing the next. Otherwise all images are
            compared with one reference, which is called a star order.
        reverse: Whether to prefer the least similar image, or the highest entropy.
        reference: The reference, or the first one of a chain, as for `measure`.
        bins: The number of grey levels in histograms, as for `measure`.

    Returns:
        The images' indices [..., n] in sorted order. Ties keep their original order.

    Example:
        >>> images = torch.tensor([0.0, 0.9, 0.2]).view(3, 1, 1, 1).expand(3, 3, 8, 8)
        >>> order("l2", images, reference=images[0]).tolist()
        [0, 2, 1]
    """
    method, images, bins = _checked(name, images, bins)
    sign = -1 if method.high_is_similar != reverse else 1
    if not chain or method is BY_NAME["entropy"]:
        return _sort_keys(measure(name, images, reference, bins), sign).argsort(dim=-1, stable=True)
    rest = method.prepare(images, bins)
    left = torch.arange(images.shape[-4], device=images.device).expand(images.shape[:-3])
    if reference is None:
        best = _lowest_entropy(method, images, bins)
    else:
        best = _sort_keys(measure(name, images, reference, bins), sign).argmin(-1)
    chosen = []
    while True:
        chosen.append(left.gather(-1, best[..., None]))
        if left.shape[-1] == 1:
            return torch.cat(chosen, -1)
        last = rest.take_along_dim(best[..., None, None], -2)
        others = torch.arange(left.shape[-1] - 1, device=left.device)
        others = others + (others >= best[..., None])
        left, rest = left.gather(-1, others), rest.take_along_dim(others[..., None], -2)
        best = _sort_keys(method.compare(rest, last, bins), sign).argmin(-1)


def _checked(name: str, images: Tensor, bins: int | None) -> tuple[Measure, Tensor, int]:
    if images.ndim < 4 or images.shape[-3] != 3 or not images.numel():
        raise CloBenchError(f"Images of shape {tuple(images.shape)} cannot be measured. Give [n, 3, height, width].")
    if bins is not None and not 2 <= bins <= 256:
        raise CloBenchError(f"bins={bins} is out of range: give 2 to 256.")
    default = min(256, max(2, round(math.sqrt(images.shape[-2] * images.shape[-1]))))
    return BY_NAME[measure_named(name, IMAGE_MEASURES)], checked_bytes(images), bins or default


def _sort_keys(values: Tensor, sign: int) -> Tensor:
    return (sign * values).round(decimals=9)  # the order of a sum can change equal values' last bits


def _lowest_entropy(method: Measure, images: Tensor, bins: int) -> Tensor:
    """Return the index of each set's image of lowest entropy."""
    entropies = _sort_keys(measure("entropy", images, bins=bins), 1)
    if method is BY_NAME["mi"]:  # a uniform image shares no information with any other, so all would tie
        entropies = entropies.masked_fill(entropies == 0, torch.inf)
    return entropies.argmin(-1)


def _grey(images: Tensor, bins: int = 0) -> Tensor:
    """Convert to ITU-R 601 luma from 0 to 255, rounded as Pillow rounds it."""
    red, green, blue = images.flatten(-2).int().unbind(-2)
    return (red * 19595).add_(green, alpha=38470).add_(blue, alpha=7471).add_(32768) >> 16


def _levels(images: Tensor, bins: int) -> Tensor:
    return _grey(images) * bins >> 8


def _colors(images: Tensor, bins: int) -> Tensor:
    return images.movedim(-3, -1).flatten(-3)  # channels last, which is how most inputs lie in memory


def _counts(levels: Tensor, bins: int) -> Tensor:
    counts = torch.zeros(*levels.shape[:-1], bins, dtype=torch.int32, device=levels.device)
    return counts.scatter_add_(-1, levels.long(), counts.new_ones(()).expand(levels.shape))


def _entropy(levels: Tensor, bins: int) -> Tensor:
    """Compute the entropy in bits. Counts are small whole numbers, so their terms come from a table."""
    pixels = levels.shape[-1]
    shares = torch.arange(pixels + 1, dtype=torch.float64, device=levels.device) / pixels
    counts = _counts(levels, bins)
    return (torch.special.entr(shares) / math.log(2)).index_select(0, counts.flatten()).view(counts.shape).sum(-1)  # type: ignore[no-any-return]


def _joint(levels: Tensor, reference: Tensor, bins: int) -> Tensor:
    return _entropy(levels + bins * reference, bins**2)


def _mutual(levels: Tensor, reference: Tensor, bins: int) -> Tensor:
    return _entropy(levels, bins) + _entropy(reference, bins) - _joint(levels, reference, bins)


def _variation(levels: Tensor, reference: Tensor, bins: int) -> Tensor:
    return 2 * _joint(levels, reference, bins) - _entropy(levels, bins) - _entropy(reference, bins)


def _divergence(levels: Tensor, reference: Tensor, bins: int) -> Tensor:
    total = levels.shape[-1] + bins * PSEUDO_COUNT
    own, other = ((_counts(each, bins).double() + PSEUDO_COUNT) / total for each in (levels, reference))
    return (own * (own / other).log2()).sum(-1)


def _differences(colors: Tensor, reference: Tensor) -> Tensor:
    own: Tensor = torch.broadcast_tensors(colors, reference)[0].float()
    return own.sub_(reference.float()).abs_()


def _exact_sum(values: Tensor) -> Tensor:
    """Sum whole numbers exactly, in short runs of float32, which add several times faster than integers."""
    whole = values.shape[-1] // EXACT_TERMS * EXACT_TERMS
    sums: Tensor = values[..., :whole].unflatten(-1, (whole // EXACT_TERMS, EXACT_TERMS)).sum(-1)
    return sums.sum(-1, dtype=torch.float64) + values[..., whole:].sum(-1)


def _squared_error(colors: Tensor, reference: Tensor) -> Tensor:
    return _exact_sum(_differences(colors, reference).square_()) / 255**2


def _psnr(colors: Tensor, reference: Tensor, bins: int) -> Tensor:
    return (-10 * (_squared_error(colors, reference) / colors.shape[-1]).log10()).clamp(max=MAX_PSNR)


def _ssim(grey: Tensor, reference: Tensor, bins: int) -> Tensor:
    def mean(values: Tensor) -> Tensor:
        return values.sum(-1).double() / values.shape[-1]

    own, other = mean(grey), mean(reference)
    variances = mean(grey * grey) - own**2 + mean(reference * reference) - other**2
    covariance = mean(grey * reference) - own * other
    c1, c2 = (0.01 * 255) ** 2, (0.03 * 255) ** 2
    return (2 * own * other + c1) * (2 * covariance + c2) / ((own**2 + other**2 + c1) * (variances + c2))


BY_NAME = {
    "entropy": Measure(_levels, lambda levels, _, bins: _entropy(levels, bins)),
    "joint-entropy": Measure(_levels, _joint),
    "mi": Measure(_levels, _mutual, high_is_similar=True),
    "vi": Measure(_levels, _variation),
    "conditional-entropy": Measure(_levels, lambda own, other, bins: _joint(own, other, bins) - _entropy(other, bins)),
    "kl": Measure(_levels, _divergence),
    "l1": Measure(_colors, lambda own, other, _: _exact_sum(_differences(own, other)) / 255),
    "l2": Measure(_colors, lambda own, other, _: _squared_error(own, other).sqrt()),
    "max-norm": Measure(_colors, lambda own, other, _: _differences(own, other).amax(-1).double() / 255),
    "ssim": Measure(_grey, _ssim, high_is_similar=True),
    "psnr": Measure(_colors, _psnr, high_is_similar=True),
}
