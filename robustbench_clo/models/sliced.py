"""A classifier that cuts an image into slices, classifies each, and joins the answers by their mean or by a vote."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from robustbench_clo.core.errors import CloBenchError
from robustbench_clo.core.logits import as_logits, with_top_class
from robustbench_clo.core.threats import Threat
from robustbench_clo.core.types import Size
from robustbench_clo.models.identity import fixed_images
from robustbench_clo.models.modes import dry_run
from robustbench_clo.slicing.cache import SliceCache
from robustbench_clo.slicing.certificates import is_batch_independent, tally
from robustbench_clo.slicing.counting import VoteCount, unless_nan
from robustbench_clo.slicing.partitions import Partition
from robustbench_clo.slicing.prosis import Prosis
from robustbench_clo.slicing.reuse import once
from robustbench_clo.slicing.rules import RULES, Rule, RuleName, rule_for

TRIAL_PIXELS, TRIAL_SLICES = 2**16, 4
"""The test that slices are independent runs on about this many pixels, and on at least these slices of two images."""
CPU_CHUNK, GPU_CHUNK = 2**15, 2**23
"""The network runs on about this many pixels at once."""
SHARPNESS = 1.5
"""The inverse temperature of a soft vote, for logits that are scaled to a standard deviation of 1."""


def log_mean_probability(parts: Tensor) -> Tensor:
    """Average the parts' probabilities: from logits [n, parts, classes] to log-probabilities [n, classes]."""
    return parts.log_softmax(2).logsumexp(1) - math.log(parts.shape[1])


def _counts(parts: Tensor) -> Tensor:
    return unless_nan(tally(parts.argmax(2), parts.shape[2]), parts)


