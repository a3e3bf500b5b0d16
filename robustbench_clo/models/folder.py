"""Model folders: safetensors weights, and a versioned config from which the network is rebuilt. They hold no code."""

import json
import os
from pathlib import Path
from typing import Any, Literal

import safetensors.torch
import torch
from pydantic import BaseModel, Field

from robustbench_clo.errors import CloBenchError, explained
from robustbench_clo.files import write_whole
from robustbench_clo.models.architectures import build
from robustbench_clo.models.wrappers import Normalized

FORMAT_VERSION = 1
CONFIG, WEIGHTS, CHECKPOINT = "config.json", "model.safetensors", "checkpoint.safetensors"
TRAINED_ON = "trained_on.safetensors"


class Point(BaseModel, frozen=True):
    """The state of training after a step. Loss and accuracy are means over the batches since the point before."""

    step: int
    learning_rate: float
    loss: float
    accuracy: float
    regularization_loss: float
    validation_loss: float | None
    validation_accuracy: float | None
    sparsity: dict[str, float]
    """For each activation layer, the share of its outputs that are not positive."""


class Check(BaseModel, frozen=True):
    """One fitness test of Deep-CLO. Each ω is a loss under the syllabus over that under shuffling."""

    step: int
    measure: str
    omega: float
    omega_training: float
    verdict: Literal["continue", "rerun", "terminate"]


class Config(BaseModel, frozen=True):
    format: Literal["robustbench-clo model"] = "robustbench-clo model"
    format_version: int = FORMAT_VERSION
    architecture: str
    small_stem: bool
    class_names: list[str] = Field(min_length=2)
    preprocessing: dict[str, Any]
    defense: None = None
    curriculum: dict[str, Any]
    seed: int
    settings: dict[str, Any]
    dataset: str | None
    """Where the data was. None for a Python object."""
    split: str | None
    """Where `evaluate` looks for images that were not trained on."""
    images: dict[str, int]
    """How many were for training, validation and test."""
    key: str
    """A hash of all that decides the weights."""
    history: list[Point] = []
    checks: list[Check] = []
    test_accuracy: float | None = None
    seconds: float = 0.0


def is_model_folder(spec: Any) -> bool:
    return isinstance(spec, str | os.PathLike) and (Path(spec).expanduser() / CONFIG).is_file()


def read_config(folder: Path) -> Config:
    path = folder.expanduser() / CONFIG
    with explained(f"{path} cannot be read"):
        content = json.loads(path.read_bytes())
        if content.get("format") != Config.model_fields["format"].default:
            raise CloBenchError(
                f"{folder} was not written by `clo-bench train`. Load a timm folder as local-dir:PATH, "
                "and train into another --out."
            )
        if content["format_version"] > FORMAT_VERSION:
            raise CloBenchError(f"{path} was written by a newer release. Upgrade robustbench-clo.")
        return Config.model_validate(content)


def load_folder(folder: Path) -> Normalized:
    config = read_config(folder)
    with explained(f"The model in {folder} cannot be loaded"):
        _, height, width = config.preprocessing["input_size"]
        network = build(config.architecture, len(config.class_names), (height, width), config.small_stem)
        network.load_state_dict(safetensors.torch.load_file(folder / WEIGHTS))
        model = Normalized(network, folder.resolve().name, config.preprocessing, config.class_names)
        if (folder / TRAINED_ON).exists():
            model.trained_on = frozenset(safetensors.torch.load_file(folder / TRAINED_ON)["fingerprints"].tolist())
    return model


def save_folder(folder: Path, model: Normalized, config: Config) -> None:
    """The config comes last: a folder that has one is complete."""
    weights = {name: tensor.cpu().contiguous().clone() for name, tensor in model.network.state_dict().items()}
    write_whole(folder / WEIGHTS, safetensors.torch.save(weights))
    write_whole(folder / TRAINED_ON, safetensors.torch.save({"fingerprints": torch.tensor(sorted(model.trained_on))}))
    write_whole(folder / CONFIG, config.model_dump_json(indent=1).encode())
