"""Copies evaluations into a folder that can be shared: small, and without the paths of the machine that made them."""

import re
from pathlib import Path, PurePath

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from robustbench_clo.core.errors import CloBenchError
from robustbench_clo.core.logits import are_probabilities
from robustbench_clo.plugins.chains import listed, stored
from robustbench_clo.records.manifest import Manifest
from robustbench_clo.records.store import Store, same_logits

EXACT_SCORES = 10
STEP = 1e-3
"""The other scores are rounded to at most this share of the top one. That uses half of `verify`'s tolerance."""
PLUGIN_PATH = re.compile(r"(?:^|(?<==)|(?<= \+ ))~?/(?:(?! \+ |,\s*\w+\s*=).)*")
"""Matches an absolute path as a plugin's name or as an option's value, also within a chain of defenses."""


def portable(spec: str) -> str:
    """A model's or a file's path from the current folder if it lies below that, and otherwise its last part."""
    prefix, path = re.fullmatch(r"((?:local-dir|transformers):|)(.*)", spec, re.DOTALL).groups()  # type: ignore[union-attr]
    if not (place := Path(path).expanduser() if path.startswith("~/") else Path(path)).is_absolute():
        return spec
    here = Path.cwd()
    is_below = place.is_relative_to(here) and here not in Path.home().parents  # or it would show the user's name
    return f"{prefix}./{place.relative_to(here).as_posix() if is_below else place.name}"


def portable_plugin(spec: str) -> str:
    """An attack or a chain of defenses, with each path in it made portable."""
    return PLUGIN_PATH.sub(lambda found: portable(found[0]), spec)


def without_paths(manifest: Manifest) -> Manifest:
    """The manifest for another machine. Its data set keeps only its name, which the catalog may know."""
    setup = manifest.setup
    # A row that joined a board has the board's name for the data set, whatever its author's copy is called.
    name = re.split(r"/| \(", manifest.dataset)[0] if manifest.image_keys else setup.dataset or ""
    moved = {
        "model": setup.model and portable(setup.model),
        "checkpoint": setup.checkpoint and portable(setup.checkpoint),
        "defense": stored(list(map(portable_plugin, listed(setup.defense)))),
        "dataset": setup.dataset and PurePath(name).name,
        "by_content": bool(manifest.image_keys),
    }
    texts = {name: getattr(manifest, name) for name in ("attack", "defense", "trained_with")}
    renamed = {name: portable_plugin(text) for name, text in texts.items() if text}
    renamed |= {name: portable(text) for name in ("model", "source") if (text := getattr(manifest, name))}
    return manifest.model_copy(update=renamed | {"setup": setup.model_copy(update=moved)})


def require_published(target: Store) -> None:
    """Refuse a folder that holds original results, whose scores publishing would round."""
    if target.root.is_file():
        raise CloBenchError(f"--publish {target.root} is a file. Name a folder, and give a page's name to --out.")
    for manifest in map(target.read_manifest, target.manifest_keys()):
        if manifest != without_paths(manifest):
            raise CloBenchError(f"{target.root} holds results that `evaluate` wrote. Publish to a folder of its own.")


def has_fixed_paths(store: Store, manifest: Manifest) -> bool:
    """Whether absolute paths enter its keys, as plugins' options or images' names, and so cannot be removed."""
    plugins = manifest.identity.attack, *manifest.identity.defense, *manifest.identity.trained_with
    names = store.first_budget(manifest, "image")
    return any(re.search("['\"]/", each.options) for each in plugins) or any(
        PurePath(name).is_absolute() for name in names
    )


def has_taken_key(store: Store, manifest: Manifest, target: Store) -> bool:
    """Whether another model has its key in the target. Only within one folder do the outputs keep keys apart."""
    own, held = (each.signature(manifest.identity.model) for each in (store, target))
    return own is not None and held is not None and not same_logits(held, own)


def copy_compact(store: Store, manifest: Manifest, target: Store) -> None:
    """Copy one finished evaluation. Its manifest is written last, so an interrupted copy adds no row."""
    for unit in manifest.units:
        if target.read_table(unit.key) is not None:
            continue  # a row of the board rests on these records
        table = store.unit_table(unit)
        for name in ("clean_scores", "attacked_scores"):
            scores = rounded(np.stack(table[name].to_numpy()))
            table = table.set_column(table.column_names.index(name), name, pa.array(list(scores), table[name].type))
        target.write_compact(unit.key, table)
    if (signature := store.signature(manifest.identity.model)) is not None:
        target.write_signature(manifest.identity.model, signature)
    for key in manifest.patches.values():
        if (patch := store.read_patch(key)) is not None:
            target.write_patch(key, patch)
    target.write_manifest(manifest.key, without_paths(manifest))


def rounded(scores: NDArray[np.float32]) -> NDArray[np.float32]:
    """Round logits [records, outputs] so that they compress well. The highest ones, and so the labels, stay exact."""
    ordered = np.sort(scores, 1)[:, -EXACT_SCORES:]
    step = np.exp2(np.floor(np.log2(np.maximum(STEP * np.abs(ordered[:, -1:]), 1e-30), dtype=np.float64)))
    is_exact = (scores >= ordered[:, :1] - step) | are_probabilities(scores.astype(np.float64))[:, None]
    return np.where(is_exact, scores, np.round(scores / step) * step).astype(np.float32)
