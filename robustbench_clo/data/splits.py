"""Recognises the names of splits, and chooses the one to score."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress

from robustbench_clo.core.errors import CloBenchError

HELD_OUT_SPLITS = ("test", "validation", "val", "valid")
SYNONYMS = {
    word: split
    for split, words in {
        "train": ("train", "training", "trn", "trainval"),
        "test": ("test", "testing", "tst", "holdout", "heldout"),
        "val": ("val", "valid", "validation", "validate", "dev", "eval", "evaluation"),
    }.items()
    for word in words
}


class MissingSplit(CloBenchError):
    """The data set is there, but not the split that was asked for."""


class Unlabelled(MissingSplit):
    """The split is there, but it has no labels."""


def words_of(name: str) -> list[str]:
    """Cut a name such as `trainLabels` or `GT-final_test` into words in lower case."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", name)]


def split_named(name: str) -> str | None:
    """Return `train`, `test` or `val` if the whole name means that split, as `Testing` and `val_set` do."""
    return SYNONYMS.get(re.sub(r"(set|data|images)$", "", re.sub(r"[\W_]", "", name.casefold())))


def split_mentioned(name: str) -> str | None:
    """Return the split that a word of the name means, as in `LOC_val_solution`."""
    return next((SYNONYMS[word] for word in reversed(words_of(name)) if word in SYNONYMS), None)


def choose_split(found: Sequence[str], split: str | None, where: object, synonyms: bool = True) -> str:
    """Return the split asked for, or else a held-out one, so that training images are never scored by default."""
    for spelling in (str.casefold, split_named) if synonyms else (str.casefold,):
        for wanted in [split] if split else HELD_OUT_SPLITS:
            for name in found:
                if spelling(name) == wanted.casefold():
                    return name
    missing = f"no split {split!r}" if split else "no test or validation split"
    raise MissingSplit(f"{where} has {missing}. With --split, choose from: {', '.join(sorted(found)) or 'none'}.")


def narrowed[T](open_split: Callable[[str | None], T], split: str | None) -> T:
    """Open data whose name has already chosen `split`, and only the rows of that split if it marks any."""
    with suppress(MissingSplit):
        return open_split(split)
    return open_split(None)


def with_split(name: str, split: str | None) -> str:
    """Name one split of a data set."""
    return f"{name}/{split}" if split else name
