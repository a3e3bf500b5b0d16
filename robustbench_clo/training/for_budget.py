"""Chooses the certified defense to train for a budget, by a short pilot run with each candidate."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from robustbench_clo.core.errors import CloBenchError
from robustbench_clo.core.files import cached, key_of, seed_of
from robustbench_clo.core.randomness import seeded
from robustbench_clo.core.threats import Patch, Threat, threats_of
from robustbench_clo.core.types import Size
from robustbench_clo.evaluation.racing import LARGEST_ROUND, best_of, certified_shares
from robustbench_clo.evaluation.spare_images import wanted_images
from robustbench_clo.models.defended import core_of
from robustbench_clo.models.folder import is_model_folder, read_config
from robustbench_clo.plugins.chains import Chain, listed
from robustbench_clo.runtime.workers import Workers, as_workers, current_workers
from robustbench_clo.slicing.candidates import Cut, cuts_for, masking_for, under_masks
from robustbench_clo.slicing.rules import RULES, RuleName
from robustbench_clo.training.data import Labelled
from robustbench_clo.training.loop import Trainer
from robustbench_clo.training.new_network import NewNetwork
from robustbench_clo.training.options import TrainOptions
from robustbench_clo.training.precision import choose_dtype
from robustbench_clo.training.pretrained_start import PretrainedStart
from robustbench_clo.training.settings import check_choices, choose_settings

VERSION = 2
"""Raise it when the choice changes, so that cached choices are not reused."""
SPARE = 1.3, 1.9, 3
"""Training makes up for much of what smaller slices lose, so more are tried than for a network as it is."""
PILOT_SHARE, PILOT_STEPS = 0.05, 30
"""A pilot run has this share of the run's steps, and at least this many if the run does."""
HELD_OUT_SHARE = 0.2
VALIDATION_IMAGES = 32
SCALE, SCALE_STEP = 3, 32
"""Pretrained weights get their inputs about three times as large, in steps of 32, up to their own size."""

type Start = PretrainedStart | NewNetwork


@dataclass(frozen=True)
class Candidate:
    specs: dict[RuleName, str]
    """The defense under each voting rule. They are trained alike."""
    size: int | None
    """The value of --size that goes with it."""


