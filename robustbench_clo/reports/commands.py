"""The commands that a leaderboard shows for a stored evaluation. They hold no path of the machine that made it."""

from typing import Any

from robustbench_clo.core.types import StoredLabelMap
from robustbench_clo.data.catalog import CATALOG
from robustbench_clo.models.folder import ModelConfig
from robustbench_clo.models.spec import ZOO
from robustbench_clo.plugins.chains import listed
from robustbench_clo.records.manifest import Manifest
from robustbench_clo.records.publishing import portable, portable_plugin
from robustbench_clo.records.store import Store
from robustbench_clo.reports.repeating import quoted

LABEL_MAP_FILE = "label-map.json"
HARDER = 5
"""The command for a stronger attack has this many times the passes."""
TRAINING_SETTINGS = "recipe", "steps", "batch_size", "optimizer", "learning_rate", "weight_decay", "precision"


def repeat_command(store: Store, manifest: Manifest, harder: bool = False) -> str:
    """The command that makes the evaluation again, or attacks the same model and images with more passes."""
    setup = manifest.setup
    if setup.by_content or manifest.region:
        images: dict[str, Any] = {"board": Store(_folder(store)).manifest_path(manifest.key)}
    else:
        images = {"split": setup.split, "limit": setup.limit, "restrict_classes": setup.restrict_classes}
    settings = {name: getattr(setup, name) for name in ("size", "test_size", "crop")}
    settings |= {name: ",".join(map(str, getattr(setup, name) or ())) for name in ("mean", "std")}
    settings |= {"label_map": _label_map(setup.label_map)}
    attack = {
        "attack": portable_plugin(manifest.attack),
        "budget": ",".join(manifest.budgets),
        "queries": manifest.queries * (HARDER if harder else 1),
        "target": manifest.target,
        "source": manifest.source and portable(manifest.source),
        "skip_certified": manifest.identity.skip_certified,
        "seed": setup.seed or None,
        "no_tuned": not manifest.identity.tuned,
    }
    return _command("evaluate", **_model(manifest), dataset=_dataset(setup.dataset), **images, **settings, **attack)


def verify_command(store: Store, manifest: Manifest) -> str:
    """It names the model and the defenses even where the folder does, since a file's code runs only if it is named."""
    folder, dataset = _folder(store), _dataset(manifest.setup.dataset)
    return _command(f"verify {quoted(folder)}", only=manifest.key[:8], **_model(manifest), dataset=dataset)


def join_command(store: Store, manifest: Manifest) -> str:
    dataset = _dataset(manifest.setup.dataset)
    return _command("evaluate", board=_folder(store), model="YOUR-MODEL", dataset=dataset)


def train_command(config: ModelConfig, manifest: Manifest) -> str:
    """The command with the settings that a model folder stores."""
    settings: dict[str, Any] = dict(config.settings)
    used, side = config.images["training"] + config.images["validation"], config.preprocessing["input_size"][1]
    options = ",".join(
        f"{key}={value}" for key, value in config.curriculum.items() if key != "name" and value is not None
    )
    network_side = max(side, *(config.network_size or [side]))
    return _command(
        "train",
        model=_model(manifest)["model"] if config.own_network else config.architecture,
        pretrained=bool(settings.get("pretrained")) and not config.own_network,
        defense=list(map(portable_plugin, listed(config.defense))),
        dataset=_dataset(config.dataset),
        limit=used,
        validation=f"{config.images['validation'] / used:.6g}",
        size=network_side if manifest.framing.crop or network_side > max(manifest.framing.size) else None,
        label_map=_label_map(config.label_map),
        curriculum=portable_plugin(f"{config.curriculum['name']}:{options}".rstrip(":")),
        **{name: settings.get(name) for name in TRAINING_SETTINGS if settings.get("steps")},
        no_augment=settings.get("augment") is False,
        augment=settings.get("augment"),
        seed=config.seed,
        out=portable(str(manifest.setup.checkpoint or manifest.setup.model).removeprefix(ZOO)),
    )


def _model(manifest: Manifest) -> dict[str, Any]:
    """A word in capitals stands for what was a Python object."""
    setup = manifest.setup
    return {
        "model": portable(setup.model or "MODEL"),
        "checkpoint": setup.checkpoint and portable(setup.checkpoint),
        "defense": list(map(portable_plugin, listed(setup.defense))) or ["DEFENSE"] * bool(manifest.defense),
    }


def _label_map(label_map: StoredLabelMap) -> str | None:
    return LABEL_MAP_FILE if isinstance(label_map, dict) else label_map


def _folder(store: Store) -> str:
    return portable(str(store.root.resolve()))


def _dataset(dataset: str | None) -> str:
    return dataset if dataset in CATALOG else portable(dataset or "DATASET")


def _command(name: str, /, **options: Any) -> str:
    words = ["clo-bench", name]
    for option, given in options.items():
        flag = f"--{option.replace('_', '-')}"
        for value in given if isinstance(given, list) else [given]:
            if value is True:
                words.append(flag)
            elif value is not False and value not in (None, ""):
                words += [flag, quoted(str(value))]
    return " ".join(words)
