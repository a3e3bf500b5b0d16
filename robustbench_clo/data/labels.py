"""Maps a data set's classes to a model's outputs, or stops where that would be a guess."""

import json
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

lazy from timm.data import ImageNetInfo

from robustbench_clo.core.errors import CloBenchError, explained
from robustbench_clo.core.types import LabelMap, StoredLabelMap
from robustbench_clo.data.cifar import CIFAR10, CIFAR100
from robustbench_clo.data.image_set import ImageSet

SYNSET = re.compile(r"n\d{8}(?!\d)")
PLACEHOLDER = re.compile(r"((class|label)[ _]?)?\d+", re.IGNORECASE)
FIRST_NUMBERS = {"numbers": 0, "from-1": 1}
"""The label maps for classes that are named by number, and the number that stands for the model's first output."""
RULES = ("sorted", *FIRST_NUMBERS)
HOW_TO_MAP = (
    'Give --label-map a JSON file such as {"cat": 0, "dog": 1}, '
    "or `--label-map sorted` if the model was trained on these class folders in sorted order."
)


def imagenet_info(subset: str = "imagenet-1k") -> Any:
    """Return timm's table of ImageNet's synsets and their descriptions."""
    return ImageNetInfo(subset)


class Vocabulary:
    """The names of a model's classes, with every alias that identifies one class unambiguously.

    If the model declares no names, those of ImageNet, CIFAR-10 or CIFAR-100 are assumed from its number of outputs.
    """

    def __init__(
        self,
        names: Sequence[str] | Mapping[int, str] | None,
        outputs: int,
        descriptions: Mapping[str, str] | None = None,
    ) -> None:
        self.declared = names is not None
        self.outputs = outputs
        self.matches = ""
        """A note of the classes that were matched by name, for the user to check. It is empty if there are none."""
        if names is not None and len(names) != outputs:
            raise CloBenchError(f"The model names {len(names)} classes but has {outputs} outputs.")
        if names is None:
            names = imagenet_info().label_names() if outputs == 1000 else {10: CIFAR10, 100: CIFAR100}.get(outputs, ())
        with explained("The model's class_names must hold a name for each index"):
            listed = [str(names[index]) for index in range(len(names))]
        self.is_named = self.declared and not all(map(PLACEHOLDER.fullmatch, listed))
        """Whether the model declares names that say more than a class's number."""
        imagenet = imagenet_info() if any(map(SYNSET.fullmatch, listed)) else None
        counts = Counter(listed)
        self._exact = {_composed(name): index for index, name in enumerate(listed) if counts[name] == 1}
        self._descriptions: dict[int, str] = {}
        self._indices: dict[str, set[int]] = defaultdict(set)
        for index, name in enumerate(listed):
            description = imagenet.label_name_to_description(name) if imagenet and SYNSET.fullmatch(name) else name
            self._descriptions[index] = description = (descriptions or {}).get(name, description)
            for alias in (name, description, *description.split(",")):
                self._indices[_simplified(alias)].add(index)

    @classmethod
    def of(cls, network: object, outputs: int) -> Vocabulary:
        """Make the vocabulary from a network's `class_names` and `class_descriptions`, if it has them."""
        return cls(getattr(network, "class_names", None), outputs, getattr(network, "class_descriptions", None))

    def find(self, name: str) -> int | None:
        """Return the index of the one class that a name means, or None if it means none or several."""
        if self.declared and _composed(name) in self._exact:
            return self._exact[_composed(name)]
        synset = SYNSET.match(name)
        indices = self._indices.get(_simplified(synset[0] if synset else name), ())
        return next(iter(indices)) if len(indices) == 1 else None

    def name_of(self, index: int) -> str:
        """Return a short name for a class, for display."""
        return self._descriptions.get(index, f"class {index}").partition(",")[0]

    def index_of(self, target: int | str) -> int:
        """Return the index of a target class that is given by number or by name."""
        index = int(target) if str(target).isdecimal() else self.find(str(target))
        if index is None or index >= self.outputs:
            raise CloBenchError(f"Target {target!r} is not one class of the model. Give 0 to {self.outputs - 1}.")
        return index

    def learn(self, indices: dict[str, int], guessed: bool) -> None:
        """Adopt a data set's class names, and drop the assumed names if the data set does not confirm them."""
        if not self.declared and not self._confirmed_by(indices):
            self._descriptions.clear()
            self._indices.clear()
        if guessed and (words := [name for name in indices if not SYNSET.match(name)]):
            shown = [f"{name} → {indices[name]} ({self._descriptions[indices[name]]})" for name in words[:10]]
            self.matches = "; ".join(shown + ["…"] * (len(words) > 10))
        for name, index in indices.items():
            self._descriptions.setdefault(index, name)
            self._indices[_simplified(name)] = {index}

    def _confirmed_by(self, indices: dict[str, int]) -> bool:
        """Tell whether most of a data set's names are known, and none of them at another index.

        If the data set has no names, only a model of 1,000 outputs keeps the assumed ones.
        """
        if not indices:
            return self.outputs == 1000
        known = {name: index for name in indices if (index := self.find(name)) is not None}
        return 2 * len(known) > len(indices) and known.items() <= indices.items()


