"""The options of the public `evaluate`: those for one model, widened to several, and the files to hand on."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Annotated, Any

from robustbench_clo.core.options import Option
from robustbench_clo.core.types import PathLike
from robustbench_clo.evaluation.options import MODEL_HELP, OR_OBJECT, EvaluateOptions

TABLE_HELP = "Write the table of models by budgets to this .csv, .md or .tex file."
REPORT_HELP = "Write a page on the model for non-specialists to this .html file. It holds images of the data set."
BOARD_HELP = "Score the model on the images, budgets and effort of the board in this folder, and rank it there."

type Paths = PathLike | Sequence[PathLike]


@dataclass
class ReportOptions(EvaluateOptions):
    model: Annotated[Any, Option(MODEL_HELP, list[str], in_python=f"{OR_OBJECT} A list compares several.")]
    _: KW_ONLY
    board: Annotated[PathLike | None, Option(BOARD_HELP, Path)] = None
    table: Annotated[Paths | None, Option(TABLE_HELP, list[Path], in_python="It may also be a list.")] = None
    report: Annotated[PathLike | None, Option(REPORT_HELP, Path)] = None
