"""What a reader must know beside the numbers."""

from collections.abc import Sequence

from robustbench_clo.data.catalog import SAMPLE
from robustbench_clo.scores import Row
from robustbench_clo.task import Task


def notes_on(task: Task, rows: Sequence[Row]) -> list[str]:
    notes = []
    if task.vocabulary.matches:
        notes.append(f"Classes were matched by name: {task.vocabulary.matches}. --label-map overrides that.")
    if rows[0].target is not None:
        notes.append(f"The target, class {rows[0].target}, is {task.vocabulary.name_of(rows[0].target)}.")
    if not all(row.converged for row in rows):
        notes.append(
            "Where a row has not converged (≤), the effort ran out before successes had stopped arriving: "
            "accuracy and β are upper bounds. Raise --queries."
        )
    if task.source.name == SAMPLE:
        notes.append(
            "These 20 photos are a small sample, and its default effort is cut to keep the run short. For figures "
            "to report, use --dataset imagenette, imagenet or a folder of class folders, with --limit if need be."
        )
    if rows[0].clean_acc_ci[0] <= 1 / len(task.classes) and rows[0].clean_acc < 0.5 and rows[0].n >= 10:
        notes.append("Clean accuracy is at chance. Check the labels (--label-map), the weights and the normalisation.")
    if hasattr(task.network, "pretrained_cfg"):
        notes.append(
            "This bare timm network was given images in [0, 1], with no normalisation. If it was trained with one, "
            "load it by name, with --checkpoint for your own weights."
        )
    if rows[0].restricted_classes:
        notes.append("Predictions are restricted to the data set's classes.")
    return notes