class Sliced(nn.Module):
    """Runs a network on each slice of an image, and joins the answers.

    Args:
        partition: How an image is cut into slices.
        network: The classifier of slices.
        vote: Whether the answers are joined by a vote. Otherwise their probabilities are averaged.
        ranking: If given, the network gets each image's slices together, as one volume in this order.
        network_size: The size of the network's input, if slices are resized for it.
        sample: If given, training without a ranking runs only this many random slices of each image.
        with_columns: Whether to add a channel that holds each pixel's column in the image.
    """

    rule_name: RuleName = "plurality"

    def __init__(
        self,
        partition: Partition,
        network: nn.Module,
        vote: bool,
        ranking: Prosis | None = None,
        network_size: Size | None = None,
        sample: int | None = None,
        with_columns: bool = False,
    ) -> None:
        super().__init__()
        self.partition, self.vote, self.sample, self.with_columns = partition, vote, sample, with_columns
        self.ranking, self.network = ranking, network
        self.network_size = network_size or partition.slice_size
        self.independent = self._is_batch_independent(fixed_images(partition.size)[::2])

    @property
    def rule(self) -> Rule:
        """The voting rule. In training it gets a sample of the slices, and so not all masks of one."""
        return RULES[self.rule_name] if self.training else rule_for(self.rule_name, self.partition)

    def parts(self, images: Tensor, chosen: Tensor | None = None) -> Tensor:
        """The logits [n, slices, classes] of each slice, or of the `chosen` ones [n, slices]."""
        if self.ranking:
            chosen = self.ranking.rank(images)
        elif self.training and self.sample:
            draws = torch.rand(len(images), len(self.partition), device=images.device)
            chosen = draws.topk(min(self.sample, len(self.partition)), largest=False).indices
        logits = self._run(self._cut(images, chosen))
        return logits.view(len(images), -1, logits.shape[1])

    def join(self, parts: Tensor) -> Tensor:
        """Join the slices' logits into counts of votes, or into the logarithm of the mean probability."""
        return _counts(parts) if self.vote else log_mean_probability(parts)

    def forward(self, images: Tensor) -> Tensor:
        return self.join(self.count(images).complete())

    def without_shortcuts(self, images: Tensor) -> Tensor:
        """The output from one pass over all slices, in a form that an export can record for any batch."""
        slices = self._cut(images, self.ranking.rank(images) if self.ranking else None)
        return self.join(self.network(slices).float().unflatten(0, (-1, len(self.partition))))

    def count(self, images: Tensor) -> VoteCount:
        """The count of these images' votes, which runs slices only when it needs them."""
        return once(self._new_count, images)

    def _new_count(self, images: Tensor) -> VoteCount:
        return VoteCount(self.parts, images, self.partition, max(1, self._chunk(images.device) // 4))

    def search_scores(self, images: Tensor) -> Tensor:
        """Scores with the output's top class that also show how near each slice is to changing its vote."""
        parts = self._cached_parts(images)
        if not self.vote:
            return self.join(parts)
        votes, winners, parts = _counts(parts.detach()), self.rule.winners(parts.detach()), as_logits(parts)
        spread = parts.detach().std(2, keepdim=True).clamp(min=1e-12)  # so that the network's scale does not matter
        scores = (votes + (SHARPNESS * parts / spread).softmax(2).sum(1)) / 2
        return with_top_class(scores, winners)

    def among(self, restrict: nn.Module) -> nn.Module:
        """The same classifier with `restrict` applied to each slice's logits before it votes."""
        if not self.vote:
            return self
        network = nn.Sequential(self.network, restrict)
        return Sliced(self.partition, network, True, self.ranking, self.network_size, with_columns=self.with_columns)

    def uncertified(self, images: Tensor) -> str | None:
        """The reason why there is no certificate, as far as these images show, or None if there is one."""
        if not (self.independent and self._is_batch_independent(images)):
            return "its slices influence each other, or depend on their place"
        return None if self.vote else "it averages its slices, and only a vote is certified"

    def certify(self, images: Tensor, labels: Tensor, threat: Threat) -> Tensor:
        return self.certify_each(images, labels, [threat])[:, 0]

    def certify_each(self, images: Tensor, labels: Tensor, threats: Sequence[Threat]) -> Tensor:
        """The certificates [n, threats] for several threats, which share most of the arithmetic."""
        if self.training:
            raise CloBenchError("A model in training mode has no certificate. Call its eval() first.")
        return self.count(images).certified(self.rule, labels, threats)

    def _cached_parts(self, images: Tensor) -> Tensor:
        """As `parts`, but during a search a cached slice runs again only if its gradients are wanted."""
        slice_cache, differentiable = SliceCache.current(), images.requires_grad and torch.is_grad_enabled()
        wanted = slice_cache.wanted(images) if slice_cache and differentiable else None
        if slice_cache is None or not self.independent or (differentiable and wanted is None):
            return self.count(images).complete()
        slices = self._cut(images)
        needs_grad = None if wanted is None else self.partition.holding(wanted).flatten()
        if needs_grad is None:
            logits = slice_cache.logits(self._run, slices)
        elif needs_grad.all() or not needs_grad.any():
            logits = self._run(slices)
        else:
            both = torch.cat([slice_cache.logits(self._run, slices[~needs_grad]), self._run(slices[needs_grad])])
            logits = both[needs_grad.byte().argsort(stable=True).argsort()]
        return logits.view(len(images), -1, logits.shape[1])

    def _run(self, slices: Tensor) -> Tensor:
        """Run the network in chunks that fit a processor's cache. Training batches and volumes are never split."""
        group_size = len(self.partition) if self.ranking else 1
        groups = self._chunk(slices.device) // group_size
        chunks = [slices] if self.training else slices.split(group_size * max(groups, -(-8 // group_size)))
        return torch.cat([self.network(chunk.clone()).float() for chunk in chunks])

    def _chunk(self, device: torch.device) -> int:
        return (CPU_CHUNK if device.type == "cpu" else GPU_CHUNK) // math.prod(self.network_size)

    def _cut(self, images: Tensor, chosen: Tensor | None = None) -> Tensor:
        """A batch of slices in the images' memory layout, since not every network takes channels last."""
        planes = images
        if self.with_columns:
            columns = torch.arange(images.shape[3], dtype=images.dtype, device=images.device)
            planes = torch.cat([images, columns.expand_as(images[:, :1])], 1)
        slices = self.partition.cut(planes, chosen).flatten(0, 1)
        return slices.contiguous() if images.is_contiguous() else slices

    def _is_batch_independent(self, images: Tensor) -> bool:
        if self.ranking:
            return False
        with dry_run(self) as device:
            affordable, slices = TRIAL_PIXELS // math.prod(self.network_size), len(self.partition)
            images = images[: max(2, affordable // slices)].to(device).contiguous()
            step = max(1, slices // max(TRIAL_SLICES, affordable // 2))
            groups = [group[::step] for group in self._cut(images).split(slices)]
            return is_batch_independent(self._run, groups)

    def extra_repr(self) -> str:
        return f"{self.partition}, vote={self.vote}"
