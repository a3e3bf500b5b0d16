"""Model folders: safetensors weights, and a versioned config from which the network is rebuilt. They hold no code."""

import json
import os
from pathlib import Path
from typing import Any, Literal, TypedDict

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from pydantic import BaseModel, Field, with_config
from torch import nn

from robustbench_clo.core.errors import CloBenchError, errors_in, explained
from robustbench_clo.core.files import write_whole
from robustbench_clo.core.types import Size, StoredLabelMap
from robustbench_clo.models.architectures import build_network
from robustbench_clo.models.defended import Defended, defend
from robustbench_clo.models.wrappers import ClassNames, Described, LostFingerprints, Normalized, Preprocessing
from robustbench_clo.plugins.chains import Chain, Stored, joined

FORMAT_VERSION = 1
CONFIG, WEIGHTS, TRAINED_ON = "config.json", "model.safetensors", "trained_on.safetensors"
CHECKPOINTS = "checkpoint.safetensors", "checkpoint-before.safetensors"


class HistoryPoint(BaseModel, frozen=True):
    """The state of training after a step. Loss and accuracy are means over the batches since the point before."""

    step: int
    learning_rate: float
    loss: float
    accuracy: float
    regularization_loss: float
    validation_loss: float | None
    validation_accuracy: float | None
    sparsity: dict[str, float]
    """For each activation layer, the fraction of its outputs that are not positive."""


class FitnessCheck(BaseModel, frozen=True):
    """One fitness test of Deep-CLO. Each ω is the loss under the syllabus divided by the loss under shuffling."""

    step: int
    measure: str
    omega: float
    omega_training: float
    verdict: Literal["continue", "rerun", "terminate"]


class ImageCounts(TypedDict):
    training: int
    validation: int
    test: int


@with_config(extra="allow")
class StoredSettings(TypedDict, total=False):
    """The settings of a training run, and where it ran. The optimiser's settings are stored as extra keys."""

    steps: int
    batch_size: int
    recipe: str
    pretrained: bool
    precision: str
    device: str
    workers: int


class ModelConfig(BaseModel):
    """The content of a model folder's config.json."""

    format: Literal["robustbench-clo model"] = "robustbench-clo model"
    format_version: int = FORMAT_VERSION
    architecture: str
    small_stem: bool
    class_names: list[str] = Field(min_length=2)
    label_map: StoredLabelMap = None
    """The user's mapping from the data's classes to the network's outputs, if there is one."""
    preprocessing: dict[str, Any]
    own_network: bool = False
    """True if the user supplied the network, and must supply it again to load it. `architecture` only names it."""
    defense: Stored = None
    """The defenses' names with all their options, so that a change of defaults cannot change the model."""
    network_size: tuple[int, int] | None = None
    """The size of the network's input behind a defense. `preprocessing` has the size of the image."""
    curriculum: dict[str, Any]
    seed: int
    settings: StoredSettings
    dataset: str | None
    """The data set's name or path, or None if it was a Python object."""
    split: str | None
    """The split in which `evaluate` looks for images that were not trained on."""
    images: ImageCounts
    majority: float = 0.0
    """The largest class's share of the training images, which is the accuracy of guessing."""
    key: str
    """A hash of all that decides the weights."""
    start_loss: float | None = None
    """The loss before training, if the model holds the user's code. If it differs later, that code has changed."""
    stored_images: int = 0
    """How many training images a defense has stored among the weights."""
    lost_fingerprints: list[LostFingerprints] = []
    """The lost fingerprints of the pretrained model that training started from."""
    history: list[HistoryPoint] = []
    checks: list[FitnessCheck] = []
    test_accuracy: float | None = None
    test_key: str = ""
    """A hash of the test images, so that a rerun scores them only if they have changed."""
    test_hits: str = ""
    """A bit for each test image, set if it was classified correctly, in hexadecimal. Studies pair images by it."""
    seconds: float = 0.0

    @property
    def test_outcomes(self) -> NDArray[np.bool_]:
        bits = np.unpackbits(np.frombuffer(bytes.fromhex(self.test_hits), np.uint8))
        return bits[: self.images["test"]].astype(bool)

    @property
    def defenses(self) -> str | None:
        """The defenses as one string."""
        return joined(self.defense)