def map_labels(
    image_set: ImageSet, used: Collection[int], vocabulary: Vocabulary, label_map: StoredLabelMap
) -> dict[int, int]:
    """Map the image set's labels to the model's indices. All labels that are `used` must have one."""
    names = dict(enumerate(image_set.class_names)) if image_set.class_names else {label: str(label) for label in used}
    if label_map == "sorted" and not image_set.class_names:
        raise CloBenchError(f"{image_set.name} has no names to sort: its labels are already the model's indices.")
    if out_of_range := set(used) - names.keys():
        raise CloBenchError(f"{image_set.name} has the label {max(out_of_range)} but only {len(names)} classes.")
    if label_map == "sorted" and len(names) + len(image_set.empty_classes) == vocabulary.outputs:
        names |= dict(enumerate(image_set.empty_classes, len(names)))
    if label_map is None:
        _refuse_counting_from_one(image_set, vocabulary)
        mapping = _infer_mapping(image_set, names, vocabulary)
    else:
        mapping = _apply_label_map(names, vocabulary.outputs, label_map)
    if missing := sorted(names[label] for label in used if label not in mapping):
        listed = ", ".join(map(repr, missing[:5])) + (f" and {len(missing) - 5} more" if len(missing) > 5 else "")
        if label_map is not None:
            raise CloBenchError(f"The label map lacks {listed}.")
        raise CloBenchError(
            f"The model has {vocabulary.outputs} outputs, and none of them surely means {listed} of {image_set.name} "
            f"({len(names)} classes). Use a model trained on these classes, or map them. {HOW_TO_MAP}"
        )
    for label, index in mapping.items():
        if not 0 <= index < vocabulary.outputs:
            raise CloBenchError(
                f"The label {names[label]!r} of {image_set.name} stands for index {index}, "
                f"but the model's outputs are 0 to {vocabulary.outputs - 1}. {HOW_TO_MAP}"
            )
    named_indices = {names[label]: index for label, index in mapping.items() if not names[label].isdecimal()}
    by_name = label_map is None and not (image_set.numbered and len(names) == vocabulary.outputs)
    vocabulary.learn(named_indices, guessed=by_name)
    return mapping


def _infer_mapping(image_set: ImageSet, names: dict[int, str], vocabulary: Vocabulary) -> dict[int, int]:
    """Map as many labels as can be matched with certainty, when the user gives no label map."""
    identity = {label: label for label in names}
    if not image_set.class_names:
        return identity
    found = {label: index for label, name in names.items() if (index := vocabulary.find(name)) is not None}
    same_numbering = image_set.numbered and len(names) == vocabulary.outputs
    # The data set's own numbering overrules names that were only assumed from the number of outputs.
    if same_numbering and not vocabulary.declared:
        return identity
    if len(found) == len(names):
        return found
    if same_numbering and 2 * len(found) > len(names) and found.items() <= identity.items():
        return identity
    if all(name.isdecimal() for name in names.values()):
        _refuse_two_orders(image_set, vocabulary)
        return {label: int(name) for label, name in names.items()}
    # A few matching names, such as "cat", do not show that a model with ten outputs was trained on CIFAR-10.
    return found if vocabulary.declared or vocabulary.outputs == 1000 else {}


