"""Takes a run from its checked options and images to a finished model folder: it trains, fits and tests."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from robustbench_clo.core.errors import explained
from robustbench_clo.core.files import key_of, seed_of
from robustbench_clo.core.randomness import seeded
from robustbench_clo.curricula import Curriculum
from robustbench_clo.curricula.specs import CurriculumSpec
from robustbench_clo.data.catalog import locate_dataset
from robustbench_clo.models.defended import Defended
from robustbench_clo.models.folder import ModelConfig, is_model_folder, is_unfinished
from robustbench_clo.models.modes import frozen, is_plain
from robustbench_clo.models.wrappers import Described, lost_fingerprints, resizing
from robustbench_clo.plugins.chains import Chain
from robustbench_clo.plugins.protocols import Fitted, Hardening
from robustbench_clo.runtime.devices import exact_fp32
from robustbench_clo.runtime.workers import current_workers
from robustbench_clo.training import folders, schedule
from robustbench_clo.training.controller import Controller
from robustbench_clo.training.data import Labelled, Splits
from robustbench_clo.training.loop import Trainer
from robustbench_clo.training.new_network import NewNetwork
from robustbench_clo.training.options import TrainOptions
from robustbench_clo.training.precision import choose_dtype
from robustbench_clo.training.pretrained_start import PretrainedStart
from robustbench_clo.training.schedule import RunLog
from robustbench_clo.training.scoring import loss_and_hits, score
from robustbench_clo.training.settings import Settings, choose_settings
from robustbench_clo.training.stored_images import count_stored_images

START_LOSS_IMAGES = 64
KEY_FIELDS = {"architecture", "small_stem", "class_names", "curriculum", "seed", "settings"}
"""The fields of a config that every run's key includes."""


