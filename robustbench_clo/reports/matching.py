"""Tells by content which evaluations have the same images, and which the same classifier."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from robustbench_clo.core.files import key_of
from robustbench_clo.plugins.chains import stored
from robustbench_clo.plugins.usercode import names_file
from robustbench_clo.records.manifest import Manifest
from robustbench_clo.records.store import same_logits

SCORE_TOLERANCE = 1e-3
"""Scores count as equal within this share of the largest one, which allows for rounding on different devices."""


@dataclass(frozen=True)
class Images:
    key: str
    """Equal for the same images in any order, at the same size and among equally many classes."""
    order: NDArray[np.intp]
    """The permutation that sorts the evaluation's images by their content."""
    pairing: str
    """Equal for evaluations whose images are known to correspond one by one, once they are in `order`."""

    def with_classes(self, labels: NDArray[np.int64]) -> str:
        """A key that also covers the classes. Renumbering them keeps it, and merging two does not."""
        _, firsts, classes = np.unique(labels, return_index=True, return_inverse=True)
        return key_of(self.key, firsts[classes].tolist())


@dataclass
class _Variant:
    """One of the classifiers that share a hash but differ in their outputs."""

    signature: NDArray[np.float64] | None = None
    outputs: dict[tuple[str, str], tuple[NDArray[Any], NDArray[Any]]] = field(default_factory=dict)
    """The labels and top scores on each set of images."""


class Matcher:
    def __init__(self, manifests: Sequence[Manifest]) -> None:
        keyed = [manifest for manifest in manifests if manifest.image_keys]
        self._keys_by_units = {_units(manifest): manifest.image_keys for manifest in keyed}
        self._keys_by_hash = {manifest.images_key: manifest.image_keys for manifest in keyed}
        self._weights = {manifest.identity.model: manifest.weights_digest for manifest in filter(_is_named, manifests)}
        self._variants: dict[str, list[_Variant]] = defaultdict(list)

    def images(self, manifest: Manifest) -> Images:
        """Identify an evaluation's images.

        Evaluations from before 0.7.0 have no key for each image, so they pair only with the same images in the same
        order.
        """
        exact = manifest.image_keys or self._keys_by_units.get(_units(manifest))
        keys = exact or self._keys_by_hash.get(manifest.images_key)
        order = np.argsort(keys, stable=True) if keys else np.arange(sum(len(unit.indices) for unit in manifest.units))
        content = sorted(keys) if keys else manifest.images_key or _units(manifest)
        restricted = manifest.setup.restrict_classes and (manifest.chance or True)
        return Images(key_of(content, manifest.framing.size, restricted), order, "" if exact else _units(manifest))

    def classifier(
        self,
        manifest: Manifest,
        signature: NDArray[np.float64] | None,
        images: Images,
        labels: NDArray[Any],
        top_scores: NDArray[Any],
    ) -> str:
        """Identify an evaluation's classifier.

        No hash covers all of a model, so evaluations with equal hashes get different keys if their outputs conflict.
        """
        identity, where = manifest.identity, (images.key, images.pairing)
        model = self._weights.get(identity.model, identity.model)
        key = key_of(model, stored(identity.defense), stored(identity.trained_with), identity.framing)
        tolerance = np.inf if "random" in manifest.flags else SCORE_TOLERANCE

        def conflicts(variant: _Variant) -> bool:
            known = variant.signature
            if known is not None and signature is not None and not same_logits(known, signature):
                return True
            known_labels, known_scores = variant.outputs.get(where, (labels, top_scores))
            error = np.abs(known_scores - top_scores).max() / max(1e-30, np.abs(top_scores).max())
            return bool((known_labels != labels).any() or error > tolerance)

        variants = self._variants[key]
        number = next((at for at, variant in enumerate(variants) if not conflicts(variant)), len(variants))
        if number == len(variants):
            variants.append(_Variant(signature))
        variants[number].outputs.setdefault(where, (labels, top_scores))
        return key_of(key, number)


def _units(manifest: Manifest) -> str:
    return key_of([unit.images_digest for unit in manifest.units])


def _is_named(manifest: Manifest) -> bool:
    """Whether the classifier holds no user code. Its weights then identify it across releases of ours and of torch."""
    has_code = any(each.code or each.state for each in (*manifest.identity.defense, *manifest.identity.trained_with))
    return manifest.setup.model is not None and not names_file(manifest.setup.model) and not has_code
