"""An attack's view of the classifier: counted, accelerated and watched by the referee."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

import torch
from torch import Tensor

from robustbench_clo.edits import UNUSED, Edits
from robustbench_clo.engine import Engine
from robustbench_clo.errors import CloBenchError, NoGradients
from robustbench_clo.offers import ranking_of
from robustbench_clo.probing import Tap, tap_of
from robustbench_clo.recall import Recall
from robustbench_clo.referee import Outcome, Referee
from robustbench_clo.standings import Standings
from robustbench_clo.threats import Patch, Threat

Loss = Callable[[Tensor, Tensor], Tensor]
"""From rows and their logits to one value each."""


class Arena:
    """A batch of images under one threat. `rows` index the images and may repeat. All tensors are on the CPU.

    The arena keeps each image's best edit, so an attack only has to try edits until no row is open.
    """

    def __init__(
        self,
        referee: Referee,
        engine: Engine,
        threat: Threat,
        queries: int,
        generator: torch.Generator,
        previous: Arena | None = None,
        on_passes: Callable[[Arena], None] = lambda arena: None,
        trained: Tensor | None = None,
    ) -> None:
        self._referee, self._engine, self._on_passes = referee, engine, on_passes
        self.threat, self.queries, self.generator = threat, queries, generator
        self.trained = trained
        """What the attack's `train_patch` returned for this threat."""
        # Copies, so that an attack which writes on them cannot change what the referee judges.
        self.images, self.labels = referee.images.to("cpu", copy=True), referee.labels.clone()
        self.clean_logits, self.target = referee.clean_logits.clone(), referee.target
        self.pixels: int = self.images.shape[2] * self.images.shape[3]
        self.batch_size, self.has_gradients = engine.batch_size, engine.gradients
        self.labels_only = engine.labels_only

        self._recall, self._ranking = Recall(), ranking_of(engine.module)
        self.tiles: Tensor | None = None
        """[patches, pixels] of the positions in each patch, if the classifier ranks patches by their content."""
        with suppress(CloBenchError):  # an earlier step may resize the image, and its patches need not fit this one
            self.tiles = (
                self._ranking.positions((self.images.shape[2], self.images.shape[3])) if self._ranking else None
            )

        inherited = previous._standings if previous else None
        self._standings: Standings = Standings(referee, threat, engine.margin_error, inherited)
        self._playing = self.labels != (-1 if self.target is None else self.target)
        self.passes = torch.zeros(len(self.labels), dtype=torch.long)
        self._stage, self._passes_before_stage, self._all_queries = "", torch.zeros_like(self.passes), queries
        self._limits = torch.full_like(self.passes, queries)
        self.found_at = torch.zeros_like(self.passes)
        self.found_in = [""] * len(self.labels)
        self.midway_margin = self.best_margin

    @property
    def patch(self) -> Patch:
        if not isinstance(self.threat, Patch):
            raise CloBenchError("An attack asked for the patch of a pixel budget. Declare its `threats`.")
        return self.threat

    @property
    def best(self) -> Edits:
        """A copy of each image's best edit so far."""
        best = self._standings.edits[torch.arange(len(self.labels))]
        best.positions[~self.threat.fits(best.positions)] = UNUSED
        return best

    @property
    def best_logits(self) -> Tensor:
        fits = self.threat.fits(self._standings.edits.positions)
        return torch.where(fits[:, None], self._standings.logits, self.clean_logits)

    @property
    def best_margin(self) -> Tensor:
        return self._standings.margins.clone()

    @property
    def stage_name(self) -> str:
        return self._stage

    @property
    def noise(self) -> Tensor:
        """For each image, how much its margin varies from pass to pass. It is zero unless the model is random."""
        return self._referee.noise.clone()

    @property
    def share_done(self) -> float:
        left = (self._all_queries - self._passes_before_stage - self.passes) * self._undecided()
        return 1 - float(left.float().mean()) / self._all_queries

    def remaining(self) -> Tensor:
        """Passes left for each image; none once it is won."""
        return (self._limits - self.passes) * self._undecided()

    def _undecided(self) -> Tensor:
        return self._playing & (self._standings.outcomes != Outcome.WON)

    def leave_out(self, images: Tensor) -> None:
        """The images under this mask are not attacked."""
        self._playing &= ~images

    @contextmanager
    def stage(self, name: str, queries: int) -> Iterator[None]:
        """Inside, the arena looks new to an attack: up to `queries` passes an image, and the best edits so far."""
        outer = self._stage, self._passes_before_stage, self.queries, self._limits
        spent = self.passes
        self._limits = self.remaining().clamp(max=queries)
        self.queries = int(self._limits.max())
        self._stage, self._passes_before_stage = name, self._passes_before_stage + spent
        self.passes = torch.zeros_like(spent)
        try:
            yield
        finally:
            self._stage, self._passes_before_stage, self.queries, self._limits = outer
            self.passes += spent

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
        ranking, edits = self._ranking, self._referee.admit(edits)
        painted = (edits[part].paint(self._referee.images, rows[part]) for part in self._engine.batches(len(rows)))
        return torch.cat([ranking.rank(images) for images in painted]).cpu()

    def margins_of(self, rows: Tensor, logits: Tensor) -> Tensor:
        """How far logits are from the goal: lower is better, and below zero wins. It costs no pass."""
        return self._referee.margins(rows, logits).nan_to_num(torch.inf, torch.inf)

    def margins(self, rows: Tensor, edits: Edits) -> Tensor:
        """Try edits, at one pass each. Those for which no pass is left are not run, and get infinity."""
        return self.margins_of(rows, self.logits(rows, edits))

    def logits(self, rows: Tensor, edits: Edits) -> Tensor:
        """As `margins`, with all classes' scores. Edits that were not run get NaN."""
        logits = torch.full((len(rows), self.clean_logits.shape[1]), torch.nan)
        paid = self._charge(rows, 1)
        if len(paid):
            rows, edits = rows[paid], self._referee.admit(edits[paid])
            with self._recall.active():
                found = self._engine.logits(self._referee.images, rows, edits)
            logits[paid] = self._watch(rows, edits, found)
        return logits

    def gradients(self, rows: Tensor, edits: Edits, loss: Loss, edited_only: bool = False) -> tuple[Tensor, Tensor]:
        """As `logits`, with the loss's gradients [rows, 3, height, width] at the edited images. Two passes each.

        `edited_only` promises to read them at the edits' positions alone, which spares a voting model most slices.
        """
        if not self.has_gradients:
            raise NoGradients
        logits = torch.full((len(rows), self.clean_logits.shape[1]), torch.nan)
        gradients = torch.zeros(len(rows), *self.images.shape[1:])
        paid = self._charge(rows, 2)
        if len(paid):
            rows, edits = rows[paid], self._referee.admit(edits[paid])
            for part, count in self._engine.filled_batches(len(rows)):
                images = edits[part].paint(self._referee.images, rows[part])
                with self._recall.active((images, edits[part]) if edited_only else None):
                    found = self._engine.gradients_of(images, partial(loss, rows[part]))
                entries = paid[part][:count]
                logits[entries], gradients[entries] = found[0][:count], found[1][:count]
            logits[paid] = self._watch(rows, edits, logits[paid])
        return logits, gradients

    def forward(self, rows: Tensor, images: Tensor) -> Tensor:
        """Differentiable logits for whole images, as other libraries want them: one pass, and one for a backward pass.

        An image within the budget is tried as an edit. One without a pass left gets its row's best logits.
        """
        if images.requires_grad and not self.has_gradients:
            raise NoGradients
        logits = self._standings.logits[rows] + 0 * images[:, :1, 0, 0]
        paid = self._charge(rows, 1)
        if not len(paid):
            return logits
        rows, images = rows[paid], images[paid]
        with torch.set_grad_enabled(images.requires_grad), self._recall.active():
            ran = torch.cat([self._engine.averaged(images[part].clone()) for part in self._engine.batches(len(rows))])
            ran = ran.cpu()
        sparse, edits = Edits.between(self.images[rows], images, self.threat.count)
        self._watch(rows[sparse], self._referee.admit(edits), ran.detach()[sparse])

        def charge_backward(gradient: Tensor) -> None:
            self._charge(rows, 1)

        if ran.requires_grad:
            ran.register_hook(charge_backward)
        return logits.index_copy(0, paid, ran)

    @property
    def reach(self) -> float | None:
        """How far, in pixels, an edit's effect spreads in the maps of `probe`. None if the model cannot be probed."""
        tap = tap_of(self._engine, self.images.shape[2:])
        return tap.reach if tap else None

    def probe(self, rows: Tensor, base: Edits, variants: Sequence[Edits], loss: Loss) -> Tensor:
        """Maps [rows, variants, height, width] of the estimated change in loss from each row's base to its variants.

        Variants may exceed the budget, and are never judged. It costs two passes, and one for each variant.
        """
        tap = tap_of(self._engine, self.images.shape[2:])
        if tap is None:
            raise NoGradients
        if len(self._charge(rows, 2 + len(variants))) < len(rows):
            raise CloBenchError("An attack probed rows without enough passes left.")
        edits = [self._referee.admit(each) for each in (base, *variants)]
        return torch.cat(
            [
                self._effects(tap, rows[part], [each[part] for each in edits], loss)[:count]
                for part, count in self._engine.filled_batches(len(rows))
            ]
        )

    def _effects(self, tap: Tap, rows: Tensor, edits: Sequence[Edits], loss: Loss) -> Tensor:
        """Probe one batch, in halves if the whole fails."""
        painted = (each.paint(self._referee.images, rows) for each in edits)
        effects = tap.effects(next(painted), painted, partial(loss, rows))
        if effects is not None or len(rows) == 1:
            return torch.zeros(1, len(edits) - 1, *tap.map_size) if effects is None else effects
        halves = slice(len(rows) // 2), slice(len(rows) // 2, None)
        return torch.cat([self._effects(tap, rows[half], [each[half] for each in edits], loss) for half in halves])

    def _charge(self, rows: Tensor, cost: int) -> Tensor:
        """Spend passes on as many entries of `rows` as their images can afford, and return those entries' indices."""
        ranked, order = rows.sort(stable=True)
        turn = torch.empty_like(rows)
        turn[order] = torch.arange(1, len(rows) + 1) - torch.searchsorted(ranked, ranked)
        paid = (turn * cost <= self.remaining()[rows]).nonzero()[:, 0]
        first_half = 2 * (self._passes_before_stage + self.passes) <= self._all_queries
        self.midway_margin = torch.where(first_half, self._standings.margins, self.midway_margin)
        self.passes += cost * rows[paid].bincount(minlength=len(self.passes))
        self._on_passes(self)
        return paid

    def _watch(self, rows: Tensor, edits: Edits, logits: Tensor) -> Tensor:
        held = self._standings.outcomes == Outcome.HELD
        logits = self._standings.watch(rows, edits, logits)
        fallen = (held & (self._standings.outcomes != Outcome.HELD)).nonzero()[:, 0]
        self.found_at[fallen] = (self._passes_before_stage + self.passes)[fallen]
        for row in fallen.tolist():
            self.found_in[row] = self._stage
        return logits
