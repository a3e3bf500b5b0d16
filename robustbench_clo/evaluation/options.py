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
MODEL_HELP = "A timm name (name.tag, hf-hub:, local-dir:), googlenet, a folder from `train`, or file.py:factory."
OR_OBJECT = "It may also be a module from RGB images in [0, 1] to logits, or a foolbox or ART model."
PLUGIN_HELP = "A name or file.py:name, with options as in name:a=1,b=2."

# A `type` statement is evaluated only on demand, so `clo-bench --help` does not import torch for these.
type AttackOption = str | Attack | Sequence[str | Attack] | None
type DefenseOption = Defenses | None


@dataclass
class ModelOptions(Options):
    """What is scored. An arm of a study has these."""

    model: Annotated[Any, Option(MODEL_HELP, str, in_python=OR_OBJECT)]
    dataset: Dataset = None
    _: KW_ONLY
    defense: Annotated[
        DefenseOption, Option(f"{PLUGIN_HELP} Of several, the first sees the image first.", list[str])
    ] = None
    checkpoint: Annotated[PathLike | None, Option("Weights for a timm name, or a folder trained around it.", Path)] = (
        None
    )
    size: Annotated[int | None, Option("The side of the network's input.", default="the model's", low=1)] = None
    test_size: Annotated[bool, Option("Use the size and crop that timm publishes for testing.")] = False
    crop: Annotated[float | None, Option("The share of a photo's side to keep.", low=0.1, high=1)] = None
    label_map: Annotated[LabelMap | None, Option("A JSON file from class names to indices, or `sorted`.", str)] = None


@dataclass
class AttackOptions(Options):
    """How it is attacked. An evaluation in a study has these."""

    attack: Annotated[AttackOption, Option(f"{PLUGIN_HELP} Give one or several.", list[str], "npixel or patch")] = None
    _: KW_ONLY
    budget: Annotated[
        Budgets | None, Option("Pixels, as 1,2,4 or 1-16, or patches, as 5% or 5x5.", list[str], "five sizes")
    ] = None
    queries: Annotated[
        int | None, Option("Passes per image and budget.", default="the attack's", low=1, high=MAX_QUERIES)
    ] = None
    limit: Annotated[int | None, Option("Score only this many images.", low=1)] = None
    split: Annotated[str | None, Option("The data set's split.", default="test or validation")] = None
    target: Annotated[int | str | None, Option("A class to aim at, by index or name.", str)] = None
    source: Annotated[Any, Option("Craft the edits on this model, or on `undefended`, and transfer them.", str)] = None
    train_data: Annotated[Any, Option("Images to train a universal patch on.", str, "those not scored")] = None
    restrict_classes: Annotated[bool, Option("Predict among the data set's classes only.")] = False
    skip_certified: Annotated[bool, Option("Trust the certificate, and attack only the other images.")] = False


@dataclass(kw_only=True)
class EvaluateOptions(AttackOptions, ModelOptions):
    seed: Annotated[int, Option("Seeds the attack and the choice of images.", low=0)] = 0
    device: Device = None
    tuned: Annotated[bool, Option("Attack an accelerated copy. The verifier always runs the original.")] = True
    out: Annotated[PathLike | None, Option("The results folder. A second run resumes or reuses it.", Path)] = None
    save_examples: Annotated[PathLike | None, Option("A folder for clean and attacked images.", Path)] = None
    progress: Reporter = no_progress