def _refuse_counting_from_one(image_set: ImageSet, vocabulary: Vocabulary) -> None:
    """Judge by all labels, since those of the rows that --limit chose may happen to be in range."""
    names = image_set.class_names or ()
    if image_set.earlier_rules or not all(name.isdecimal() for name in names):
        return
    numbers = set(map(int, names or image_set.held))
    is_known = names and (image_set.numbered or all(vocabulary.find(name) is not None for name in names))
    if numbers and min(numbers) > 0 and max(numbers) == vocabulary.outputs and not is_known:
        devkit = " The ids of ImageNet's devkit are in another order, and need their synsets." * (max(numbers) == 1000)
        raise CloBenchError(
            f"The labels of {image_set.name} reach {max(numbers)}, but the model's outputs are 0 to "
            f"{max(numbers) - 1}. Give `--label-map from-1` if 1 is its first class.{devkit} {HOW_TO_MAP}"
        )


def _refuse_two_orders(image_set: ImageSet, vocabulary: Vocabulary) -> None:
    """Refuse folders such as 0 to 11 if the model may have been trained on them in either order."""
    names = image_set.class_names or ()
    is_imagenet = vocabulary.outputs == 1000 and not vocabulary.declared
    is_padded = any(name != str(int(name)) for name in names)
    if not image_set.from_folders or image_set.earlier_rules or vocabulary.is_named or is_imagenet or is_padded:
        return
    as_text = {name: index for index, name in enumerate(sorted(map(str, range(vocabulary.outputs))))}
    for name in (name for name in names if as_text.get(name, int(name)) != int(name)):
        raise CloBenchError(
            f"The folder {name} of {image_set.name} may be the model's class {name}, or its class {as_text[name]}, "
            "since ImageFolder and Keras count 0, 1, 10, 11, 2. Give `--label-map numbers` if a folder's number is "
            "its index, or `--label-map sorted` if the model was trained on the folders in that other order."
        )


def _apply_label_map(names: dict[int, str], outputs: int, label_map: dict[str, int] | str) -> dict[int, int]:
    if isinstance(label_map, str) and label_map in FIRST_NUMBERS:
        for name in (name for name in names.values() if not name.isdecimal()):
            raise CloBenchError(f"`--label-map {label_map}` is for classes that are numbers, and {name!r} is none.")
        return {label: int(name) - FIRST_NUMBERS[label_map] for label, name in names.items()}
    if isinstance(label_map, str):
        if len(names) != outputs:
            raise CloBenchError(f"Sorted order needs all {outputs} of the model's classes; the data has {len(names)}.")
        return {label: index for index, label in enumerate(sorted(names, key=names.__getitem__))}
    return {label: label_map[_composed(name)] for label, name in names.items() if _composed(name) in label_map}


def read_label_map(label_map: LabelMap) -> dict[str, int] | str:
    """Read a label map from a mapping or a JSON file, as the model's index for each class name, or a rule."""
    if isinstance(label_map, str) and label_map in RULES:
        return label_map
    with explained("The label map cannot be read", HOW_TO_MAP):
        if isinstance(label_map, Mapping):
            return _without_conflicts(label_map.items())
        table: dict[str, int] = json.loads(Path(label_map).read_bytes(), object_pairs_hook=_without_conflicts)
        return dict(table.items())


def _without_conflicts(pairs: Iterable[tuple[object, object]]) -> dict[str, int]:
    table: dict[str, int] = {}
    for name, index in ((_composed(str(name)), int(str(index))) for name, index in pairs):
        if table.setdefault(name, index) != index:
            raise CloBenchError(f"The label map names {name!r} twice, as {table[name]} and {index}. Keep one.")
    return table


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS stores accents in file names decomposed


def _simplified(name: str) -> str:
    return re.sub(r"[\s_,-]+", " ", _composed(name).casefold()).strip()
