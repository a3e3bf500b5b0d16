"""What no run of `evaluate` could have stored. It needs no model, so the leaderboard checks it as `verify` does."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np

from robustbench_clo.chains import joined, listed
from robustbench_clo.files import key_of
from robustbench_clo.protocols import Attack, Traits
from robustbench_clo.records import Manifest, Outcomes, Unit
from robustbench_clo.registry import Plugin, load_attack, split_spec
from robustbench_clo.sweep import jury_seeds
from robustbench_clo.threats import Patch, threats_of

STANDARD = "standard"


def manifest_problems(manifest: Manifest) -> Iterator[str]:
    """The units' keys are hashes of the identity, and the fields that reports show must agree with that."""
    identity: dict[str, Any] = manifest.identity
    if not manifest.units or any(unit.key != key_of(identity, unit.images_digest) for unit in manifest.units):
        yield "Its settings are not those under which its records were stored."
        return
    is_current = manifest.converges is not None
    pairs: dict[str, tuple[object, object]] = {
        "attack": (_plugin_name(manifest.attack), identity["attack"]["name"]),
        "defense": (_defense_names(manifest), [each["name"] for each in listed(identity["defense"])]),
        "defense's options": (manifest.defense, joined(manifest.recipe.defense) or manifest.defense),
        "trained defense": (
            list(map(_plugin_name, manifest.trained_with.split(" + "))) if manifest.trained_with else [],
            [each["name"] for each in listed(identity.get("trained_with"))],
        ),
        "kind of attack": (
            {"searches": manifest.searches, "converges": manifest.converges} if is_current else None,
            identity.get("traits"),
        ),
        "latency": (manifest.latency_ms is None or manifest.latency_ms > 0, True),
        "budgets": (manifest.budgets, identity["budgets"]),
        "order of budgets": (manifest.budgets, list(map(str, threats_of(manifest.budgets, manifest.framing.size)))),
        "queries": (manifest.queries, identity["queries"]),
        "target": (manifest.target, identity["target"]),
        "seed": (manifest.recipe.seed, identity["seed"]),
        "image size": (manifest.framing.model_dump(mode="json"), identity["framing"]),
        "flags": (manifest.flags, identity.get("flags", [])),
        "source": (manifest.source is not None, "source" in identity),
        "setting": (manifest.searches, manifest.searches and manifest.source is None),
        "random draws": (manifest.jury_seeds, jury_seeds(identity["seed"], manifest.flags)),
        "number of images": (len(manifest.image_keys), sum(len(unit.indices) for unit in manifest.units) * is_current),
    }
    if standard := _installed_standard(manifest):
        traits = Traits.of(standard.instance)
        pairs["attack's options"] = standard.identity, identity["attack"]
        pairs["attack's traits"] = (
            (manifest.default_queries, manifest.score_stages, manifest.searches),
            (
                standard.instance.default_queries(manifest.framing.pixels),
                list(traits.score_stages),
                not manifest.source,
            ),
        )
    for what, (shown, true) in pairs.items():
        if shown != true:
            yield f"What it says of its {what} contradicts the settings under which its records were stored."


def _plugin_name(spec: str) -> str:
    return split_spec(spec)[0].rpartition(":")[2]


def _defense_names(manifest: Manifest) -> list[str]:
    specs = listed(manifest.recipe.defense) or (manifest.defense.split(" + ") if manifest.defense else [])
    return list(map(_plugin_name, specs))


def _installed_standard(manifest: Manifest) -> Plugin[Attack] | None:
    """Other attacks are not loaded on a stranger's word, since their options may name files."""
    attack: Any = manifest.identity["attack"]
    if split_spec(manifest.attack)[0] != STANDARD:
        return None
    plugin = _standard(manifest.attack)
    return plugin if plugin.identity["version"] == attack["version"] else None


_standard = cache(load_attack)


def record_problems(manifest: Manifest, unit: Unit, outcomes: Outcomes) -> Iterator[str]:
    threats, broken = threats_of(manifest.budgets, manifest.framing.size), outcomes.clean_correct & ~outcomes.robust
    if outcomes.index.shape[1] != len(unit.indices) or (outcomes.index != unit.indices).any():
        yield f"Images {unit.indices[0]} to {unit.indices[-1]}: the records are those of other images."
        return
    pixels, sides = outcomes.extents(manifest.framing.size[1])
    fits = np.stack(
        [
            sides[at] <= threat.side if isinstance(threat, Patch) else pixels[at] <= threat.count
            for at, threat in enumerate(threats)
        ]
    )
    broke_before = (
        np.concatenate([np.zeros_like(broken[:1]), np.logical_or.accumulate(broken)[:-1]]) & manifest.searches
    )
    impossible = {
        "its scores are not finite": ~np.isfinite(outcomes.clean_scores + outcomes.attacked_scores).all(2),
        "its label or clean scores change with the budget": (outcomes.label != outcomes.label[0])
        | (outcomes.clean_scores != outcomes.clean_scores[0]).any(2),
        "its edit changes more pixels than the budget allows": ~fits,
        "it is broken without an edit": broken & (pixels == 0),
        "it is certified, yet gets another label": outcomes.certified.astype(bool) & ~outcomes.robust,
        "it withstands this budget, though a smaller one broke it": broke_before & outcomes.robust,
        "found_at contradicts whether it broke": np.isnan(outcomes.found_at) == broken,
        "its passes are outside the effort": (outcomes.passes < 0)
        | (outcomes.found_at < 0)
        | (np.fmax(outcomes.passes, outcomes.found_at) > manifest.queries),
        # Before 0.7.0, a success that only the last look at an edit showed was stored so.
        "found_at says that a smaller budget broke it, and none did": (outcomes.found_at == 0)
        & ~broke_before
        & (manifest.converges is not None),
    }
    for what, where in impossible.items():
        for budget, image in np.argwhere(where)[:1] if where.any() else ():
            yield f"Image {unit.indices[image]}, budget {manifest.budgets[budget]}: {what}."
