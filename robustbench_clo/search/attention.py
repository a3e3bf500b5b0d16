"""Runs a transformer so that each changed token acts as if it were the only one, which rates all of them in one pass.

A token attends to the cached keys and values of the others. What its own new key and value do to the others is computed
exactly at each attention, and turned into a change of the loss by the gradient there.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

MAX_CACHED_TOKENS = 300
"""With more tokens, the attention weights of all layers would take far more memory than a gradient does."""


@dataclass
class Attention:
    """One self-attention of the base images. Its tensors are [images, heads, tokens, width]."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    output: Tensor
    scale: float
    gradient: Tensor | None = None
    """That of the loss, with respect to the output."""
    _cached: tuple[Tensor, Tensor, Tensor] | None = None

    def own_outputs(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Each token's output if it alone has the new query, key and value."""
        scores = queries @ self.keys.mT
        scores.diagonal(0, 2, 3).copy_((queries * keys).sum(3))
        weights = (scores * self.scale).softmax(3)
        return weights @ self.values + weights.diagonal(0, 2, 3)[..., None] * (values - self.values)

    def effects_on_others(self, keys: Tensor, values: Tensor) -> Tensor:
        """The change of the loss [images, tokens] through all other tokens, if one token has the new key and value."""
        log_sums, old_weights, old_terms = self._cached or self._base()
        weights = (self._scores(keys) - log_sums).clamp_(max=30).exp_()
        effects = (self._slopes(values).mul_(weights).sub_(old_terms)).div_(weights.sub_(old_weights).add_(1 + 1e-6))
        return effects.sum((1, 2)) - effects.diagonal(0, 2, 3).sum(1)

    def _base(self) -> tuple[Tensor, Tensor, Tensor]:
        scores = self._scores(self.keys)
        log_sums = scores.logsumexp(3, keepdim=True)
        weights = (scores - log_sums).exp()
        base = log_sums, weights, weights * self._slopes(self.values)
        if weights.shape[2] <= MAX_CACHED_TOKENS:
            self._cached = base
        return base

    def _scores(self, keys: Tensor) -> Tensor:
        return self.queries @ (keys.mT * self.scale)

    def _slopes(self, values: Tensor) -> Tensor:
        """How the loss changes as a token's output [rows] moves to another token's value [columns]."""
        assert self.gradient is not None
        return self.gradient @ values.mT - (self.gradient * self.output).sum(3, keepdim=True)


class Recording(TorchFunctionMode):
    """Notes each plain self-attention. `outputs` keeps their results differentiable."""

    def __init__(self) -> None:
        super().__init__()
        self.attentions: list[Attention] = []
        self.outputs: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs := kwargs or {}))
        if _is_self_attention(func, args, kwargs):
            queries, keys, values, result = (each.detach().float() for each in (*args, output))
            self.attentions.append(
                Attention(queries, keys, values, result, kwargs.get("scale") or keys.shape[3] ** -0.5)
            )
            self.outputs.append(output)
        return output


class Isolating(TorchFunctionMode):
    """Keeps the tokens of a pass apart, and sums in `effects` [images, tokens] what each does through the others."""

    def __init__(self, attentions: Sequence[Attention]) -> None:
        super().__init__()
        self._attentions, self.effects = iter(attentions), torch.zeros(())

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if not _is_self_attention(func, args, kwargs := kwargs or {}):
            return func(*args, **kwargs)
        base, (queries, keys, values) = next(self._attentions), (each.float() for each in args)
        with torch.autocast(keys.device.type, enabled=False):
            self.effects = self.effects + base.effects_on_others(keys, values)
            return base.own_outputs(queries, keys, values).to(args[0].dtype)


def _is_self_attention(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    is_plain = kwargs.get("attn_mask") is None and not kwargs.get("is_causal")
    return func is F.scaled_dot_product_attention and is_plain and len(args) == 3 and args[0].shape == args[1].shape
