"""Deep-CLO's fitness test, which checks whether the curriculum lowers the loss as fast as shuffling would.

A trial trains for a few steps and is then rolled back. ω is the curriculum's loss in its trial, divided by the loss in
a shuffled trial.
"""

from collections.abc import Callable, Sequence
from operator import truediv
from statistics import fmean
from typing import Literal

import torch

from robustbench_clo.curricula import Curriculum
from robustbench_clo.curricula.specs import CurriculumSpec, NoOptions, Ordering
from robustbench_clo.models.folder import FitnessCheck
from robustbench_clo.training.loop import Diverged, Trainer

PROBE_IMAGES, PROBES_PER_TRIAL = 256, 4
MAX_SPAN = 50
DIVERGED_OMEGA = 1e6


class Controller:
    """Runs the fitness tests, and falls back on the next measure, and finally on shuffling, when one fails."""

    def __init__(
        self, spec: CurriculumSpec, trainer: Trainer, sampler_of: Callable[[CurriculumSpec], Curriculum]
    ) -> None:
        self._trainer, self._sampler_of = trainer, sampler_of
        self._candidates = [spec, *spec.backups(), CurriculumSpec("none", NoOptions())]
        self._options = spec.options if isinstance(spec.options, Ordering) else Ordering(checks=0)
        steps, checks = trainer.settings.steps, self._options.checks
        self._due = {steps * check // checks for check in range(checks)}
        self._span = self._options.span or max(self._options.window, min(MAX_SPAN, steps // 40))

    def sampler(self, checks: Sequence[FitnessCheck]) -> Curriculum:
        """Return the sampler that is in use after these tests. Each failed test moves on to the next candidate."""
        return self._sampler_of(self._candidates[_rejected(checks)])

    def check(self, step: int, earlier: Sequence[FitnessCheck]) -> list[FitnessCheck]:
        """If a test is due at this step, try the remaining measures in turn until one passes."""
        remaining = self._candidates[_rejected(earlier) : -1]
        if step not in self._due or not remaining:
            return []
        shuffled = [max(loss, 1e-12) for loss in self._trial(step, self._candidates[-1])]
        checks = []
        for spec in remaining:
            try:
                omega, on_batches = map(truediv, self._trial(step, spec), shuffled, strict=True)
            except Diverged:
                omega = on_batches = DIVERGED_OMEGA
            verdict: Literal["continue", "rerun", "terminate"] = "terminate" if spec is remaining[-1] else "rerun"
            if omega <= 1 + self._options.tolerance:
                verdict = "continue"
            check = FitnessCheck(step=step, measure=spec.name, omega=omega, omega_training=on_batches, verdict=verdict)
            checks.append(check)
            if verdict == "continue":
                break
        return checks

    def _trial(self, first: int, spec: CurriculumSpec) -> tuple[float, float]:
        """Train for a few steps, roll them back, and return the mean loss on fixed images and on the batches.

        Only the first decides the test, since easy batches have a low loss whatever the network has learnt.
        """
        trainer, sampler, before = self._trainer, self._sampler_of(spec), self._trainer.state()
        rows = torch.randperm(len(trainer.data), generator=torch.Generator().manual_seed(0))[:PROBE_IMAGES]
        probe = trainer.data[rows]
        steps = range(first, min(first + self._span, trainer.settings.steps))
        probed = steps[:: -max(1, len(steps) // PROBES_PER_TRIAL)]
        on_probe, on_batches = [], []
        try:
            for step in steps:
                on_batches.append(trainer.step(step, sampler.batch(step))[0])
                if step in probed:
                    on_probe.append(trainer.score(probe)[0])
        finally:
            trainer.restore(before)
        return fmean(on_probe), fmean(on_batches)


def _rejected(checks: Sequence[FitnessCheck]) -> int:
    return sum(check.verdict != "continue" for check in checks)
