"""Finds stored results that `evaluate` could not have written. It needs no model, so the leaderboard uses it too."""

from collections.abc import Iterator
from functools import cache

import numpy as np

from robustbench_clo.core.files import key_of
from robustbench_clo.core.threats import Patch, threats_of
from robustbench_clo.plugins.chains import joined, listed
from robustbench_clo.plugins.registry import Plugin, split_spec
from robustbench_clo.records.manifest import Manifest, Unit
from robustbench_clo.records.record import RecordArrays
from robustbench_clo.search.protocols import Attack, Traits, load_attack
from robustbench_clo.search.verifier import vote_seeds

STANDARD = "standard"


def manifest_problems(manifest: Manifest) -> Iterator[str]:
    """Describe each field of the manifest that contradicts its identity, which the keys of its units vouch for."""
    identity = manifest.identity
    if not manifest.units or any(unit.key != key_of(identity, unit.images_digest) for unit in manifest.units):
        yield "Its settings are not those under which its records were stored."
        return
    is_current = manifest.converges is not None  # manifests from before 0.7.0 lack the traits and the image keys
    traits = {"searches": manifest.searches, "converges": manifest.converges} if is_current else {}
    defenses = listed(manifest.setup.defense) or _split_chain(manifest.defense)
    trained_with = list(map(_plugin_name, _split_chain(manifest.trained_with)))
    pairs: dict[str, tuple[object, object]] = {
        "attack": (_plugin_name(manifest.attack), identity.attack.name),
        "defense": (list(map(_plugin_name, defenses)), [each.name for each in identity.defense]),
        "defense's options": (manifest.defense, joined(manifest.setup.defense) or manifest.defense),
        "trained defense": (trained_with, [each.name for each in identity.trained_with]),
        "kind of attack": (traits, identity.traits),
        "latency": (manifest.latency_ms is None or manifest.latency_ms > 0, True),
        "budgets": (manifest.budgets, identity.budgets),
        "order of budgets": (manifest.budgets, list(map(str, threats_of(manifest.budgets, manifest.framing.size)))),
        "queries": (manifest.queries, identity.queries),
        "target": (manifest.target, identity.target),
        "seed": (manifest.setup.seed, identity.seed),
        "image size": (manifest.framing, identity.framing),
        "flags": (manifest.flags, identity.flags),
        "source": (manifest.source is not None, identity.source is not None),
        "setting": (manifest.searches, manifest.searches and manifest.source is None),
        "majority vote": (manifest.vote_seeds, vote_seeds(identity.seed, manifest.flags)),
        "number of images": (len(manifest.image_keys), sum(len(unit.indices) for unit in manifest.units) * is_current),
    }
    if standard := _installed_standard(manifest):
        queries = standard.instance.default_queries(manifest.framing.pixels)
        expected = queries, list(Traits.of(standard.instance).score_stages), not manifest.source
        pairs["attack's options"] = standard.identity, identity.attack
        pairs["attack's traits"] = (manifest.default_queries, manifest.score_stages, manifest.searches), expected
    for what, (stated, true) in pairs.items():
        if stated != true:
            yield f"What it says of its {what} contradicts the settings under which its records were stored."


def _plugin_name(spec: str) -> str:
    return split_spec(spec)[0].rpartition(":")[2]


def _split_chain(defenses: str | None) -> list[str]:
    return defenses.split(" + ") if defenses else []


def _installed_standard(manifest: Manifest) -> Plugin[Attack] | None:
    """The installed `standard` attack, if the manifest names it and has its version.

    No other attack is loaded, since the manifest may come from a stranger and an attack's options may name files.
    """
    if split_spec(manifest.attack)[0] != STANDARD:
        return None
    plugin = _standard(manifest.attack)
    return plugin if plugin.identity.version == manifest.identity.attack.version else None


_standard = cache(load_attack)


def record_problems(manifest: Manifest, unit: Unit, arrays: RecordArrays) -> Iterator[str]:
    """Describe the first record of the unit that breaks each rule."""
    threats, broken = threats_of(manifest.budgets, manifest.framing.size), arrays.clean_correct & ~arrays.robust
    if arrays.index.shape[1] != len(unit.indices) or (arrays.index != unit.indices).any():
        yield f"Images {unit.indices[0]} to {unit.indices[-1]}: the records are those of other images."
        return
    pixels, sides = arrays.extents(manifest.framing.size[1])
    over_budget = [
        sides[at] > threat.side if isinstance(threat, Patch) else pixels[at] > threat.count
        for at, threat in enumerate(threats)
    ]
    broke_before = np.zeros_like(broken)
    broke_before[1:] = np.logical_or.accumulate(broken)[:-1] & manifest.searches
    clean_varies = (arrays.label != arrays.label[0]) | (arrays.clean_scores != arrays.clean_scores[0]).any(2)
    fewest, most = np.fmin(arrays.passes, arrays.found_at), np.fmax(arrays.passes, arrays.found_at)
    # Before 0.7.0, found_at was also 0 for a success that only the final verification showed.
    claims_inherited = (arrays.found_at == 0) & (manifest.converges is not None)
    outside = np.zeros(pixels.size, bool)
    if region := manifest.region:
        strays = ~region.mask.flatten().numpy()[arrays.positions.flatten().to_numpy()]
        outside[np.repeat(np.arange(pixels.size), pixels.ravel())[strays]] = True
    impossible = {
        "its scores are not finite": ~np.isfinite(arrays.clean_scores + arrays.attacked_scores).all(2),
        "its label or clean scores change with the budget": clean_varies,
        "its edit changes more pixels than the budget allows": np.stack(over_budget),
        "its edit changes pixels outside the region": outside.reshape(pixels.shape),
        "it is broken without an edit": broken & (pixels == 0),
        "it is certified, yet gets another label": arrays.certified.astype(bool) & ~arrays.robust,
        "it withstands this budget, though a smaller one broke it": broke_before & arrays.robust,
        "found_at contradicts whether it broke": np.isnan(arrays.found_at) == broken,
        "its passes are outside the effort": (fewest < 0) | (most > manifest.queries),
        "found_at says that a smaller budget broke it, and none did": claims_inherited & ~broke_before,
    }
    for what, where in impossible.items():
        for budget, image in np.argwhere(where)[:1] if where.any() else ():
            yield f"Image {unit.indices[image]}, budget {manifest.budgets[budget]}: {what}."
