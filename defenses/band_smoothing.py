"""De-randomized smoothing (Levine and Feizi 2020): column bands, each in its place on a grey image, vote.

As in ECViT (Chen et al. 2022), a timm vision transformer runs only the tokens that hold the band. We chose bands that
run off the edges instead of wrapping around, and plain training on one band for ECViT's progressive reconstruction.
"""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from robustbench_clo.core.types import Size
from robustbench_clo.models.defended import network_size
from robustbench_clo.models.sliced import Sliced
from robustbench_clo.models.wrappers import Described
from robustbench_clo.slicing import partitions
from robustbench_clo.slicing.interpolation import GREY


@dataclass(frozen=True)
class BandSmoothing:
    width: Annotated[int, Field(ge=1)] | None = None
    """The width of a band. The default is an eighth of the image's width."""
    stride: Annotated[int, Field(ge=1)] | None = None
    """The distance from one band to the next. The default is a quarter of a band's width."""

    version: ClassVar[int] = 1

    def wrap(self, classifier: nn.Module, size: Size) -> nn.Module:
        width = self.width or max(1, size[1] // 8)
        bands = partitions.bands(size, width, self.stride or max(1, width // 4))
        network = InPlace(classifier, size[1])
        return Sliced(bands, network, True, network_size=network_size(classifier, size), sample=1, with_columns=True)


class InPlace(nn.Module):
    """Classifies each band in its place on a grey image. A band's fourth channel holds its column numbers."""

    def __init__(self, network: nn.Module, width: int) -> None:
        super().__init__()
        self.network, self.width = network, width
        self._transformer = _transformer_in(network)

    def forward(self, bands: Tensor) -> Any:
        columns = bands[:, 3, 0].long()
        places = columns[..., None] == torch.arange(self.width, device=bands.device)
        # A band that the edge cuts short repeats a column, of which one copy is shown.
        shown = places & (places.cumsum(1) == 1)
        band_columns = shown.byte().argmax(1)[:, None, None].expand(-1, 3, bands.shape[2], -1)
        images = torch.where(shown.any(1)[:, None, None], bands[:, :3].gather(3, band_columns), GREY)
        with ExitStack() as hooks:
            if self._transformer is not None:
                vit: Any = self.network.get_submodule(self._transformer)
                kept = self._tokens(vit, columns)[..., None].expand(-1, -1, vit.embed_dim)
                hook = vit.patch_drop.register_forward_pre_hook(lambda _, each: each[0].gather(1, kept))
                hooks.enter_context(hook)
            laid_out = images if bands.is_contiguous() else images.contiguous(memory_format=torch.channels_last)
            return self.network(laid_out)

    def _tokens(self, vit: Any, columns: Tensor) -> Tensor:
        """The indices [bands, tokens] to keep: the class token, and as many columns of tokens as a band can touch."""
        down, across = vit.patch_embed.grid_size
        count = min(across, -(-(columns.shape[1] - 1) * across // self.width) + 1)
        firsts = (columns[:, 0] * across // self.width).clamp(max=across - count)
        block = torch.arange(down * across, device=columns.device).view(down, across)[:, :count].flatten()
        prefix = torch.arange(vit.num_prefix_tokens, device=columns.device).expand(firsts.shape[0], -1)
        return torch.cat([prefix, vit.num_prefix_tokens + firsts[:, None] + block], 1)


def _transformer_in(network: nn.Module) -> str | None:
    """The path to the vision transformer in the network, or None if its tokens cannot safely be dropped.

    That needs it to get each band once and in the batch's order, which another defense in front of it may not do.
    """
    if isinstance(network, VisionTransformer):
        return None if network.dynamic_img_size else ""
    for name, layer in network.named_children() if isinstance(network, Described | nn.Sequential) else ():
        if (inner := _transformer_in(layer)) is not None:
            return f"{name}.{inner}".rstrip(".")
    return None
