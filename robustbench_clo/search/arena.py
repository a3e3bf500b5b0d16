"""An attack's view of the classifier: counted, accelerated and watched by the verifier."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial

import torch
from torch import Tensor

from robustbench_clo.core.edits import UNUSED, Edits
from robustbench_clo.core.errors import CloBenchError, NoGradients
from robustbench_clo.core.logits import Loss
from robustbench_clo.core.threats import Patch, Threat
from robustbench_clo.models.defense_hooks import ranking_of
from robustbench_clo.runtime.engine import Engine
from robustbench_clo.search.best_edits import BestEdits
from robustbench_clo.search.pass_counter import PassCounter
from robustbench_clo.search.probing import probe_layer_of
from robustbench_clo.search.verifier import Outcome, Verifier
from robustbench_clo.slicing.cache import SliceCache


class Arena:
    """A batch of images under one threat. `rows` index the images and may repeat. All tensors are on the CPU.

    The arena keeps each image's best edit, so an attack only has to try edits until no row is open.
    """

    def __init__(
        self,
        verifier: Verifier,
        engine: Engine,
        threat: Threat,
        queries: int,
        generator: torch.Generator,
        previous: Arena | None = None,
        report: Callable[[float], None] = lambda share: None,
        trained: Tensor | None = None,
    ) -> None:
        self._verifier, self._engine, self.threat, self.generator = verifier, engine, threat, generator
        self.trained = trained
        """What the attack's `train_patch` returned for this threat."""
        # Copies, so that an attack which writes on them cannot change what the verifier judges.
        self.images, self.labels = verifier.images.to("cpu", copy=True), verifier.labels.clone()
        self.clean_logits, self.target = verifier.clean_logits.clone(), verifier.target
        self.pixels: int = self.images.shape[2] * self.images.shape[3]
        self.batch_size, self.has_gradients = engine.batch_size, engine.gradients
        self.labels_only = engine.labels_only

        self._slice_cache, self._ranking = SliceCache(), ranking_of(engine.module)
        self.tiles: Tensor | None = None
        """[patches, pixels] of the positions in each patch, if the classifier ranks patches by their content."""
        with suppress(CloBenchError):  # an earlier step may resize the image, and its patches need not fit this one
            self.tiles = self._ranking.positions(self.images.shape[2:]) if self._ranking else None
        self._best: BestEdits = BestEdits(verifier, threat, engine.margin_error, previous._best if previous else None)
        self.counter = PassCounter(
            self._best, self.labels != (-1 if self.target is None else self.target), queries, report
        )

    @property
    def queries(self) -> int:
        """The most passes that an image gets."""
        return self.counter.queries

    @property
    def passes(self) -> Tensor:
        """The passes that each image has used."""
        return self.counter.passes

    @property
    def patch(self) -> Patch:
        if not isinstance(self.threat, Patch):
            raise CloBenchError("An attack asked for the patch of a pixel budget. Declare its `threats`.")
        return self.threat

    @property
    def best(self) -> Edits:
        """A copy of each image's best edit so far."""
        best = self._best.edits[torch.arange(len(self.labels))]
        best.positions[~self.threat.fits(best.positions)] = UNUSED
        return best

    @property
    def best_logits(self) -> Tensor:
        fits = self.threat.fits(self._best.edits.positions)
        return torch.where(fits[:, None], self._best.logits, self.clean_logits)

    @property
    def best_margin(self) -> Tensor:
        return self._best.margins.clone()

    @property
    def noise(self) -> Tensor:
        """For each image, how much its margin varies from pass to pass. It is zero unless the model is random."""
        return self._verifier.noise.clone()

    def remaining(self) -> Tensor:
        """Passes left for each image; none once it is won."""
        return self.counter.remaining()

    def stage(self, name: str, queries: int) -> AbstractContextManager[None]:
        """Inside, the arena looks new to an attack: up to `queries` passes an image, and the best edits so far."""
        return self.counter.stage(name, queries)

    @contextmanager
    def narrowed(self, threat: Threat) -> Iterator[None]:
        """Inside, an attack sees this threat, all of whose edits must fit the arena's, as a 2×2 patch fits 4 pixels."""
        outer, self.threat = self.threat, threat
        try:
            yield
        finally:
            self.threat = outer

    def open(self, passes: int = 1) -> Tensor:
        """The rows that are still worth attacking and have at least so many passes left."""
        return (self.remaining() >= passes).nonzero()[:, 0]

    def colors_at(self, rows: Tensor, positions: Tensor) -> Tensor:
        """The clean colours [rows, slots, 3] at positions [rows, slots]."""
        return self.images.flatten(2).mT[rows[:, None], positions]

    def ranks(self, rows: Tensor, edits: Edits) -> Tensor:
        """[rows, patches] of indices into `tiles`, as the classifier orders them under the edits. It costs no pass."""
        if self._ranking is None or self.tiles is None:
            raise CloBenchError("An attack asked for the ranks of a model that ranks nothing. Check `arena.tiles`.")
        ranking, edits = self._ranking, self._verifier.validated(edits)
        painted = (edits[part].paint(self._verifier.images, rows[part]) for part in self._engine.batches(len(rows)))
        return torch.cat([ranking.rank(images) for images in painted]).cpu()

    def margins_of(self, rows: Tensor, logits: Tensor) -> Tensor:
        """How far logits are from the goal: lower is better, and below zero wins. It costs no pass."""
        return self._verifier.margins(rows, logits).nan_to_num(torch.inf, torch.inf)

    def margins(self, rows: Tensor, edits: Edits) -> Tensor:
        """Try edits, at one pass each. Those for which no pass is left are not run, and get infinity."""
        return self.margins_of(rows, self.logits(rows, edits))

    def logits(self, rows: Tensor, edits: Edits) -> Tensor:
        """As `margins`, with all classes' scores. Edits that were not run get NaN."""
        logits = torch.full((len(rows), self.clean_logits.shape[1]), torch.nan)
        paid = self.counter.charge(rows, 1)
        if len(paid):
            rows, edits = rows[paid], self._verifier.validated(edits[paid])
            with self._slice_cache.active():
                found = self._engine.logits(self._verifier.images, rows, edits)
            logits[paid] = self._keep_best(rows, edits, found)
        return logits

    def gradients(self, rows: Tensor, edits: Edits, loss: Loss, edited_only: bool = False) -> tuple[Tensor, Tensor]:
        """As `logits`, with the loss's gradients [rows, 3, height, width] at the edited images. Two passes each.

        `edited_only` promises to read them at the edits' positions alone, which spares a voting model most slices.
        """
        if not self.has_gradients:
            raise NoGradients
        logits = torch.full((len(rows), self.clean_logits.shape[1]), torch.nan)
        gradients = torch.zeros(len(rows), *self.images.shape[1:])
        paid = self.counter.charge(rows, 2)
        if len(paid):
            rows, edits = rows[paid], self._verifier.validated(edits[paid])
            for part, count in self._engine.filled_batches(len(rows)):
                images = edits[part].paint(self._verifier.images, rows[part])
                with self._slice_cache.active((images, edits[part]) if edited_only else None):
                    found = self._engine.gradients_of(images, partial(loss, rows[part]))
                entries = paid[part][:count]
                logits[entries], gradients[entries] = found[0][:count], found[1][:count]
            logits[paid] = self._keep_best(rows, edits, logits[paid])
        return logits, gradients

    def forward(self, rows: Tensor, images: Tensor) -> Tensor:
        """Differentiable logits for whole images, as other libraries want them: one pass, and one for a backward pass.

        An image within the budget is tried as an edit. One without a pass left gets its row's best logits.
        """
        if images.requires_grad and not self.has_gradients:
            raise NoGradients
        logits = self._best.logits[rows] + 0 * images[:, :1, 0, 0]
        paid = self.counter.charge(rows, 1)
        if not len(paid):
            return logits
        rows, images = rows[paid], images[paid]
        with torch.set_grad_enabled(images.requires_grad), self._slice_cache.active():
            ran = torch.cat([self._engine.averaged(images[part].clone()) for part in self._engine.batches(len(rows))])
            ran = ran.cpu()
        sparse, edits = Edits.between(self.images[rows], images, self.threat.count)
        self._keep_best(rows[sparse], self._verifier.validated(edits), ran.detach()[sparse])

        def charge_backward(gradient: Tensor) -> None:
            self.counter.charge(rows, 1)

        if ran.requires_grad:
            ran.register_hook(charge_backward)
        return logits.index_copy(0, paid, ran)

    @property
    def reach(self) -> float | None:
        """How far, in pixels, an edit's effect spreads in the maps of `probe`. None if the model cannot be probed."""
        layer = probe_layer_of(self._engine, self.images.shape[2:])
        return layer.reach if layer else None

    def probe(self, rows: Tensor, base: Edits, variants: Sequence[Edits], loss: Loss) -> Tensor:
        """Maps [rows, variants, height, width] of the estimated change in loss from each row's base to its variants.

        Variants may exceed the budget, and are never judged. It costs two passes, and one for each variant.
        """
        layer = probe_layer_of(self._engine, self.images.shape[2:])
        if layer is None:
            raise NoGradients
        if len(self.counter.charge(rows, 2 + len(variants))) < len(rows):
            raise CloBenchError("An attack probed rows without enough passes left.")
        edits = [self._verifier.validated(each) for each in (base, *variants)]
        maps = [
            layer.effects(self._verifier.images, rows[part], [each[part] for each in edits], loss)[:count]
            for part, count in self._engine.filled_batches(len(rows))
        ]
        return torch.cat(maps)

    def _keep_best(self, rows: Tensor, edits: Edits, logits: Tensor) -> Tensor:
        was_robust = self._best.outcomes == Outcome.ROBUST
        logits = self._best.update(rows, edits, logits)
        self.counter.note_broken((was_robust & (self._best.outcomes != Outcome.ROBUST)).nonzero()[:, 0])
        return logits
