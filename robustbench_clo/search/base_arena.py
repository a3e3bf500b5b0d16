"""The part of an arena that runs whole passes: it counts them, and sends the best edits to the verifier."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

import torch
from torch import Tensor

from robustbench_clo.core.edits import UNUSED, Edits, row_numbers
from robustbench_clo.core.errors import CloBenchError, NoGradients
from robustbench_clo.core.logits import Loss, loss_of
from robustbench_clo.core.regions import Region
from robustbench_clo.core.threats import Patch, Threat, on_device
from robustbench_clo.models.defense_hooks import ranking_of
from robustbench_clo.runtime.engine import Engine
from robustbench_clo.search.best_edits import BestEdits
from robustbench_clo.search.pass_counter import PassCounter
from robustbench_clo.search.verifier import Outcome, Verifier
from robustbench_clo.slicing.cache import SliceCache


class BaseArena:
    """`Arena` describes the attributes, and adds the estimates."""

    def __init__(
        self,
        verifier: Verifier,
        engine: Engine,
        threat: Threat,
        queries: int,
        generator: torch.Generator,
        previous: BaseArena | None = None,
        report: Callable[[float], None] = lambda share: None,
        trained: Tensor | None = None,
    ) -> None:
        self._verifier, self._engine, self.generator = verifier, engine, generator
        self.device = device = generator.device
        self.threat, self.trained = on_device(threat, device), None if trained is None else trained.to(device)
        # These are copies, so that an attack which writes to them cannot change what the verifier judges.
        self.images, self.labels = verifier.images.to(device, copy=True), verifier.labels.to(device, copy=True)
        self.clean_logits, self.target = verifier.clean_logits.to(device, copy=True), verifier.target
        self.targets = None if verifier.targets is None else verifier.targets.to(device, copy=True)
        self.region = self.threat.region or Region.whole(self.images.shape[2:], device)
        self.pixels: int = self.images.shape[2] * self.images.shape[3]
        self.batch_size, self.has_gradients = engine.batch_size, engine.gradients
        self.labels_only = engine.labels_only

        self._slice_cache, self._ranking = SliceCache(), ranking_of(engine.module)
        self.tiles: Tensor | None = None
        with suppress(CloBenchError):  # if the classifier resizes the image first, its patches may not fit this size
            self.tiles = self._ranking.positions(self.images.shape[2:]).to(device) if self._ranking else None
        inherited = previous._best if previous else None
        self._best: BestEdits = BestEdits(verifier, threat, engine.margin_error, inherited, device)
        attacked = self.labels != (-1 if self.targets is None else self.targets)
        self.counter = PassCounter(self._best, attacked, queries, report)

    @property
    def queries(self) -> int:
        """The most passes that an image may use."""
        return self.counter.queries

    @property
    def passes(self) -> Tensor:
        """The passes that each image has used."""
        return self.counter.passes

    @property
    def patch(self) -> Patch:
        """The threat under a patch budget, with its `side`, `random_corners` and `edits`."""
        if not isinstance(self.threat, Patch):
            raise CloBenchError("An attack used `arena.patch` under a pixel budget. Declare the attack's `threats`.")
        return self.threat

    @property
    def best(self) -> Edits:
        """A copy of each image's best edit so far. A search starts with the best edit of the budget before."""
        best = self._best.edits[row_numbers(self.labels)]
        best.positions[~self.threat.fits(best.positions)] = UNUSED
        return best

    @property
    def best_logits(self) -> Tensor:
        """The logits [n, classes] under the edits in `best`."""
        fits = self.threat.fits(self._best.edits.positions)
        return torch.where(fits[:, None], self._best.logits, self.clean_logits)

    @property
    def best_margin(self) -> Tensor:
        """Each image's margin under its best edit so far."""
        return self._best.margins.clone()

    @property
    def noise(self) -> Tensor:
        """For each image, how much its margin varies from pass to pass. It is zero unless the model is random."""
        return self._verifier.noise.to(self.device, copy=True)

    def remaining(self) -> Tensor:
        """Count the passes that each image has left.

        Returns:
            The counts [n]. An image has none left once the attack has succeeded on it.
        """
        return self.counter.remaining()

    def stage(self, name: str, queries: int) -> AbstractContextManager[None]:
        """Let another attack run on a part of the passes, as one stage of a cascade.

        Args:
            name: The stage's name, which is recorded for the images that it breaks.
            queries: The most passes that an image may use in this stage.

        Returns:
            A context manager. Inside it `passes` starts again from zero, and the best edits so far are kept.
        """
        return self.counter.stage(name, queries)

    @contextmanager
    def narrowed(self, threat: Threat) -> Iterator[None]:
        """Show another attack a smaller threat.

        Args:
            threat: A threat all of whose edits fit the arena's own, as a 2×2 patch fits a budget of 4 pixels.

        Returns:
            A context manager, inside which `arena.threat` is the smaller threat.
        """
        outer, self.threat = self.threat, on_device(threat, self.device)
        try:
            yield
        finally:
            self.threat = outer

    def open(self, passes: int = 1) -> Tensor:
        """Find the images that are still worth attacking.

        Args:
            passes: How many passes an image must have left.

        Returns:
            The rows on which the attack has not yet succeeded, and that have at least that many passes left.
        """
        return (self.remaining() >= passes).nonzero()[:, 0]

    def colors_at(self, rows: Tensor, positions: Tensor) -> Tensor:
        """The clean colours [rows, slots, 3] at positions [rows, slots]."""
        return self.images.flatten(2).mT[rows[:, None], positions]

    def ranks(self, rows: Tensor, edits: Edits) -> Tensor:
        """Find the order in which the classifier ranks its patches under edits. It costs no pass, and needs `tiles`.

        Args:
            rows: The image of each edit.
            edits: One edit for each entry of `rows`.

        Returns:
            Indices into `tiles`, as [rows, patches], from the first rank to the last.
        """
        if self._ranking is None or self.tiles is None:
            raise CloBenchError("An attack asked for the ranks of a model that ranks nothing. Check `arena.tiles`.")
        ranking, edits = self._ranking, self._allowed(edits)
        painted = (edits[part].paint(self._verifier.images, rows[part]) for part in self._engine.batches(len(rows)))
        return torch.cat([ranking.rank(images) for images in painted]).to(self.device)

    def margins_of(self, rows: Tensor, logits: Tensor) -> Tensor:
        """Compute how far logits are from the attack's goal. It costs no pass, and can be the loss of `gradients`.

        Args:
            rows: The image that each row of logits belongs to.
            logits: Scores [rows, classes].

        Returns:
            The margins [rows]. Lower is better, and below zero the goal is reached. NaN logits give infinity.
        """
        return self._best.margins_of(rows, logits).nan_to_num(torch.inf, torch.inf)

    def margins(self, rows: Tensor, edits: Edits) -> Tensor:
        """Try edits, at one pass each.

        Args:
            rows: The image of each edit.
            edits: One edit for each entry of `rows`. An edit over budget is scored, but is never a success.

        Returns:
            The margins [rows], as from `margins_of`. An edit for which no pass was left is not run, and gets infinity.
        """
        return self.margins_of(rows, self.logits(rows, edits))

    def logits(self, rows: Tensor, edits: Edits) -> Tensor:
        """Try edits as `margins` does, and return the scores of all classes.

        Args:
            rows: The image of each edit.
            edits: One edit for each entry of `rows`.

        Returns:
            The logits [rows, classes]. An edit for which no pass was left is not run, and gets NaN.
        """
        logits = self._unscored(rows, edits)
        paid = self.counter.charge(rows, 1)
        if len(paid):
            rows, edits = rows[paid], self._allowed(edits[paid])
            with self._slice_cache.active():
                found = self._engine.logits(self._verifier.images, rows, edits)
            logits[paid] = self._keep_best(rows, edits, found)
        return logits

    def gradients(self, rows: Tensor, edits: Edits, loss: Loss, edited_only: bool = False) -> tuple[Tensor, Tensor]:
        """Try edits, and take the gradients of a loss at the edited images. It costs two passes for each edit.

        Args:
            rows: The image of each edit.
            edits: One edit for each entry of `rows`.
            loss: A function from rows and their logits to one value for each, such as `margins_of`.
            edited_only: If true, the gradients are valid only at the edits' positions. A voting model is then faster.

        Returns:
            The logits [rows, classes] and the gradients [rows, 3, height, width]. An edit for which too few passes were
            left gets NaN logits and zero gradients.
        """
        if not self.has_gradients:
            raise NoGradients
        logits = self._unscored(rows, edits)
        gradients = self.images.new_zeros(len(rows), *self.images.shape[1:])
        paid = self.counter.charge(rows, 2)
        if len(paid):
            rows, edits = rows[paid], self._allowed(edits[paid])
            for part, count in self._engine.padded_batches(len(rows)):
                images = edits[part].paint(self._verifier.images, rows[part])
                with self._slice_cache.active((images, edits[part]) if edited_only else None):
                    found = self._engine.gradients_of(images, loss_of(loss, rows[part]))
                entries = paid[part][:count]
                logits[entries], gradients[entries] = (each[:count].to(self.device) for each in found)
            logits[paid] = self._keep_best(rows, edits, logits[paid])
        return logits, gradients

    def forward(self, rows: Tensor, images: Tensor) -> Tensor:
        """Run whole images, for code written against a plain model. Each costs one pass, and one more going backward.

        Args:
            rows: The clean image that each of `images` was made from.
            images: Images [rows, 3, height, width] in [0, 1]. One that is within the budget is also tried as an edit.

        Returns:
            Differentiable logits [rows, classes]. An image for which no pass was left gets its row's best logits.
        """
        if images.requires_grad and not self.has_gradients:
            raise NoGradients
        logits = self._best.logits[rows] + 0 * images[:, :1, 0, 0]
        paid = self.counter.charge(rows, 1)
        if not len(paid):
            return logits
        rows, images = rows[paid], images[paid]
        with torch.set_grad_enabled(images.requires_grad), self._slice_cache.active():
            batches = self._engine.batches(len(rows))
            found = torch.cat([self._engine.averaged(images[part].clone()) for part in batches]).to(self.device)
        in_budget, edits = Edits.between(self.images[rows], images, self.threat.count)
        self._keep_best(rows[in_budget], self._verifier.validated(edits), found.detach()[in_budget])

        def charge_backward(gradient: Tensor) -> None:
            self.counter.charge(rows, 1)

        if found.requires_grad:
            found.register_hook(charge_backward)
        return logits.index_copy(0, paid, found)

    def _unscored(self, rows: Tensor, edits: Edits) -> Tensor:
        require_one_each(rows, edits)
        return self.clean_logits.new_full((len(rows), self.clean_logits.shape[1]), torch.nan)

    def _allowed(self, edits: Edits) -> Edits:
        return self.region.clipped(self._verifier.validated(edits))

    def _keep_best(self, rows: Tensor, edits: Edits, logits: Tensor) -> Tensor:
        was_robust = self._best.outcomes == Outcome.ROBUST
        logits = self._best.update(rows, edits, logits)
        self.counter.note_broken((was_robust & (self._best.outcomes != Outcome.ROBUST)).nonzero()[:, 0])
        return logits


def require_one_each(rows: Tensor, edits: Edits) -> None:
    if len(rows) != len(edits):
        raise CloBenchError(f"An attack gave {len(edits)} edits for {len(rows)} rows. Give one edit for each row.")
