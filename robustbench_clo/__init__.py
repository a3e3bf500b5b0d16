"""Measure how much accuracy an image classifier keeps when an attacker changes a few pixels or one patch."""

# Importing torch takes seconds, and `clo-bench --help` must not wait for it.
lazy from robustbench_clo.certification.api import certify
lazy from robustbench_clo.certification.exporting import export
lazy from robustbench_clo.core.edits import Edits
lazy from robustbench_clo.core.errors import CloBenchError
lazy from robustbench_clo.evaluation.verification import verify
lazy from robustbench_clo.listing import available
lazy from robustbench_clo.models.loading import load_model
lazy from robustbench_clo.models.volumetric import to_3d
lazy from robustbench_clo.plotting.drawing import draw
lazy from robustbench_clo.plugins.protocols import Defense
lazy from robustbench_clo.reports.api import leaderboard
lazy from robustbench_clo.reports.evaluating import evaluate
lazy from robustbench_clo.runtime.workers import workers
lazy from robustbench_clo.search.arena import Arena
lazy from robustbench_clo.search.protocols import Attack, PatchTraining
lazy from robustbench_clo.slicing.prosis import Prosis
lazy from robustbench_clo.studies.api import ablate, study
lazy from robustbench_clo.training.api import train
lazy from robustbench_clo.training.inspection import inspect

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
    "certify",
    "draw",
    "evaluate",
    "export",
    "inspect",
    "leaderboard",
    "load_model",
    "study",
    "to_3d",
    "train",
    "verify",
    "workers",
]