def is_model_folder(spec: Any) -> bool:
    return isinstance(spec, str | os.PathLike) and (Path(spec).expanduser() / CONFIG).is_file()


def is_unfinished(folder: str | Path) -> bool:
    """Whether the folder holds a checkpoint of an interrupted training."""
    return any((Path(folder).expanduser() / name).is_file() for name in CHECKPOINTS)


def read_config(folder: Path) -> ModelConfig:
    path = folder.expanduser() / CONFIG
    with explained(f"{path} cannot be read"):
        content = json.loads(path.read_bytes())
        if content.get("format") != ModelConfig.model_fields["format"].default:
            raise CloBenchError(
                f"{folder} was not written by `clo-bench train`. Load a timm folder as local-dir:PATH, "
                "and train into another --out."
            )
        if content["format_version"] > FORMAT_VERSION:
            raise CloBenchError(f"{path} was written by a newer release. Upgrade robustbench-clo.")
        return ModelConfig.model_validate(content)


def assemble(
    network: nn.Module, tag: str, preprocessing: Preprocessing, names: ClassNames, defense: Stored, size: Size
) -> Described:
    """Add normalisation and the defenses to a network that takes inputs of `size`.

    The result's `network` attribute holds the weights that a model folder stores.
    """
    plain = Normalized(network, tag, preprocessing, names)
    return plain if defense is None else _defended(plain, tag, preprocessing, names, defense, size)


def _defended(
    network: nn.Module, tag: str, preprocessing: Preprocessing, names: ClassNames, defense: Stored, size: Size
) -> Defended:
    _, height, width = preprocessing["input_size"]
    upscale = None if size == (height, width) else size
    defended = defend(Chain.load_installed(defense), network, (height, width), upscale)
    return Defended(defended, defense, tag, preprocessing, names)


def load_folder(folder: Path, network: nn.Module | None = None, tag: str | None = None) -> Described:
    """Load a model folder. If it was trained around the user's network, pass that as `network`, which is changed.

    The model is named `tag`, or else after the folder.
    """
    config, tag = read_config(folder), tag or folder.resolve().name
    if config.own_network and network is None:
        raise CloBenchError(
            f"{folder} was trained around {config.architecture}, and a model folder runs no code. "
            f"Name that model with --model, and add --checkpoint {folder}"
        )
    if network is not None and not config.own_network:
        raise CloBenchError(f"{folder} holds a whole model. Give it as --model, without --checkpoint.")
    with errors_in(f"{folder} was trained with a defense that cannot be set up here"):
        Chain.load_installed(config.defense)
    with explained(f"The model in {folder} cannot be loaded", f"It was trained as {config.architecture}."):
        size = config.network_size or tuple(config.preprocessing["input_size"][1:])
        if network is None:
            network = build_network(config.architecture, len(config.class_names), size, config.small_stem)
            model = assemble(network, tag, config.preprocessing, config.class_names, config.defense, size)
        else:
            names = getattr(network, "class_names", None)
            model = _defended(network, tag, config.preprocessing, names, config.defense, size)
        load_weights(folder, model)
    model.history, model.lost_fingerprints = config.history, list(config.lost_fingerprints)
    if not (folder / TRAINED_ON).exists():
        lost = LostFingerprints(dataset=config.dataset, split=config.split, test_images=config.images["test"])
        model.lost_fingerprints.append(lost)
    return model


def load_weights(folder: Path, model: Described) -> None:
    model.network.load_state_dict(safetensors.torch.load_file(folder / WEIGHTS))
    if (folder / TRAINED_ON).exists():
        model.trained_on = frozenset(safetensors.torch.load_file(folder / TRAINED_ON)["fingerprints"].tolist())


def save_weights(folder: Path, model: Described) -> None:
    weights = {name: tensor.cpu().contiguous().clone() for name, tensor in model.network.state_dict().items()}
    write_whole(folder / WEIGHTS, safetensors.torch.save(weights))
    write_whole(folder / TRAINED_ON, safetensors.torch.save({"fingerprints": torch.tensor(sorted(model.trained_on))}))


def save_config(folder: Path, config: ModelConfig) -> None:
    """Write the config. Call this last, because a folder that has a config counts as complete."""
    write_whole(folder / CONFIG, config.model_dump_json(indent=1).encode())
