"""Eleven measures of images or patches against a reference, batched, and the orders that they give."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from robustbench_clo.core.errors import CloBenchError
from robustbench_clo.data.images import checked_bytes
from robustbench_clo.measures.names import IMAGE_MEASURES, measure_named

PSEUDO_COUNT = 0.5
"""Added to every bin for KL, which an empty one would make infinite."""
MAX_PSNR = 100
EXACT_TERMS = 256
VALUES_AT_ONCE = 2**20
"""Work goes in pieces that stay in the processor's cache."""


@dataclass(frozen=True)
class Measure:
    prepare: Callable[[Tensor, int], Tensor]
    """From uint8 [..., 3, height, width] and the number of bins to [..., values]."""
    compare: Callable[[Tensor, Tensor, int], Tensor]
    high_is_similar: bool = False


def measure(name: str, images: Tensor, reference: Tensor | None = None, bins: int | None = None) -> Tensor:
    """Values [..., n] of images [..., n, 3, h, w], uint8 or in [0, 1], against references [..., 3, h, w].

    The default reference is the image with the lowest entropy, and the default `bins` is sqrt(pixels).
    """
    how, images, bins = _checked(name, images, bins)
    if reference is None:
        reference = (
            images[..., 0, :, :, :] if how is BY_NAME["entropy"] else _pick(images, _plainest(how, images, bins))
        )
    reference = checked_bytes(reference, "The reference").to(images.device)
    if reference.shape[-3:] != images.shape[-3:]:
        raise CloBenchError(
            f"The reference is {tuple(reference.shape[-3:])} and the images {tuple(images.shape[-3:])}."
        )
    prepared = how.prepare(reference, bins).unsqueeze(-2)
    parts = images.split(max(1, VALUES_AT_ONCE * images.shape[-4] // images.numel()), -4)
    return torch.cat([how.compare(how.prepare(part, bins), prepared, bins) for part in parts], -1)


def order(
    name: str,
    images: Tensor,
    *,
    chain: bool = False,
    reverse: bool = False,
    reference: Tensor | None = None,
    bins: int | None = None,
) -> Tensor:
    """Indices [..., n] with the lowest entropy, or the most similar image, first. Ties keep their order.

    A star sorts against one reference. A chain takes the best remaining image, and makes it the reference.
    """
    how, images, bins = _checked(name, images, bins)
    sign = -1 if how.high_is_similar != reverse else 1
    if not chain or how is BY_NAME["entropy"]:
        return _keys(measure(name, images, reference, bins), sign).argsort(dim=-1, stable=True)
    rest = how.prepare(images, bins)
    left = torch.arange(images.shape[-4], device=images.device).expand(images.shape[:-3])
    if reference is None:
        best = _plainest(how, images, bins)
    else:
        best = _keys(measure(name, images, reference, bins), sign).argmin(-1)
    chosen = []
    while True:
        chosen.append(left.gather(-1, best[..., None]))
        if left.shape[-1] == 1:
            return torch.cat(chosen, -1)
        last = rest.take_along_dim(best[..., None, None], -2)
        others = torch.arange(left.shape[-1] - 1, device=left.device)
        others = others + (others >= best[..., None])
        left, rest = left.gather(-1, others), rest.take_along_dim(others[..., None], -2)
        best = _keys(how.compare(rest, last, bins), sign).argmin(-1)


def _checked(name: str, images: Tensor, bins: int | None) -> tuple[Measure, Tensor, int]:
    if images.ndim < 4 or images.shape[-3] != 3 or not images.numel():
        raise CloBenchError(f"Images of shape {tuple(images.shape)} cannot be measured. Give [n, 3, height, width].")
    if bins is not None and not 2 <= bins <= 256:
        raise CloBenchError(f"bins={bins} is out of range: give 2 to 256.")
    default = min(256, max(2, round(math.sqrt(images.shape[-2] * images.shape[-1]))))
    return BY_NAME[measure_named(name, IMAGE_MEASURES)], checked_bytes(images), bins or default


def _keys(values: Tensor, sign: int) -> Tensor:
    return (sign * values).round(decimals=9)  # equal values may differ in their last bits, by the order of a sum


def _plainest(how: Measure, images: Tensor, bins: int) -> Tensor:
    entropies = _keys(measure("entropy", images, bins=bins), 1)
    if how is BY_NAME["mi"]:  # an image of one level shares nothing with any other, and would give no order
        entropies = entropies.masked_fill(entropies == 0, torch.inf)
    return entropies.argmin(-1)


def _pick(images: Tensor, indices: Tensor) -> Tensor:
    return images.take_along_dim(indices[..., None, None, None, None], -4).squeeze(-4)


def _grey(images: Tensor, bins: int = 0) -> Tensor:
    """ITU-R 601 luma, 0 to 255, rounded as Pillow rounds it."""
    red, green, blue = images.flatten(-2).int().unbind(-2)
    return (red * 19595).add_(green, alpha=38470).add_(blue, alpha=7471).add_(32768) >> 16


def _levels(images: Tensor, bins: int) -> Tensor:
    return _grey(images) * bins >> 8


def _colors(images: Tensor, bins: int) -> Tensor:
    return images.movedim(-3, -1).flatten(-3)  # as images and patches mostly lie in memory


def _counts(levels: Tensor, bins: int) -> Tensor:
    counts = torch.zeros(*levels.shape[:-1], bins, dtype=torch.int32, device=levels.device)
    return counts.scatter_add_(-1, levels.long(), counts.new_ones(()).expand(levels.shape))


def _entropy(levels: Tensor, bins: int) -> Tensor:
    """In bits. Counts are small whole numbers, so their terms come from a table."""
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


def _gaps(colors: Tensor, reference: Tensor) -> Tensor:
    own: Tensor = torch.broadcast_tensors(colors, reference)[0].float()
    return own.sub_(reference.float()).abs_()


def _exact_sum(values: Tensor) -> Tensor:
    """Floats add several times faster than integers, and so many squared bytes still fit their 24 bits."""
    whole = values.shape[-1] // EXACT_TERMS * EXACT_TERMS
    sums: Tensor = values[..., :whole].unflatten(-1, (whole // EXACT_TERMS, EXACT_TERMS)).sum(-1)
    return sums.sum(-1, dtype=torch.float64) + values[..., whole:].sum(-1)


def _squares(colors: Tensor, reference: Tensor) -> Tensor:
    return _exact_sum(_gaps(colors, reference).square_()) / 255**2


def _psnr(colors: Tensor, reference: Tensor, bins: int) -> Tensor:
    return (-10 * (_squares(colors, reference) / colors.shape[-1]).log10()).clamp(max=MAX_PSNR)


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
    "l1": Measure(_colors, lambda own, other, _: _exact_sum(_gaps(own, other)) / 255),
    "l2": Measure(_colors, lambda own, other, _: _squares(own, other).sqrt()),
    "max-norm": Measure(_colors, lambda own, other, _: _gaps(own, other).amax(-1).double() / 255),
    "ssim": Measure(_grey, _ssim, high_is_similar=True),
    "psnr": Measure(_colors, _psnr, high_is_similar=True),
}