@dataclass(frozen=True)
class BudgetChoice:
    """The choice of a defense for one training run.

    Attributes:
        options: The run's options.
        budgets: The parsed budgets.
        start_with: Takes the defenses and --size, and returns what a run with them starts from.
        read: Returns the training images for a start.
    """

    options: TrainOptions
    budgets: Sequence[str]
    start_with: Callable[[Chain, int | None], Start]
    read: Callable[[Start], Labelled]
    device: torch.device

    def best(self) -> tuple[str, int | None]:
        """The defense that certifies the most after its pilot run, and its --size."""
        workers, found = current_workers(), None
        plain = self.start_with(Chain(), self.options.size)
        threats = threats_of(self.budgets, plain.framing.size)
        candidates = list(self._candidates(plain, threats))
        if not candidates:
            raise CloBenchError(f"No defense can certify a budget of {threats[0]} on these images. Lower --budget.")
        entries = [(spec, each.size) for each in candidates for spec in each.specs.values()]
        if workers.leads and (found := self._in_folder(entries)) is None:
            key = self._key(plain, entries)
            with as_workers(Workers()):
                found = int(cached(key, lambda: torch.tensor(self._piloted(candidates, threats))))
        return entries[int(workers.gather(found)[0])]

    def _candidates(self, plain: Start, threats: Sequence[Threat]) -> Iterator[Candidate]:
        size, given = plain.framing.size, self.options.size
        # Slices are scaled after the cut, so --size must not scale small images before it.
        cut_size = None if plain.framing.upscale else given
        for cut in cuts_for(threats, size, SPARE):
            resize = self._slice_input(cut, plain)
            yield Candidate({rule: cut.spec(resize, rule) for rule in RULES}, cut_size)
            for spec in under_masks(cut, threats, resize):
                yield Candidate(dict.fromkeys(RULES, spec), cut_size)
        # PatchCleanser's large masks need more training than a pilot of a new network has.
        if (plain.pretrained or not isinstance(threats[0], Patch)) and not self.options.defense:
            is_free = plain.pretrained and plain.framing.upscale and not given and isinstance(plain, NewNetwork)
            side = max(_scaled(size, plain.size)) if is_free else given
            for spec in masking_for(threats, side**2 if side else math.prod(plain.size)):
                yield Candidate(dict.fromkeys(RULES, spec), side)

    def _slice_input(self, cut: Cut, plain: Start) -> Size | None:
        if isinstance(plain, PretrainedStart) or (self.options.size and plain.framing.upscale):
            return plain.size
        return _scaled(cut.partition.slice_size, plain.size) if plain.pretrained else None

    def _in_folder(self, entries: Sequence[tuple[str, int | None]]) -> int | None:
        """The place of the entry of a finished run in --out, which needs no pilots. Its key decides if it is reused."""
        folder = Path(self.options.out)
        if not is_model_folder(folder):
            return None
        stored = listed(read_config(folder).defense)[:1]
        return next((at for at, (spec, _) in enumerate(entries) if [Chain.load(spec).spelt_out] == stored), 0)

    def _key(self, plain: Start, entries: Sequence[tuple[str, int | None]]) -> str:
        options = self.options
        run = check_choices(options), options.recipe, options.precision, options.seed, self.budgets
        model = plain.architecture, plain.pretrained, plain.digests
        return key_of("training choice", VERSION, model, run, entries, self.read(plain).digests)

    def _piloted(self, candidates: Sequence[Candidate], threats: Sequence[Threat]) -> int:
        """The place of the best candidate and rule among all of their pairs."""
        starts, refusals = {}, []
        for at, each in enumerate(candidates):
            try:
                starts[at] = self.start_with(Chain.load(each.specs["plurality"]), each.size)
            except CloBenchError as error:  # the network may not take slices of this size
                refusals.append(error)
        if not starts:
            raise refusals[0]
        shares = [self._pilot(start, threats, done, len(starts)) for done, start in enumerate(starts.values())]
        place, rule = best_of(shares)
        return list(starts)[place] * len(RULES) + list(RULES).index(rule)

    def _pilot(self, start: Start, threats: Sequence[Threat], done: int, total: int) -> Tensor:
        """Train briefly, and return the `certified_shares` of training images that the pilot has not seen."""
        data, seed, device = self.read(start), self.options.seed or 0, self.device
        generator = torch.Generator().manual_seed(seed_of(seed, "pilot"))
        order = torch.randperm(len(data), generator=generator)
        apart = max(1, min(wanted_images(start.framing.pixels), int(HELD_OUT_SHARE * len(data))))
        held_out, rows = order[:apart], order[apart:]
        with seeded(seed_of(seed, "weights"), device), torch.inference_mode(False), torch.enable_grad():
            model = start.build(data.images).to(device)
            settings = choose_settings(
                self.options.recipe or "default",
                check_choices(self.options),
                images=len(data),
                pixels=start.framing.network_pixels,
                batch_norm=any(isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d) for layer in model.modules()),
                pretrained=start.pretrained,
                shuffled=True,
            )
            steps = min(settings.steps, max(PILOT_STEPS, round(PILOT_SHARE * settings.steps)))
            dtype = choose_dtype(self.options.precision, model, start.framing.size, device)
            trainer = Trainer(model, data, settings.model_copy(update={"steps": steps}), seed, device, dtype)
            for step in range(steps):
                self.options.progress("Choosing the defense", (done + step / steps) / total)
                trainer.step(step, rows[torch.randint(len(rows), (settings.batch_size,), generator=generator)])
        certifier = core_of(model.eval())
        batches = (data[each] for each in held_out.split(LARGEST_ROUND))
        return torch.cat(
            [certified_shares(certifier, each.images, each.labels, threats, device) for each in batches], 1
        )


def validation_for(options: TrainOptions, images: int) -> float:
    """The share of validation images. Each is run in all its slices at every point of the history, so few are taken."""
    return min(0.1, VALIDATION_IMAGES / min(images, options.limit or images))


def _scaled(size: Size, largest: Size) -> Size:
    scale = min(SCALE, largest[0] / size[0], largest[1] / size[1])
    height, width = (
        min(most, SCALE_STEP * math.ceil(scale * side / SCALE_STEP)) for side, most in zip(size, largest, strict=True)
    )
    return height, width
