"""The notes under a table of results, which say what the numbers do and do not show."""

from collections.abc import Sequence

from robustbench_clo.evaluation.task import Task
from robustbench_clo.models.adapting import notes_on_adapting
from robustbench_clo.records.scores import Row
from robustbench_clo.search.checks import UNKNOWN_TRAINING
from robustbench_clo.search.verifier import MAJORITY_VOTES

NOTE_FOR_FLAG = {
    "probabilities": "The {model} returns probabilities, which saturate. Attacks used the logits before them, "
    "or else their logarithms.",
    "saturated": "The {model} bends its logits, as a sigmoid or a clamp does. Attacks used them from before that.",
    "labels-only": "The {model} gives only labels, and no layer with its logits was found. `npixel`, `patch` and "
    "`standard` then search on its decisions, which needs more passes, and other attacks only guess. These rows "
    "may overstate its robustness. Have it return logits if you can.",
    "hidden-gradients": "The {model}'s gradients are zero or missing. Attacks took them from inside it, "
    "past the steps that hide them.",
    "no-gradients": "The {model} gives no gradients. Attacks that need them fell back on a score-based search.",
    "random": "The {model} is random. Attacks average several draws in each pass, and a scored model's label "
    f"is the majority of {MAJORITY_VOTES} other draws.",
    "scores-beat-gradients": "A score-based search broke clearly more images than gradients did: the gradients may "
    "mislead, or the effort is too low. Trust only a worst case that includes one, such as `standard`.",
    UNKNOWN_TRAINING: "The {model}'s trained_on.safetensors is missing, so images that it was trained on cannot be "
    "left out, and would flatter it. The leaderboard does not rank these rows.",
    "chance": "The {model}'s clean accuracy is at chance. Check the labels (--label-map), the weights and the "
    "normalisation (--mean and --std).",
}


def notes_on(task: Task, rows: Sequence[Row]) -> list[str]:
    """Return the notes that apply to these rows."""
    notes = list(notes_on_adapting(task.network, task.undefended))
    if task.vocabulary.matches:
        notes.append(f"Classes were matched by name: {task.vocabulary.matches}. --label-map overrides that.")
    for target in sorted({row.target for row in rows if isinstance(row.target, int)}):
        if (name := task.vocabulary.name_of(target)) != f"class {target}":
            notes.append(f"The target, class {target}, is {name}.")
    if task.normalisation_doubt:
        notes.append(task.normalisation_doubt)
    for flag in dict.fromkeys(flag for row in rows for flag in row.flags):
        model = "source" if flag.startswith("source-") else "model"
        notes.append(NOTE_FOR_FLAG[flag.removeprefix("source-")].format(model=model))
    if all(row.setting == "non-adaptive" for row in rows):
        notes.append("No attack searched on the scored model, so attack accuracy does not show that it is robust.")
    notes += [f"The {row.budget} patch of {row.attack} is saved as {row.patch_file}." for row in rows if row.patch_file]
    if not all(row.converged for row in rows):
        advice = "" if all(row.attack.startswith("standard") for row in rows) else ", and use `standard`"
        notes.append(
            "Where a row has not converged (≤), successes were still arriving, or the attack is too weak to tell: "
            f"accuracy and β are upper bounds. Raise --queries{advice}."
        )
    if task.uncertified:
        notes.append(f"The model has no certificate: {task.uncertified}.")
    if (limit := getattr(task.certifier, "largest_budget", None)) and any(row.certified_acc == 0 for row in rows):
        notes.append(f"With these options, the defense certifies no more than {limit}.")
    if task.trained_on:
        notes.append(f"The model was trained on {task.trained_on:,} of these images, which flatters it.")
    if task.image_set.is_demo:
        notes.append(
            "The default 20 photos are a small sample, with a short effort unless you give --queries. For figures "
            "to report, use --dataset imagenette, imagenet or a folder of class folders, with --limit if need be."
        )
    if hasattr(task.network, "pretrained_cfg"):
        notes.append(
            "This bare timm network was given images in [0, 1], with no normalisation. If it was trained with one, "
            "give --mean and --std."
        )
    if rows[0].restricted_classes:
        notes.append("Predictions are restricted to the data set's classes.")
    return notes