@dataclass(frozen=True)
class Job:
    """One training run."""

    options: TrainOptions
    start: PretrainedStart | NewNetwork
    defenses: Chain
    curriculum: CurriculumSpec
    chosen: dict[str, Any]
    """The settings that the user gave."""
    device: torch.device

    @property
    def seed(self) -> int:
        return self.options.seed or 0

    @property
    def recipe(self) -> str:
        return self.options.recipe or "default"

    @property
    def fits_only(self) -> bool:
        """Whether the network stays as it is, and only defenses around it are fitted."""
        all_fitted = 0 < len(self.defenses) == len(self.defenses.of(Fitted))
        has_length = self.options.steps or self.options.epochs
        return isinstance(self.start, PretrainedStart) and all_fitted and not has_length

    def adversaries(self) -> list[nn.Module]:
        """Build the adversary of each defense that trains against one."""
        size, classes = self.start.framing.size, len(self.start.classes.names)
        with seeded(seed_of(self.seed, "adversaries"), self.device), torch.inference_mode(False):
            return [link.instance.adversary(size, classes) for link in self.defenses.of(Hardening)]

    def run(self, splits: Splits, adversaries: Sequence[nn.Module], folder: Path, split: str | None) -> None:
        """Train a model or reuse the folder's, test it and save it. `split` is the one that `evaluate` should open."""
        start, training, workers = self.start, splits.training, current_workers()
        with seeded(seed_of(self.seed, "weights"), self.device), torch.inference_mode(False), torch.enable_grad():
            model = start.build(training.images)
            classifier = resizing(model, None if isinstance(model, Defended) else start.framing.upscale)
            settings = self._settings(classifier.to(self.device), len(training))
            config = self._config(model, settings, splits, split)
            log = RunLog(key=self._key(config, training), start_loss=self._start_loss(classifier, training))
            workers.require_same(log.key)
            if workers.gather(is_model_folder(folder))[0]:
                # The data may have moved since, or gained other test images.
                moved = config.model_dump(include={"dataset", "split", "images", "majority"})
                config = folders.reuse(folder, log, model).model_copy(update=moved)
            else:
                dtype = choose_dtype(self.options.precision, classifier, start.framing.size, self.device)
                if self.fits_only:
                    schedule.resume(folder, log, None)  # refuses the folder of another run
                else:
                    trainer = Trainer(classifier, training, settings, self.seed, self.device, dtype, adversaries)
                    log = self._train(trainer, schedule.resume(folder, log, trainer), splits.validation, folder)
                log.seconds += self._fit(classifier, training)
                if workers.leads and not is_unfinished(folder):
                    # A checkpoint marks the folder as ours if the run stops between writing weights and config.
                    schedule.save(log, {}, folder)
                precision = str(dtype).removeprefix("torch.")
                config.settings.update({"precision": precision, "device": self.device.type, "workers": workers.size})
                logged = {name: value for name, value in log if name in ModelConfig.model_fields}
                config = config.model_copy(update=logged)
                config.stored_images = count_stored_images(model, training.images) if workers.leads else 0
                model.trained_on |= splits.fingerprints
            # A test would run every slice or mask, and `certify`, which comes next, would run them again.
            if workers.leads and self.options.budget is None:
                self._test(classifier, splits.test, config)
        workers.wait()
        if workers.leads:
            folders.finish(folder, model, config)
        workers.wait()

    def _config(self, model: Described, settings: Settings, splits: Splits, split: str | None) -> ModelConfig:
        """Return the model's config, with the fields that are known before training."""
        start, is_pretrained = self.start, isinstance(self.start, PretrainedStart)
        used: Any = {"steps": 0} if self.fits_only else settings.model_dump(mode="json")
        return ModelConfig(
            architecture=start.architecture,
            small_stem=start.small_stem,
            class_names=start.classes.names,
            label_map=start.label_map,
            preprocessing=model.preprocessing,
            own_network=start.own_network,
            defense=start.defense,
            network_size=start.size if start.defense or is_pretrained else None,
            curriculum=self.curriculum.stored(),
            seed=self.seed,
            settings=used | {"recipe": self.recipe, "pretrained": start.pretrained},
            dataset=locate_dataset(self.options.dataset),
            split=split,
            images=splits.counts,
            majority=splits.majority,
            key="",
            lost_fingerprints=lost_fingerprints(start.network) if isinstance(start, PretrainedStart) else [],
        )

    def _key(self, config: ModelConfig, training: Labelled) -> str:
        """Return the key that identifies the run.

        It leaves out the device, its default precision and the number of workers, so that a run can resume on another
        machine.
        """
        fields = KEY_FIELDS | ({"defense", "network_size"} if config.network_size else set())
        fields |= {"own_network", "label_map"} if isinstance(self.start, PretrainedStart) else set()
        digests = *training.digests, *self.start.digests, *self.defenses.revisions
        return key_of(config.model_dump(include=fields), self.start.size, self.options.precision, *digests)

    def _test(self, classifier: nn.Module, test: Labelled | None, config: ModelConfig) -> None:
        test_key = key_of(test.digests if test else None)
        # Folders of earlier releases lack the hits.
        if test_key == config.test_key and (config.test_hits or not test):
            return
        self.options.progress("Testing", 0)
        config.test_key, config.test_accuracy, config.test_hits = test_key, None, ""
        if test:
            with explained("The trained model failed on the test images"):
                hits = loss_and_hits(classifier.eval(), test, self.device)[1].numpy()
            config.test_accuracy, config.test_hits = float(hits.mean()), np.packbits(hits).tobytes().hex()

    def _start_loss(self, classifier: nn.Module, training: Labelled) -> float | None:
        """Return the loss before training, which reveals changes in a user's code that no hash covers.

        It is None if the model has only our own code, or is random.
        """
        if is_plain(classifier) and not self.defenses.revisions:
            return None
        rows, losses = torch.arange(0, len(training), -(-len(training) // START_LOSS_IMAGES)), set()
        for seed in (0, 1):
            with frozen(classifier, self.device), seeded(seed, self.device), explained("Training failed"):
                losses.add(score(classifier, training[rows], self.device)[0])
        return losses.pop() if len(losses) == 1 else None

    def _settings(self, classifier: nn.Module, images: int) -> Settings:
        return choose_settings(
            self.recipe,
            self.chosen,
            images=images,
            pixels=self.start.framing.network_pixels,
            batch_norm=any(isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d) for layer in classifier.modules()),
            pretrained=self.start.pretrained,
            shuffled=self.curriculum.name == "none",
        )

    def _train(self, trainer: Trainer, log: RunLog, validation: Labelled, folder: Path) -> RunLog:
        data, progress = trainer.data, self.options.progress
        batch_size, steps = trainer.settings.batch_size, trainer.settings.steps

        @cache
        def sampler_of(spec: CurriculumSpec) -> Curriculum:
            # The trainer takes the first worker's batches, so the other workers need not measure any image.
            spec = spec if current_workers().leads else CurriculumSpec.parse(None)
            return spec.sampler(data.images, data.labels, batch_size, steps, self.seed, str(self.device), progress)

        started = time.perf_counter()
        sampler_of(self.curriculum)
        log.seconds += time.perf_counter() - started
        controller = Controller(self.curriculum, trainer, sampler_of)
        schedule.run(log, trainer, controller, validation, folder, progress)
        return log

    def _fit(self, classifier: nn.Module, training: Labelled) -> float:
        """Fit the defenses that need it on the first worker, innermost first, and return the seconds that it took."""
        started, workers = time.perf_counter(), current_workers()
        for link in reversed(self.defenses.of(Fitted)) if workers.leads else ():
            with (
                frozen(classifier, self.device),
                seeded(seed_of(self.seed, "fit"), self.device),
                exact_fp32(self.device),
                explained(f"{link.name} could not be fitted"),
            ):
                report = partial(self.options.progress, f"Fitting {link.name}")
                link.instance.fit_to(classifier, training.images, training.labels, report)
        return time.perf_counter() - started
