"""The options of `certify`. The command line takes its own from here."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from robustbench_clo.core.options import Device, Option, Reporter
from robustbench_clo.core.types import Budgets, PathLike, no_progress
from robustbench_clo.evaluation.options import MODEL_HELP, OR_LIST, OR_OBJECT, DefenseOption, ModelOptions

BUDGET_HELP = "Prove that this many pixels cannot change the label, as 4 or 1,2,4, or a patch, as 2% or 32x32."
DEFENSE_HELP = "Use this certified defense, as in volumizer:grid=3,resize=224."
CHOOSE_ON_HELP = "Choose the defense on this data set."
FIGURE_HELP = "Draw certified accuracy against the budget in this .png, .svg or .pdf file."


@dataclass(kw_only=True)
class CertifyOptions(ModelOptions):
    model: Annotated[Any, Option(MODEL_HELP.replace("Attack", "Certify"), str, in_python=OR_OBJECT)] = field(
        kw_only=False
    )
    defense: Annotated[DefenseOption, Option(DEFENSE_HELP, list[str], "the model's own, or chosen", OR_LIST)] = None
    budget: Annotated[Budgets, Option(BUDGET_HELP, list[str], "1")] = 1
    limit: Annotated[int | None, Option("Score only this many images.", low=1)] = None
    split: Annotated[str | None, Option("Score this split of the data set.", default="test or validation")] = None
    choose_on: Annotated[Any, Option(CHOOSE_ON_HELP, str, "images of --dataset that are not scored")] = None
    restrict_classes: Annotated[bool, Option("Let the model predict only the classes that the data set has.")] = False
    seed: Annotated[int, Option("Use this seed for the choice of images.", low=0)] = 0
    device: Device = None
    out: Annotated[PathLike | None, Option("Store the records in this folder. A second run resumes them.", Path)] = None
    figure: Annotated[PathLike | None, Option(FIGURE_HELP, Path, "a PNG file in --out")] = None
    progress: Reporter = no_progress
