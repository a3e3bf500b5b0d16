"""The patch selection denoiser (Chen et al. 2019): only windows that a small denoiser changes much are replaced.

We had no access to the paper's network. Ours has four layers, and learns to undo stray pixels and small clusters of any
colour. Attacks get true gradients, with the choice of windows held fixed.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, ClassVar

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from robustbench_clo.core.edits import to_unit

from .shared.squares import cut

WIDTH = 16
BATCH, CROP = 64, 16
RATE = 0.01
MAX_STRAY_SHARE = 0.06
"""The largest share of stray pixels in a training crop."""


@dataclass(frozen=True)
class PatchSelectionDenoiser:
    window: Annotated[int, Field(ge=1, le=32)] = 2
    threshold: Annotated[float, Field(ge=0, lt=1)] = 0.1
    """A window is replaced if the denoiser changes one of its values by more than this."""
    steps: Annotated[int, Field(ge=10, le=10**6)] = 2000

    version: ClassVar[int] = 1

    def wrap(self, classifier: nn.Module) -> nn.Module:
        return nn.Sequential(Selection(self.window, self.threshold), classifier)

    def fit_to(self, classifier: nn.Module, images: Tensor, labels: Tensor, report: Callable[[float], None]) -> None:
        selection = next(layer for layer in classifier.modules() if isinstance(layer, Selection)).requires_grad_()
        optimizer, device = torch.optim.Adam(selection.parameters()), next(selection.parameters()).device
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, RATE, self.steps)
        side = min(CROP, *images.shape[2:])
        for step in range(self.steps):
            corners = (torch.rand(BATCH, 2) * (torch.tensor(images.shape[2:]) - side + 1)).long()
            clean = to_unit(cut(images[torch.randint(len(images), (BATCH,))], corners, side))
            noisy = _speckled(clean).to(device, memory_format=torch.channels_last)
            optimizer.zero_grad()
            F.mse_loss(noisy + selection.correction(noisy), clean.to(device)).backward()
            optimizer.step()
            schedule.step()
            report((step + 1) / self.steps)
        selection.requires_grad_(False).zero_grad()


def _speckled(images: Tensor) -> Tensor:
    """Add stray pixels, half of them in corner colours of the RGB cube, and some in small clusters."""
    stray = torch.rand_like(images[:, :1]) < MAX_STRAY_SHARE * torch.rand(len(images), 1, 1, 1) ** 2
    stray |= (F.max_pool2d(stray.float(), 3, 1, 1) > 0) & (torch.rand(stray.shape) < 0.05)
    colors = torch.rand_like(images)
    return torch.where(stray, torch.where(torch.rand(stray.shape) < 0.5, colors.round(), colors), images)


class Selection(nn.Module):
    def __init__(self, window: int, threshold: float) -> None:
        super().__init__()
        self.window, self.threshold = window, threshold
        hidden = (nn.Conv2d(inputs, WIDTH, 3, padding=1) for inputs in (3, WIDTH, WIDTH))
        last = nn.Conv2d(WIDTH, 3, 1, bias=False)
        nn.init.zeros_(last.weight)  # until it is fitted, it changes nothing
        self.layers = nn.Sequential(*(layer for each in hidden for layer in (each, nn.ReLU(inplace=True))), last)
        self.requires_grad_(False)  # the classifier's training leaves it alone

    def correction(self, images: Tensor) -> Tensor:
        change: Tensor = self.layers(4 * (images - 0.5))
        return change.float()

    def forward(self, images: Tensor) -> Tensor:
        change = self.correction(images)
        largest = F.max_pool2d(change.detach().abs().amax(1, keepdim=True), self.window, ceil_mode=True)
        chosen = F.interpolate(largest, scale_factor=self.window)[..., : images.shape[2], : images.shape[3]]
        return (images + change * (chosen > self.threshold)).clamp(0, 1)

    def extra_repr(self) -> str:
        return f"window={self.window}, threshold={self.threshold}"
