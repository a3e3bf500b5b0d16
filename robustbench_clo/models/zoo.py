"""Finds the model folder of a zoo entry, among the stored weights or in the cache. It never starts training."""

import shlex
from pathlib import Path

import torch

from robustbench_clo.core.errors import CloBenchError, unknown_name
from robustbench_clo.core.files import key_of
from robustbench_clo.models.folder import ModelConfig, is_model_folder, is_unfinished, read_config
from robustbench_clo.models.zoo_entries import DATASET, ENTRIES, TRAINING_IMAGES, Entry
from robustbench_clo.plugins.chains import Chain

STORED = Path(__file__).parents[2] / "results" / "zoo"
"""The stored weights. They are in a clone of the repository, and not in an installed package."""
SETTINGS = "steps", "batch_size", "learning_rate", "weight_decay"


def zoo_folder(name: str) -> Path:
    """The entry's model folder. If there is none yet, the error says how to get it."""
    if name not in ENTRIES:
        raise unknown_name("zoo entry", name, ENTRIES, "See `clo-bench list zoo`.")
    entry, cache = ENTRIES[name], cache_folder(name)
    if is_model_folder(STORED / name):
        return STORED / name
    command = f"clo-bench train {entry.options} --out {shlex.quote(str(cache))}"
    if is_model_folder(cache):
        if _follows(entry, read_config(cache)):
            return cache
        raise CloBenchError(f"{cache} was not trained by the recipe of zoo:{name}. Move it away, and run: {command}")
    if is_unfinished(cache):
        raise CloBenchError(f"The training of zoo:{name} is unfinished. Go on with: {command}")
    if entry.clean is not None:
        raise CloBenchError(
            f"The weights of zoo:{name} are in the repository, and not in the installed package. Copy the folder "
            f"results/zoo/{name} of a clone to {cache}, or train them again in {entry.cost}: {command}"
        )
    raise CloBenchError(f"zoo:{name} has not been trained here. That takes {entry.cost}, once. Run: {command}")


def cache_folder(name: str) -> Path:
    """Where the entry is trained. The name holds a hash of the recipe, so that a new recipe gets a new folder."""
    return Path(torch.hub.get_dir(), "robustbench-clo", "zoo", f"{name}-{key_of(ENTRIES[name].recipe, DATASET)[:8]}")


def _follows(entry: Entry, config: ModelConfig) -> bool:
    """Whether the model is the recipe's. Its data set may be a local copy, so only the number of images is compared."""
    recipe = entry.recipe
    return (
        config.architecture == recipe["model"]
        and Chain.load_installed(config.defense).spelt_out == Chain.load_installed(recipe.get("defense")).spelt_out
        and config.curriculum["name"] == recipe.get("curriculum", "none").partition(":")[0]
        and all(config.settings.get(name) == recipe[name] for name in SETTINGS if name in recipe)
        and recipe.get("size") in (None, (config.network_size or config.preprocessing["input_size"])[-1])
        and config.images["training"] + config.images["validation"] == TRAINING_IMAGES
    )
