"""How much accuracy does a classifier keep when a few pixels, or one patch, belong to an attacker?"""

# Importing torch takes seconds, and `clo-bench --help` must not wait for it.
lazy from robustbench_clo.arena import Arena
lazy from robustbench_clo.drawing import draw
lazy from robustbench_clo.edits import Edits
lazy from robustbench_clo.errors import CloBenchError
lazy from robustbench_clo.evaluation import evaluate
lazy from robustbench_clo.inspection import inspect
lazy from robustbench_clo.models import load_model
lazy from robustbench_clo.models.volumetric import to_3d
lazy from robustbench_clo.patch_training import PatchTraining
lazy from robustbench_clo.prosis import Prosis
lazy from robustbench_clo.protocols import Attack, Defense
lazy from robustbench_clo.registry import available
lazy from robustbench_clo.reports.api import leaderboard
lazy from robustbench_clo.studies.api import ablate, study
lazy from robustbench_clo.team import workers
lazy from robustbench_clo.training.api import train
lazy from robustbench_clo.verification import verify

__all__ = [
    "Arena",
    "Attack",
    "CloBenchError",
    "Defense",
    "Edits",
    "PatchTraining",
    "Prosis",
    "ablate",
    "available",
    "draw",
    "evaluate",
    "inspect",
    "leaderboard",
    "load_model",
    "study",
    "to_3d",
    "train",
    "verify",
    "workers",
]
