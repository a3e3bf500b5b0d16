"""From checked options and images to a finished model folder: training, fitting and the test."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from robustbench_clo.chains import Chain
from robustbench_clo.curricula import Curriculum
from robustbench_clo.curricula.specs import Spec
from robustbench_clo.engine import exact_fp32
from robustbench_clo.errors import explained
from robustbench_clo.files import key_of, seed_of
from robustbench_clo.models.defended import Defended
from robustbench_clo.models.folder import Config, is_model_folder, is_unfinished
from robustbench_clo.models.modes import borrowed, is_plain
from robustbench_clo.models.wrappers import lost_fingerprints, resizing
from robustbench_clo.protocols import Fitted, Hardening, Progress
from robustbench_clo.randomness import seeded
from robustbench_clo.team import current_team
from robustbench_clo.training import course, folders
from robustbench_clo.training.controller import Controller
from robustbench_clo.training.data import Labelled, Splits
from robustbench_clo.training.given import Given
from robustbench_clo.training.loop import Trainer
from robustbench_clo.training.model import Design
from robustbench_clo.training.precision import choose_dtype
from robustbench_clo.training.scoring import score
from robustbench_clo.training.settings import Settings, choose_settings
from robustbench_clo.training.stored_images import count_stored_images

REPLAYED_IMAGES = 64


@dataclass(frozen=True)
class Job:
    design: Given | Design
    defenses: Chain
    curriculum: Spec
    recipe: str
    chosen: dict[str, Any]
    """The settings that the user gave."""
    fits_only: bool
    """True if the network stays as it is."""
    seed: int
    precision: str | None
    device: torch.device
    progress: Progress

    def adversaries(self) -> list[nn.Module]:
        size, classes = self.design.framing.size, len(self.design.classes.names)
        with seeded(seed_of(self.seed, "adversaries"), self.device), torch.inference_mode(False):
            return [link.instance.adversary(size, classes) for link in self.defenses.of(Hardening)]

    def run(self, splits: Splits, adversaries: Sequence[nn.Module], folder: Path, origin: dict[str, Any]) -> None:
        """`origin` is the config's entries on where the images came from."""
        design, training, team = self.design, splits.training, current_team()
        with seeded(seed_of(self.seed, "weights"), self.device), torch.inference_mode(False), torch.enable_grad():
            model = design.start(training.images)
            classifier = resizing(model, None if isinstance(model, Defended) else design.framing.upscale)
            settings = self._settings(classifier.to(self.device), len(training))
            run = self._described(settings)
            # The device, its precision and the number of workers are left out, so that a run can move.
            key = key_of(run, design.size, self.precision, *training.digests, *design.digests, *self.defenses.revisions)
            log = course.Log(key=key, start_loss=self._start_loss(classifier, training))
            team.require_same(log.key)
            if team.gather(is_model_folder(folder))[0]:
                run = folders.reuse(folder, log, model).model_dump()
            else:
                dtype = choose_dtype(self.precision, classifier, design.framing.size, self.device)
                if self.fits_only:
                    course.resume(folder, log, None)  # refuses the folder of another run
                else:
                    trainer = Trainer(classifier, training, settings, self.seed, self.device, dtype, adversaries)
                    log = self._train(trainer, course.resume(folder, log, trainer), splits.validation, folder)
                log.seconds += self._fit(classifier, training)
                if team.leads and not is_unfinished(folder):
                    course.save(log, {}, folder)  # or weights without a config would pass for another program's
                run["settings"] |= {"precision": str(dtype).removeprefix("torch."), "device": self.device.type}
                run["settings"] |= {"workers": team.size}
                run |= log.model_dump(include={"key", "start_loss", "history", "checks", "seconds"})
                run["stored_images"] = count_stored_images(model, training.images) if team.leads else 0
                run["lost_fingerprints"] = lost_fingerprints(design.network) if isinstance(design, Given) else []
                run["preprocessing"], model.trained_on = model.preprocessing, model.trained_on | splits.fingerprints
            # Also for a finished folder, since the data may have moved or gained other test images.
            run |= origin | {"images": splits.counts, "majority": splits.majority}
            test_key = key_of(splits.test.digests if splits.test else None)
            if team.leads and run.get("test_key") != test_key:
                self.progress("Testing", 0)
                with explained("The trained model failed on the test images"):
                    accuracy = score(classifier.eval(), splits.test, self.device)[1] if splits.test else None
                run |= {"test_accuracy": accuracy, "test_key": test_key}
        team.wait()
        if team.leads:
            folders.finish(folder, model, Config(**run))
        team.wait()

    def _start_loss(self, classifier: nn.Module, training: Labelled) -> float | None:
        """No hash sees all that others' code depends on. None for our own code, and for a random model."""
        if is_plain(classifier) and not self.defenses.revisions:
            return None
        rows, losses = torch.arange(0, len(training), -(-len(training) // REPLAYED_IMAGES)), set()
        for seed in (0, 1):
            with borrowed(classifier, self.device), seeded(seed, self.device), explained("Training failed"):
                losses.add(score(classifier, Labelled(training.images[rows], training.labels[rows]), self.device)[0])
        return losses.pop() if len(losses) == 1 else None

    def _settings(self, classifier: nn.Module, images: int) -> Settings:
        return choose_settings(
            self.recipe,
            self.chosen,
            images=images,
            pixels=self.design.framing.network_pixels,
            batch_norm=any(isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d) for layer in classifier.modules()),
            pretrained=self.design.pretrained,
            shuffled=self.curriculum.name == "none",
        )

    def _described(self, settings: Settings) -> dict[str, Any]:
        used = {"steps": 0} if self.fits_only else settings.model_dump(mode="json")
        return self.design.described() | {
            "class_names": self.design.classes.names,
            "curriculum": self.curriculum.stored(),
            "seed": self.seed,
            "settings": used | {"recipe": self.recipe, "pretrained": self.design.pretrained},
        }

    def _train(self, trainer: Trainer, log: course.Log, validation: Labelled, folder: Path) -> course.Log:
        data, sizes = trainer.data, (trainer.settings.batch_size, trainer.settings.steps)

        @cache
        def sampler_of(spec: Spec) -> Curriculum:
            # The trainer takes the leader's batches, so the others need not measure any image.
            spec = spec if current_team().leads else Spec.parse(None)
            report = partial(self.progress, "Measuring images")
            return spec.sampler(data.images, data.labels, *sizes, self.seed, str(self.device), report)

        started = time.perf_counter()
        sampler_of(self.curriculum)
        log.seconds += time.perf_counter() - started
        controller = Controller(self.curriculum, trainer, sampler_of)
        course.run(log, trainer, controller, validation, folder, partial(self.progress, "Training"))
        return log

    def _fit(self, classifier: nn.Module, training: Labelled) -> float:
        """The leader fits the defenses that ask for it, from the network outwards. Returns the seconds that it took."""
        started, team = time.perf_counter(), current_team()
        for link in reversed(self.defenses.of(Fitted)) if team.leads else ():
            with (
                borrowed(classifier, self.device),
                seeded(seed_of(self.seed, "fit"), self.device),
                exact_fp32(self.device),
                explained(f"{link.name} could not be fitted"),
            ):
                report = partial(self.progress, f"Fitting {link.name}")
                link.instance.fit_to(classifier, training.images, training.labels, report)
        return time.perf_counter() - started
