"""The hyperparameters of a training run. They come from a recipe, unless the user sets them."""

from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from robustbench_clo.core.errors import CloBenchError, unknown_name
from robustbench_clo.training.options import TrainingOptions

EPOCHS = 10
RATES = {"sgd": 0.15, "adam": 1e-3, "adagrad": 0.01}
WARM_UP = 0.2


class Settings(BaseModel, frozen=True, allow_inf_nan=False):
    optimizer: Literal["sgd", "adam", "adagrad"]
    learning_rate: float = Field(gt=0)
    batch_size: int = Field(ge=2)
    steps: int = Field(ge=1, le=10**9)
    weight_decay: float = Field(ge=0)
    momentum: float = 0.9
    nesterov: bool = True
    label_smoothing: float = 0.1
    augment: bool = True
    decay: tuple[float, int] | None = None
    """The factor by which the learning rate falls, and the number of steps between falls.

    With None, the rate warms up and then falls linearly to zero.
    """

    def rate(self, step: int) -> float:
        if self.decay:
            return self.learning_rate * self.decay[0] ** (step // self.decay[1])
        done = (step + 0.5) / self.steps
        return self.learning_rate * min(done / WARM_UP, (1 - done) / (1 - WARM_UP))


PLAIN_SGD = {"optimizer": "sgd", "nesterov": False, "label_smoothing": 0}
RECIPES: dict[str, dict[str, Any]] = {
    "default": {},
    "dissertation": {**PLAIN_SGD, "learning_rate": 0.01, "batch_size": 8},
    "hardness": {
        **PLAIN_SGD,
        "learning_rate": 0.03,
        "batch_size": 100,
        "steps": 3500,
        "weight_decay": 0.01,
        "momentum": 0,
        "augment": False,
        "decay": (1 / 1.1, 100),
    },
}
HARDNESS_VANILLA: dict[str, Any] = {"learning_rate": 0.035, "decay": (1 / 1.8, 600)}
"""The settings that differ when the `hardness` recipe runs without a curriculum."""


def check_choices(options: TrainingOptions) -> dict[str, Any]:
    """Return the hyperparameters that the user has set, after checking that they are in range."""
    if (recipe := options.recipe) is not None and recipe not in RECIPES:
        raise unknown_name("recipe", recipe, RECIPES, f"Choose from: {', '.join(RECIPES)}.")
    names = *Settings.model_fields, "epochs"
    given = {name: value for name, value in options.given(TrainingOptions).items() if name in names}
    if "steps" in given and "epochs" in given:
        raise CloBenchError("Give --steps or --epochs, not both.")
    if not 0 < given.get("epochs", 1) <= 10**5:
        raise CloBenchError(f"--epochs {given['epochs']} is out of range: give a number above 0, up to 100,000.")
    try:
        Settings(**{"optimizer": "sgd", "learning_rate": 1, "batch_size": 2, "steps": 1, "weight_decay": 0, **given})
    except ValidationError as error:
        first = error.errors()[0]
        raise CloBenchError(f"--{str(first['loc'][0]).replace('_', '-')} {first['input']}: {first['msg']}.") from error
    return given


def choose_settings(
    recipe: str, given: dict[str, Any], *, images: int, pixels: int, batch_norm: bool, pretrained: bool, shuffled: bool
) -> Settings:
    """Combine the recipe with the `given` settings, and fill in the rest to suit the network and the data."""
    chosen: dict[str, Any] = RECIPES[recipe] | (HARDNESS_VANILLA if recipe == "hardness" and shuffled else {}) | given
    # Without batch norm, or when fine-tuning, SGD's rate would need tuning by trial, whereas Adam's does not.
    optimizer = chosen.setdefault("optimizer", "sgd" if batch_norm and not pretrained else "adam")
    batch = chosen["batch_size"] = min(images, chosen.get("batch_size", 128 if pixels <= 64**2 else 32))
    rate = RATES[optimizer] * (0.2 if pretrained and not (optimizer == "adam" and batch_norm) else 1)
    if optimizer == "sgd":
        rate *= min(batch, 512) / 128 * (1 if batch_norm else 0.1)
    chosen.setdefault("learning_rate", rate)
    chosen.setdefault("weight_decay", {"sgd": 1e-3, "adam": 0.05, "adagrad": 1e-4}[optimizer])
    if "epochs" in chosen or "steps" not in chosen:
        chosen["steps"] = max(1, round(chosen.get("epochs", EPOCHS) * (images // batch)))
    if recipe == "dissertation":
        chosen["decay"] = (0.94, images // batch)
    return Settings(**chosen)
