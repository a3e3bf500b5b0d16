"""An attack's view of the classifier, which counts its passes and sends its best edits to the verifier."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial

import torch
from torch import Tensor

from robustbench_clo.core.edits import UNUSED, Edits
from robustbench_clo.core.errors import CloBenchError, NoGradients
from robustbench_clo.core.logits import Loss
from robustbench_clo.core.regions import Region
from robustbench_clo.core.threats import Patch, Threat
from robustbench_clo.models.defense_hooks import ranking_of
from robustbench_clo.runtime.engine import Engine
from robustbench_clo.search.best_edits import BestEdits
from robustbench_clo.search.pass_counter import PassCounter
from robustbench_clo.search.probing import TokenProbe, probe_layer_of
from robustbench_clo.search.verifier import Outcome, Verifier
from robustbench_clo.search.windows import MAX_CHANGES, Step, Windows, corners_around, window_cost
from robustbench_clo.slicing.cache import SliceCache


class Arena:
    """A batch of images under one threat, in which an attack tries edits.

    The arena counts passes and keeps each image's best edit, so an attack only has to try edits until no row is open.
    A pass is one forward or backward run of the classifier on one image. `rows` index the images and may repeat. All
    tensors are on the CPU. `evaluate` builds the arenas, and hands them to the attack's `run`.

    Attributes:
        images: The clean images [n, 3, height, width], in [0, 1].
        labels: Their labels [n].
        clean_logits: Their logits [n, classes].
        targets: The class to aim at for each image [n], or None if any wrong class is a success.
        target: That class, if it is the same for all images. Else None.
        region: The pixels that may change, with `mask`, `positions` and `draw`. Edits lose their pixels outside it.
        pixels: The number of pixels in an image.
        threat: What an edit may change. `kind` is "pixels" or "patch", and `count` is the number of pixels allowed.
        generator: The attack's source of randomness.
        has_gradients: If false, asking for gradients ends the attack, and a score-based search gets its passes.
        labels_only: Whether the logits are one-hot.
        tiles: The positions [patches, pixels] in each patch, if the classifier ranks patches by content. Else None.
        trained: What the attack's `train_patch` returned for this threat, if it has that method.

    Example:
        >>> import torch
        >>> def run(arena: Arena) -> None:
        ...     while len(rows := arena.open()):
        ...         shape = len(rows), arena.threat.count
        ...         positions = torch.randint(arena.pixels, shape, generator=arena.generator)
        ...         arena.margins(rows, Edits(positions, torch.ones(*shape, 3)))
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
        # These are copies, so that an attack which writes to them cannot change what the verifier judges.
        self.images, self.labels = verifier.images.to("cpu", copy=True), verifier.labels.clone()
        self.clean_logits, self.target = verifier.clean_logits.clone(), verifier.target
        self.targets = None if verifier.targets is None else verifier.targets.clone()
        self.region = threat.region or Region.whole(self.images.shape[2:])
        self.pixels: int = self.images.shape[2] * self.images.shape[3]
        self.batch_size, self.has_gradients = engine.batch_size, engine.gradients
        self.labels_only = engine.labels_only

        self._slice_cache, self._ranking = SliceCache(), ranking_of(engine.module)
        self.tiles: Tensor | None = None
        with suppress(CloBenchError):  # if the classifier resizes the image first, its patches may not fit this size
            self.tiles = self._ranking.positions(self.images.shape[2:]) if self._ranking else None
        self._best: BestEdits = BestEdits(verifier, threat, engine.margin_error, previous._best if previous else None)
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
        best = self._best.edits[torch.arange(len(self.labels))]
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
        return self._verifier.noise.clone()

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
        outer, self.threat = self.threat, threat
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
        return torch.cat([ranking.rank(images) for images in painted]).cpu()

    def margins_of(self, rows: Tensor, logits: Tensor) -> Tensor:
        """Compute how far logits are from the attack's goal. It costs no pass, and can be the loss of `gradients`.

        Args:
            rows: The image that each row of logits belongs to.
            logits: Scores [rows, classes].

        Returns:
            The margins [rows]. Lower is better, and below zero the goal is reached. NaN logits give infinity.
        """
        return self._verifier.margins(rows, logits).nan_to_num(torch.inf, torch.inf)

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
        logits = torch.full((len(rows), self.clean_logits.shape[1]), torch.nan)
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
        logits = torch.full((len(rows), self.clean_logits.shape[1]), torch.nan)
        gradients = torch.zeros(len(rows), *self.images.shape[1:])
        paid = self.counter.charge(rows, 2)
        if len(paid):
            rows, edits = rows[paid], self._allowed(edits[paid])
            for part, count in self._engine.padded_batches(len(rows)):
                images = edits[part].paint(self._verifier.images, rows[part])
                with self._slice_cache.active((images, edits[part]) if edited_only else None):
                    part_logits, part_gradients = self._engine.gradients_of(images, partial(loss, rows[part]))
                entries = paid[part][:count]
                logits[entries], gradients[entries] = part_logits[:count], part_gradients[:count]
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
            found = torch.cat([self._engine.averaged(images[part].clone()) for part in batches]).cpu()
        in_budget, edits = Edits.between(self.images[rows], images, self.threat.count)
        self._keep_best(rows[in_budget], self._verifier.validated(edits), found.detach()[in_budget])

        def charge_backward(gradient: Tensor) -> None:
            self.counter.charge(rows, 1)

        if found.requires_grad:
            found.register_hook(charge_backward)
        return logits.index_copy(0, paid, found)

    @property
    def reach(self) -> float | None:
        """How far, in pixels, an edit's effect spreads in the maps of `probe`. None if the model cannot be probed."""
        layer = probe_layer_of(self._engine, self.images.shape[2:])
        return layer.reach if layer else None

    @property
    def probes_tokens(self) -> bool:
        """Whether each cell in the maps of `probe` is one token of a transformer, with the effect of its own pixels."""
        return isinstance(probe_layer_of(self._engine, self.images.shape[2:]), TokenProbe)

    def probe(self, rows: Tensor, base: Edits, variants: Sequence[Edits], loss: Loss) -> Tensor:
        """Estimate the effects of many distant pixels at once. It needs a `reach` that is not None.

        Each row costs two passes, and one more for each variant.

        Args:
            rows: The images to probe. Each must have enough passes left.
            base: The edit to compare with, for each entry of `rows`.
            variants: Other edits of the same rows. They may exceed the budget, and never count as a success.
            loss: A function from rows and their logits to one value for each, such as `margins_of`.

        Returns:
            Maps [rows, variants, height, width] of how much each place changes the loss from the base to the variant.
            They have the resolution of an inner layer, which may be lower than the image's.
        """
        layer = probe_layer_of(self._engine, self.images.shape[2:])
        if layer is None:
            raise NoGradients
        if len(self.counter.charge(rows, 2 + len(variants))) < len(rows):
            raise CloBenchError("An attack probed rows without enough passes left.")
        edits = [self._allowed(each) for each in (base, *variants)]
        maps = []
        for part, count in self._engine.padded_batches(len(rows)):
            maps.append(layer.effects(self._verifier.images, rows[part], [each[part] for each in edits], loss)[:count])
        return torch.cat(maps)

    def window_passes(self, side: int, windows: int) -> int:
        """Find what a call of `screen` or `refine` costs for each row.

        Args:
            side: The side of the square that changes.
            windows: How many windows run: one for each change in `screen`, and two for each step in `refine`.

        Returns:
            One pass for the base edit plus the windows' share, rounded up. It is 0 if the model must run whole.
        """
        cost = window_cost(self._engine, self.images.shape[2:], side)
        return 0 if cost is None else 1 + math.ceil(windows * cost)

    def screen(self, rows: Tensor, base: Edits, changes: Edits, side: int) -> tuple[Tensor, Tensor]:
        """Try a base edit, and estimate the logits under many small changes to it, from a window around each.

        Each row must have the `window_passes` left that this costs.

        Args:
            rows: The images to screen.
            base: The edit to start from, for each entry of `rows`.
            changes: Pixels [rows, changes, slots] to paint over the base, one change at a time. There may be 128.
            side: The side of a square that holds each change.

        Returns:
            The base's logits [rows, classes], and the estimates [rows, changes, classes], which are never a success.
        """
        count = changes.positions.shape[1] if changes.positions.ndim == 3 else 0
        if len(changes) != len(rows) or not 0 < count <= MAX_CHANGES:
            raise CloBenchError(f"`screen` needs positions [rows, changes, slots], with 1 to {MAX_CHANGES} changes.")
        if not len(rows):
            return self.clean_logits[rows], self.clean_logits[rows, None].repeat(1, count, 1)
        changes = self._allowed(Edits(changes.positions.flatten(0, 1), changes.colors.flatten(0, 1)))
        corners = corners_around(changes, self.images.shape[2:], side).reshape(len(rows), count, 2)
        base, windows = self._windows(rows, base, corners, side, count, reused=False)
        estimates = windows.logits_under(changes)
        logits = self._keep_best(rows, base, windows.base_logits)  # the verifier's, if the base is near success
        return logits, estimates + (logits - windows.base_logits)[:, None]

    def refine(self, rows: Tensor, base: Edits, corners: Tensor, loss: Loss, steps: int, step: Step) -> Tensor:
        """Try a patch, and then follow estimated gradients of its contents, from a window around it.

        Each row must have the `window_passes` left that this costs.

        Args:
            rows: The images whose patches are refined.
            base: The patch to start from, for each entry of `rows`.
            corners: The patches' top left corners [rows, 2].
            loss: A function from rows and their logits to one value for each, such as `margins_of`.
            steps: How often `step` is called.
            step: Takes the estimated losses [rows] and gradients [rows, 3, side, side], and returns the next contents.

        Returns:
            The logits [rows, classes] under `base`. The later contents are not tried, and are never a success.
        """
        if not self.has_gradients:
            raise NoGradients
        if steps < 1 or corners.shape != (len(rows), 2) or ((corners < 0) | (corners >= self.patch.places)).any():
            raise CloBenchError("`refine` needs at least one step, and for each row a corner inside the image.")
        if not len(rows):
            return self.clean_logits[rows]
        base, windows = self._windows(rows, base, corners[:, None], self.patch.side, 2 * steps, reused=True)
        windows.descend(partial(loss, rows), self.region.allows(self.patch.positions(corners)), steps, step)
        return self._keep_best(rows, base, windows.base_logits)

    def _windows(
        self, rows: Tensor, base: Edits, corners: Tensor, side: int, runs: int, reused: bool
    ) -> tuple[Edits, Windows]:
        passes = self.window_passes(side, runs)
        if not passes or len(self.counter.charge(rows, passes)) < len(rows):
            raise CloBenchError("An attack asked for windows that the model or the passes left do not allow.")
        base = self._allowed(base)
        return base, Windows(self._engine, base.paint(self._verifier.images, rows), corners, side, reused)

    def _allowed(self, edits: Edits) -> Edits:
        return self.region.clipped(self._verifier.validated(edits))

    def _keep_best(self, rows: Tensor, edits: Edits, logits: Tensor) -> Tensor:
        was_robust = self._best.outcomes == Outcome.ROBUST
        logits = self._best.update(rows, edits, logits)
        self.counter.note_broken((was_robust & (self._best.outcomes != Outcome.ROBUST)).nonzero()[:, 0])
        return logits
