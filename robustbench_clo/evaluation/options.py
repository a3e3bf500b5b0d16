"""The options of `evaluate`. The command line and study files take theirs from here."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Annotated, Any

from robustbench_clo.core.options import Dataset, Device, Option, Options, Reporter
from robustbench_clo.core.types import Budgets, LabelMap, PathLike, no_progress
lazy from robustbench_clo.plugins.chains import Defenses
lazy from robustbench_clo.search.protocols import Attack

MAX_QUERIES = 10_000_000
MODEL_HELP = (
    "Attack this model: a timm name (also hf-hub: or local-dir:), torchvision:NAME, transformers:REPO, googlenet, "
    "an .onnx or .pt2 file, a `train` folder or file.py:name."
)
OR_OBJECT = "It may also be a module or function from images in [0, 1] to logits, or a foolbox or ART model."
ATTACK_HELP = "Run this attack: a name or file.py:name, with any options after a colon, as in sparse-rs:p_init=0.3."
DEFENSE_HELP = "Wrap the model in this defense, written like an attack. Of several, the first sees the image first."
BUDGET_HELP = "Let the attacker change this many pixels, as 1,2,4 or 1-16, or a patch of this size, as 5% or 5x5."
SOURCE_HELP = "Craft the edits on this other model and transfer them. `undefended` is the model without its defense."
QUERIES_HELP = "Allow this many passes through the model for each image and budget. A backward pass counts as one."
LABEL_MAP_HELP = "Match the data's classes to the model's outputs by a JSON file, `sorted`, `numbers` or `from-1`."
TARGET_HELP = "Aim the attack at this class, by index or name, or at a `random` or the `runner-up` class of each image."
REGION_HELP = "Let the attacker change only the pixels that are white in this image."
OR_LIST = "It may also be an instance, or a list of several."

# A `type` statement is evaluated only on demand, so `clo-bench --help` does not import torch for these.
type AttackOption = str | Attack | Sequence[str | Attack] | None
type Channels = str | float | Sequence[float]
type DefenseOption = Defenses | None


@dataclass
class ModelOptions(Options):
    """The options that say which model is scored on which data. Each arm of a study has these."""

    model: Annotated[Any, Option(MODEL_HELP, str, in_python=OR_OBJECT)]
    dataset: Dataset = None
    _: KW_ONLY
    defense: Annotated[DefenseOption, Option(DEFENSE_HELP, list[str], in_python=OR_LIST)] = None
    checkpoint: Annotated[PathLike | None, Option("Load weights from FILE, FILE:KEY or a `train` folder.", Path)] = None
    size: Annotated[int | None, Option("Set the side of the network's input.", default="the model's", low=1)] = None
    test_size: Annotated[bool, Option("Use the input size and crop that timm publishes for testing.")] = False
    crop: Annotated[float | None, Option("Crop photos to this share of their side.", low=0.1, high=1)] = None
    mean: Annotated[Channels | None, Option("Subtract this from images in [0, 1], as in 0.49,0.48,0.45.", str)] = None
    std: Annotated[Channels | None, Option("Then divide them by this, as in 0.25,0.24,0.26.", str)] = None
    label_map: Annotated[LabelMap | None, Option(LABEL_MAP_HELP, str, in_python="It may also be a dictionary.")] = None


@dataclass
class AttackOptions(Options):
    """The options that say how a model is attacked. Each evaluation in a study has these."""

    attack: Annotated[AttackOption, Option(ATTACK_HELP, list[str], "npixel, or patch for a patch", OR_LIST)] = None
    _: KW_ONLY
    budget: Annotated[Budgets | None, Option(BUDGET_HELP, list[str], "1,2,4,8,16 or 1%,2%,5%,10%,25%")] = None
    queries: Annotated[int | None, Option(QUERIES_HELP, default="set by the attack", low=1, high=MAX_QUERIES)] = None
    limit: Annotated[int | None, Option("Score only this many images.", low=1)] = None
    split: Annotated[str | None, Option("Score this split of the data set.", default="test or validation")] = None
    target: Annotated[int | str | None, Option(TARGET_HELP, str)] = None
    region: Annotated[Any, Option(REGION_HELP, Path, in_python="It may also be an array of booleans.")] = None
    source: Annotated[Any, Option(SOURCE_HELP, str)] = None
    train_data: Annotated[Any, Option("Train a universal patch on this data set.", str, "the images not scored")] = None
    restrict_classes: Annotated[bool, Option("Let the model predict only the classes that the data set has.")] = False
    skip_certified: Annotated[bool, Option("Do not attack the images that the defense certifies.")] = False


@dataclass(kw_only=True)
class EvaluateOptions(AttackOptions, ModelOptions):
    seed: Annotated[int, Option("Use this seed for the attack and for the choice of images.", low=0)] = 0
    device: Device = None
    tuned: Annotated[bool, Option("Attack a faster copy of the model. Successes are verified on the original.")] = True
    out: Annotated[PathLike | None, Option("Store the records in this folder. A second run resumes them.", Path)] = None
    save_examples: Annotated[PathLike | None, Option("Save clean and attacked images in this folder.", Path)] = None
    progress: Reporter = no_progress
