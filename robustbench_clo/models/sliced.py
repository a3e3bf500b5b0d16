"""A classifier that cuts an image into slices, classifies each, and joins the answers by their mean or by a vote."""

import math

import torch
from torch import Tensor, nn

from robustbench_clo.certificates import ROUNDING, ballots_of, certified
from robustbench_clo.models.identity import fixed_images
from robustbench_clo.models.modes import tried_out
from robustbench_clo.partitions import Partition, Size
from robustbench_clo.prosis import Prosis
from robustbench_clo.recall import Recall
from robustbench_clo.referee import led_by
from robustbench_clo.threats import Threat

TRIAL_PIXELS = 2**16
SHARPNESS = 1.5
"""Of a soft vote, on logits of unit spread."""


class Sliced(nn.Module):
    def __init__(
        self,
        partition: Partition,
        network: nn.Module,
        vote: bool,
        ranking: Prosis | None = None,
        network_size: Size | None = None,
        sample: int | None = None,
    ) -> None:
        """With a `ranking`, the network gets whole volumes in that order. Else training runs `sample` slices each."""
        super().__init__()
        self.partition, self.vote, self.sample = partition, vote, sample
        self.ranking, self.network = ranking, network
        self.network_size = network_size or partition.slice_size
        self.independent = self._acts_alone(fixed_images(partition.size)[::2])

    def parts(self, images: Tensor) -> Tensor:
        """Logits [n, slices, classes]."""
        chosen = None
        if self.ranking:
            chosen = self.ranking.rank(images)
        elif self.training and self.sample:
            chosen = torch.rand(len(images), len(self.partition)).argsort(1)[:, : self.sample].to(images.device)
        logits = self._run(self.partition.cut(images, chosen).flatten(0, 1))
        return logits.view(len(images), -1, logits.shape[1])

    def join(self, parts: Tensor) -> Tensor:
        """Counts of votes, or the logarithm of the mean probability."""
        if self.vote:
            # A slice that has failed must stop the run, and not vote for class 0.
            counts = torch.zeros_like(parts[:, 0]).scatter_add_(1, parts.argmax(2), torch.ones_like(parts[..., 0]))
            return torch.where(parts.isfinite().all((1, 2))[:, None], counts, torch.nan)
        return parts.log_softmax(2).logsumexp(1) - math.log(parts.shape[1])

    def forward(self, images: Tensor) -> Tensor:
        return self.join(self.parts(images))

    def search_scores(self, images: Tensor) -> Tensor:
        """Scores with the same winner that also show how near each slice is to changing its vote."""
        parts = self._recalled_parts(images)
        if not self.vote:
            return self.join(parts)
        votes = self.join(parts.detach())
        spread = parts.detach().std(2, keepdim=True).clamp(min=1e-12)  # so that the network's scale does not matter
        scores = (votes + (SHARPNESS * parts / spread).softmax(2).sum(1)) / 2
        return led_by(scores, votes.argmax(1))

    def uncertified(self, images: Tensor) -> str | None:
        """Why there is no certificate, as far as these images show."""
        if not (self.independent and self._acts_alone(images)):
            return "its slices influence each other, or depend on their place"
        return None if self.vote else "it averages its slices, and only a vote is certified"

    @torch.no_grad()
    def certify(self, images: Tensor, labels: Tensor, threat: Threat) -> Tensor:
        parts = (Recall.current() or Recall()).once(self.parts, images).cpu()
        return certified(ballots_of(parts), labels.cpu(), self.partition, threat)

    def _recalled_parts(self, images: Tensor) -> Tensor:
        """As `parts`, but in a search only new slices run, and those whose gradients are wanted."""
        recall, differentiable = Recall.current(), images.requires_grad and torch.is_grad_enabled()
        wanted = recall.wanted(images) if recall and differentiable else None
        if recall is None or not self.independent or (differentiable and wanted is None):
            return self.parts(images)
        slices = self.partition.cut(images).flatten(0, 1)
        live = None if wanted is None else self.partition.cut(wanted).flatten(2).any(2).flatten()
        if live is None:
            logits = recall.logits(self._run, slices)
        elif live.all() or not live.any():
            logits = self._run(slices)
        else:
            both = torch.cat([recall.logits(self._run, slices[~live]), self._run(slices[live])])
            logits = both[live.byte().argsort(stable=True).argsort()]
        return logits.view(len(images), -1, logits.shape[1])

    def _run(self, slices: Tensor) -> Tensor:
        """In pieces that stay in a processor's cache. Training needs its batch whole, and a ranking its volumes."""
        together = len(self.partition) if self.ranking else 1
        room = (2**15 if slices.device.type == "cpu" else 2**23) // (math.prod(self.network_size) * together)
        pieces = [slices] if self.training else slices.split(together * max(room, -(-8 // together)))
        return torch.cat([self.network(piece.clone()).float() for piece in pieces])

    def _acts_alone(self, images: Tensor) -> bool:
        """Whether each slice gets the same logits within its image as in another place among strangers."""
        if self.ranking:
            return False
        with tried_out(self) as device:
            most = max(2, TRIAL_PIXELS // (len(self.partition) * math.prod(self.network_size)))
            volumes = self.partition.cut(images[:most].to(device))
            slices, at_home = volumes.flatten(0, 1), torch.cat([self._run(volume) for volume in volumes])
            order = torch.randperm(len(slices), generator=torch.Generator().manual_seed(0))
            errors = (self._run(slices[order]) - at_home[order]).abs().amax(1)
        return not (errors > ROUNDING / 2 * at_home[order].abs().amax(1)).any()

    def extra_repr(self) -> str:
        return f"{self.partition}, vote={self.vote}"
