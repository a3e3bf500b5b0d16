"""`export` writes a classifier, with its normalisation and its vote, as a file that runs without this package."""

import io
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from robustbench_clo.core.errors import CloBenchError, explained, whole_number
from robustbench_clo.core.files import write_report
from robustbench_clo.core.types import PathLike, Size
from robustbench_clo.data.framing import MAX_SIDE, MIN_SIDE
from robustbench_clo.evaluation.choosing import place_of_automatic
from robustbench_clo.models.adapting import adapted
from robustbench_clo.models.defended import Defended, core_of, defend
from robustbench_clo.models.extras import require_extra
from robustbench_clo.models.identity import fixed_images
from robustbench_clo.models.loading import load_model
from robustbench_clo.models.modes import copy_if_possible, dry_run
from robustbench_clo.models.pretrained import preprocessing_of
from robustbench_clo.models.stages import agree
from robustbench_clo.plugins.chains import Chain, Defenses

FORMATS = ".pt2", ".onnx"


class _Exported(nn.Module):
    """Runs a classifier without the shortcuts that depend on the images, which a graph cannot record."""

    def __init__(self, classifier: nn.Module) -> None:
        super().__init__()
        self.classifier: Any = core_of(classifier)

    def forward(self, images: Tensor) -> Any:
        return getattr(self.classifier, "without_shortcuts", self.classifier)(images)


def export(
    model: Any,
    out: PathLike,
    *,
    defense: Defenses | None = None,
    checkpoint: PathLike | None = None,
    size: int | None = None,
    mean: Any = None,
    std: Any = None,
) -> Size:
    """Write a classifier and its defense as one `.pt2` or `.onnx` file, which gives the same scores.

    The file takes any number of RGB images as float32 [n, 3, height, width] in [0, 1].

    Args:
        model: The model, in any form that `load_model` takes, such as a folder from `train`.
        out: The file to write. Its ending chooses the format.
        defense: The defense to put around the model, as `certify` names it.
        checkpoint: The weights to load into `model`.
        size: The side of the images, before any scaling. The default is that of the model's input.
        mean: What to subtract from the images, as in `load_model`.
        std: What to divide them by after that.

    Returns:
        The height and width of the images that the file takes.

    Raises:
        CloBenchError: The classifier cannot be recorded as a graph, or the graph gives other scores.

    Example:
        >>> export("runs/voting", "voting.onnx")
        (32, 32)
    """
    file = Path(out).expanduser()
    if file.suffix.lower() not in FORMATS or file.is_dir():
        raise CloBenchError(f"--out {file} must be a file that ends in {' or '.join(FORMATS)}.")
    if isinstance(model, str | Path) and Path(model).expanduser().resolve() == file.resolve():
        raise CloBenchError(f"--out {file} is the model itself. Name another file.")
    if is_onnx := file.suffix.lower() == ".onnx":
        require_extra("onnx", "An ONNX file")
    whole_number("size", size, MIN_SIDE, MAX_SIDE)
    if place_of_automatic(defense) is not None:  # its default cut is not the one that `certify` chose
        raise CloBenchError("`export` does not choose the volumizer's options. Give those that `certify` printed.")
    defenses = Chain.load(defense)
    for link in defenses.needs_training:
        raise CloBenchError(f"{link.name} must be trained first. Export the folder that `train` writes.")
    classifier, sides = _classifier(load_model(model, checkpoint, mean=mean, std=std), defenses, size)
    with dry_run(classifier), explained("The model cannot be exported"), warnings.catch_warnings(action="ignore"):
        images = fixed_images(sides)
        expected = classifier(images.clone())
        batch = {"images": {0: torch.export.Dim.DYNAMIC}}
        program = torch.export.export(_Exported(classifier).eval(), (images[:2].clone(),), dynamic_shapes=batch)
        if not agree(program.module()(images.clone()), expected):
            raise CloBenchError("The exported graph gives other scores than the model. Is the model random?")
        content = _as_onnx(program) if is_onnx else _as_pt2(program)
    write_report(file, content)
    return sides


def _classifier(network: nn.Module, defenses: Chain, size: int | None) -> tuple[nn.Module, Size]:
    """The network behind its defenses, and the size of its images."""
    preprocessing = preprocessing_of(network, test_size=False)
    own = tuple(preprocessing["input_size"][1:]) if preprocessing else None
    if (sides := (size, size) if size else own) is None:
        raise CloBenchError("The model does not say how large its images are. Give --size.")
    if isinstance(network, Defended) and sides != own:
        raise CloBenchError("The model's defense is built for one size of image. Leave out --size.")
    network = adapted(copy_if_possible(network).cpu(), own or sides)
    return defend(defenses, network, sides, None if own == sides else own), sides


def _as_pt2(program: torch.export.ExportedProgram) -> bytes:
    torch.export.save(program, buffer := io.BytesIO())
    return buffer.getvalue()


def _as_onnx(program: torch.export.ExportedProgram) -> bytes:
    converted: Any = torch.onnx.export(program, input_names=["images"], output_names=["scores"], verbose=False)
    return bytes(converted.model_proto.SerializeToString())
