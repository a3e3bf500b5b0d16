"""The options of `train`. The command line and study files take theirs from here."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Annotated, Any

from robustbench_clo.core.errors import CloBenchError
from robustbench_clo.core.options import Dataset, Device, Option, Options, Reporter
from robustbench_clo.core.types import LabelMap, PathLike, no_progress

FROM_RECIPE = "the recipe's"
MODEL_HELP = "small-cnn or another of our networks, a timm name, or a trained model."


@dataclass(kw_only=True)
class TrainingOptions(Options):
    """How a network is trained. The `train` table of a study's arm has these."""

    curriculum: Annotated[str | None, Option("A measure, as mi:scope=dataset, or `random`.", default="none")] = None
    pretrained: Annotated[
        bool | None, Option("Fine-tune timm's weights. A name.tag implies it.", flags=("--pretrained",))
    ] = None
    recipe: Annotated[str | None, Option("default, dissertation or hardness.", default="default")] = None
    steps: Annotated[int | None, Option("The length of the training in updates.")] = None
    epochs: Annotated[float | None, Option("The length of the training in epochs.", default="10")] = None
    optimizer: Annotated[str | None, Option("sgd, adam or adagrad.", default=FROM_RECIPE)] = None
    learning_rate: Annotated[
        float | None, Option("The peak rate.", default=FROM_RECIPE, flags=("--learning-rate", "--lr"))
    ] = None
    batch_size: Annotated[int | None, Option("Images per update.", default=FROM_RECIPE)] = None
    weight_decay: Annotated[float | None, Option("It acts on kernels only.", default=FROM_RECIPE)] = None
    augment: Annotated[bool | None, Option("Mirror and shift the images.", default=FROM_RECIPE)] = None
    validation: Annotated[float | None, Option("The share of images set apart.", default="0.1", low=0.0, high=0.5)] = (
        None
    )
    precision: Annotated[str | None, Option("float32 or bfloat16.", default="bfloat16 where native")] = None
    limit: Annotated[int | None, Option("Use only this many of the training images.", low=2)] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.precision not in (None, "float32", "bfloat16"):
            raise CloBenchError(f"--precision {self.precision} is unknown. Give float32 or bfloat16.")


@dataclass
class TrainOptions(TrainingOptions):
    model: Annotated[Any, Option(MODEL_HELP, str, in_python="It may also be a module, of which a copy is trained.")]
    dataset: Dataset
    out: Annotated[PathLike, Option("The model folder. A second run resumes or reuses it.", Path)]
    _: KW_ONLY
    defense: Annotated[str | Sequence[str] | None, Option("One or several, as prosis3d:patch=8.", list[str])] = None
    size: Annotated[int | None, Option("The side of the network's input.", default="set by the images", low=1)] = None
    label_map: Annotated[LabelMap | None, Option("For a trained model, as for `evaluate`.", str)] = None
    seed: Annotated[int, Option("Seeds the weights, the order and the augmentation.", low=0)] = 0
    device: Device = None
    progress: Reporter = no_progress
