"""How much accuracy does a classifier keep when a few pixels, or one patch, belong to an attacker?"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from robustbench_clo.arena import Arena
    from robustbench_clo.drawing import draw
    from robustbench_clo.edits import Edits
    from robustbench_clo.errors import CloBenchError
    from robustbench_clo.evaluation import evaluate
    from robustbench_clo.inspection import inspect
    from robustbench_clo.models import load_model
    from robustbench_clo.models.volumetric import to_3d
    from robustbench_clo.patch_training import PatchTraining
    from robustbench_clo.prosis import Prosis
    from robustbench_clo.protocols import Attack, Defense
    from robustbench_clo.registry import available
    from robustbench_clo.reports.api import leaderboard
    from robustbench_clo.studies.api import ablate, study
    from robustbench_clo.team import workers
    from robustbench_clo.training.api import train
    from robustbench_clo.verification import verify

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

# Importing torch takes seconds, and `clo-bench --help` must not wait for it.
_HOMES = {
    "Arena": "arena",
    "Attack": "protocols",
    "CloBenchError": "errors",
    "Defense": "protocols",
    "Edits": "edits",
    "PatchTraining": "patch_training",
    "Prosis": "prosis",
    "ablate": "studies.api",
    "available": "registry",
    "draw": "drawing",
    "evaluate": "evaluation",
    "inspect": "inspection",
    "leaderboard": "reports.api",
    "load_model": "models",
    "study": "studies.api",
    "to_3d": "models.volumetric",
    "train": "training.api",
    "verify": "verification",
    "workers": "team",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
