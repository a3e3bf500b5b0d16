"""The options of `train`. The command line and study files take theirs from here."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Annotated, Any

from robustbench_clo.core.errors import CloBenchError
from robustbench_clo.core.options import Dataset, Device, Option, Options, Reporter
from robustbench_clo.core.types import Budgets, LabelMap, PathLike, no_progress

FROM_RECIPE = "set by the recipe"
MODEL_HELP = "Train this model: a built-in network such as small-cnn, a timm name, or a trained model to fine-tune."
DEFENSE_HELP = "Train with this defense, as in prosis3d:patch=8. It becomes part of the model."
CURRICULUM_HELP = "Order the images by this measure, as in mi:scope=dataset. `random` paces a random order."
BUDGET_HELP = "Train the defense that certifies the most against this many pixels, as 4, or a patch, as 2% or 5x5."
PRETRAINED_HELP = "Fine-tune timm's pretrained weights. A model given as name.tag implies this."
OR_LIST = "It may also be a list of several."
RECIPE_HELP = "Take the hyperparameters from this recipe: default, dissertation or hardness."
VALIDATION_HELP = "Set this share of the training images apart for validation."


@dataclass(kw_only=True)
class TrainingOptions(Options):
    """The options that say how a network is trained. The `train` table of a study's arm has these."""

    curriculum: Annotated[str | None, Option(CURRICULUM_HELP, default="none")] = None
    pretrained: Annotated[bool | None, Option(PRETRAINED_HELP, flags=("--pretrained",))] = None
    recipe: Annotated[str | None, Option(RECIPE_HELP, default="`default`")] = None
    steps: Annotated[int | None, Option("Train for this many updates, instead of a number of epochs.")] = None
    epochs: Annotated[float | None, Option("Train for this many epochs.", default="10")] = None
    optimizer: Annotated[str | None, Option("Optimise with sgd, adam or adagrad.", default=FROM_RECIPE)] = None
    learning_rate: Annotated[
        float | None, Option("Set the peak learning rate.", default=FROM_RECIPE, flags=("--learning-rate", "--lr"))
    ] = None
    batch_size: Annotated[int | None, Option("Use this many images in each update.", default=FROM_RECIPE)] = None
    weight_decay: Annotated[float | None, Option("Set the weight decay of the kernels.", default=FROM_RECIPE)] = None
    augment: Annotated[bool | None, Option("Mirror and shift the images at random.", default=FROM_RECIPE)] = None
    validation: Annotated[float | None, Option(VALIDATION_HELP, default="0.1", low=0.0, high=0.5)] = None
    precision: Annotated[str | None, Option("Train in float32 or bfloat16.", default="bfloat16 where native")] = None
    limit: Annotated[int | None, Option("Use only this many images of each split.", low=2)] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.precision not in (None, "float32", "bfloat16"):
            raise CloBenchError(f"--precision {self.precision} is unknown. Give float32 or bfloat16.")


@dataclass
class TrainOptions(TrainingOptions):
    model: Annotated[Any, Option(MODEL_HELP, str, in_python="It may also be a module, of which a copy is trained.")]
    dataset: Dataset
    out: Annotated[PathLike, Option("Save the model in this folder. A second run resumes or reuses it.", Path)]
    _: KW_ONLY
    defense: Annotated[str | Sequence[str] | None, Option(DEFENSE_HELP, list[str], in_python=OR_LIST)] = None
    budget: Annotated[Budgets | None, Option(BUDGET_HELP, list[str])] = None
    size: Annotated[int | None, Option("Set the side of the network's input.", default="automatic", low=1)] = None
    label_map: Annotated[
        LabelMap | None, Option("Map classes to a trained model's outputs, as in `evaluate`.", str)
    ] = None
    seed: Annotated[int, Option("Use this seed for the weights, the order and the augmentation.", low=0)] = 0
    device: Device = None
    progress: Reporter = no_progress
