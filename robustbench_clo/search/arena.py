"""An attack's view of the classifier: whole passes, and estimates that cost a part of one."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from robustbench_clo.core.edits import Edits
from robustbench_clo.core.errors import CloBenchError, NoGradients
from robustbench_clo.core.logits import Loss
from robustbench_clo.search.base_arena import BaseArena, require_one_each
from robustbench_clo.search.probing import TokenProbe, probe_layer_of
from robustbench_clo.search.windows import MAX_CHANGES, Step, Windows, corners_around, window_cost


class Arena(BaseArena):
    """A batch of images under one threat, in which an attack tries edits.

    The arena counts passes and keeps each image's best edit, so an attack only has to try edits until no row is open.
    A pass is one forward or backward run of the classifier on one image. `rows` index the images and may repeat.
    `evaluate` builds the arenas, and hands them to the attack's `run`.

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
        device: Where all tensors lie. It is the CPU, unless the attack declares `on_device`.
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
        if steps < 1 or corners.shape != (len(rows), 2) or (corners != self.patch.within(corners)).any():
            raise CloBenchError("`refine` needs at least one step, and for each row a corner inside the image.")
        if not len(rows):
            return self.clean_logits[rows]
        base, windows = self._windows(rows, base, corners[:, None], self.patch.side, 2 * steps, reused=True)
        windows.descend(partial(loss, rows), self.region.allows(self.patch.positions(corners)), steps, step)
        return self._keep_best(rows, base, windows.base_logits)

    def _windows(
        self, rows: Tensor, base: Edits, corners: Tensor, side: int, runs: int, reused: bool
    ) -> tuple[Edits, Windows]:
        require_one_each(rows, base)
        passes = self.window_passes(side, runs)
        if not passes or len(self.counter.charge(rows, passes)) < len(rows):
            raise CloBenchError("An attack asked for windows that the model or the passes left do not allow.")
        base = self._allowed(base)
        return base, Windows(self._engine, base.paint(self._verifier.images, rows), corners, side, reused)
