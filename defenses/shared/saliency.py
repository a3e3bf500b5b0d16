"""The base of the defenses that find a patch by its saliency, and inpaint it."""

import re

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robustbench_clo.core.errors import CloBenchError
from robustbench_clo.core.logits import as_logits
from robustbench_clo.models.defense_hooks import for_search

ACTIVATION = re.compile("(Relu|LeakyRelu|Hardtanh|Elu|Gelu|Silu|Hardswish|Mish)Backward")


class Inpainting(nn.Module):
    """Inpaints the pixels that `suspects` marks, and classifies the result.

    The true gradient is zero on a patch that was found, so the backward pass treats inpainting as the identity (BPDA).
    """

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def suspects(self, images: Tensor, saliency: Tensor, labels: Tensor) -> Tensor:
        """Mark the pixels to inpaint, as [n, 1, height, width], given the predicted labels and their saliency."""
        raise NotImplementedError

    def forward(self, images: Tensor) -> Tensor:
        if self.training:  # training images hold no patch to find, and further passes would disturb batch norm
            return self.scores(images)
        logits, saliency = self.saliency(images)
        with torch.no_grad():
            holes = self.suspects(images, saliency, logits.argmax(1))
            rows = holes.flatten(1).any(1).nonzero()[:, 0]
            cleaned = images.index_copy(0, rows, inpaint(images[rows], holes[rows])) if len(rows) else images.detach()
        if images.requires_grad and torch.is_grad_enabled():
            return self.scores(cleaned + (images - images.detach()))
        return logits.index_copy(0, rows, self.scores(cleaned[rows])) if len(rows) else logits

    def scores(self, images: Tensor) -> Tensor:
        logits: Tensor = self.network(images.clone())
        return logits.float()

    @torch.enable_grad()
    def saliency(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The logits, and saliency maps [n, 1, height, width] of the top class by guided backpropagation.

        The plain gradient would not do: on an optimised patch it is weaker than elsewhere.
        """
        leaf = images.detach().requires_grad_()
        logits = self.scores(leaf)
        smooth = as_logits(logits if logits.requires_grad else for_search(self.network)(leaf.clone()))
        if not smooth.requires_grad:
            raise CloBenchError("The defense finds patches by their gradients, and the model gives none.")
        margin = (smooth.amax(1) - smooth.mean(1)).sum()
        _use_guided_backpropagation(margin)
        return logits.detach(), torch.autograd.grad(margin, leaf)[0].nan_to_num(0, 0, 0).abs().sum(1, keepdim=True)


def _use_guided_backpropagation(output: Tensor) -> None:
    """Let only positive gradients back through activations. Walking the autograd graph also finds functional ones."""
    seen, unread = set(), [output.grad_fn]
    while unread:
        if (node := unread.pop()) is not None and node not in seen:
            seen.add(node)
            unread += [earlier for earlier, _ in node.next_functions]
            if ACTIVATION.match(node.name()):
                node.register_prehook(lambda gradients: (gradients[0].clamp(min=0),))


def inpaint(images: Tensor, holes: Tensor) -> Tensor:
    """Fill the holes from a half-sized image, whose own holes are filled in the same way (push-pull)."""
    if max(images.shape[2:]) == 1:
        return torch.where(holes, 0.5, images)
    known = (~holes).to(images.dtype)
    sums, weights = (F.avg_pool2d(each, 2, ceil_mode=True) for each in (images * known, known))
    coarse = inpaint(sums / weights.clamp(min=1e-6), weights == 0)
    return torch.where(holes, F.interpolate(coarse, images.shape[2:], mode="bilinear"), images)
