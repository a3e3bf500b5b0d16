"""Decides which results may be compared, and ranks them."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from math import isqrt
from statistics import fmean
from typing import Any

import numpy as np
from scipy.special import bdtr

from robustbench_clo.core.files import key_of
from robustbench_clo.records.consistency import STANDARD
from robustbench_clo.records.wording import budget_text, region_text
from robustbench_clo.reports.arms import arm_of, seed_of
from robustbench_clo.reports.best_known import BestKnown, best_known
from robustbench_clo.reports.board_file import plain_name
from robustbench_clo.reports.results import Result
from robustbench_clo.reports.tables import with_interval
from robustbench_clo.search.checks import UNKNOWN_TRAINING

SHARES = "clean_acc", "attack_acc", "best_known_acc", "certified_acc", "delta", "beta"


@dataclass(frozen=True)
class BoardRow:
    """One result on the leaderboard. A board is a table of the results that may be compared with each other."""

    result: Result
    name: str
    """The classifier's name, with a short hash if another classifier has the same one."""
    known: BestKnown
    latency_ms: float | None
    board: str = ""
    """The title of its board, which is empty if it is not ranked."""
    rank: int | None = None
    reason: str = ""
    """Why it is not ranked."""
    less_attacked: bool = False
    """True if it may rank above another row only because more attacks were run on that one."""
    p_next: float | None = None
    """The p-value of McNemar's test against the next row of its board. Arms of several seeds have none."""
    p_against: str = ""
    """The name of that next row."""

    @property
    def arm(self) -> str:
        return arm_of(self.name)

    @cached_property
    def board_key(self) -> str:
        """A key of its board, which is empty if it is not ranked."""
        return key_of(_board_key(self.result)) if self.board else ""

    @property
    def flags(self) -> list[str]:
        return [*self.result.row.flags, *["less-attacked"] * self.less_attacked]

    @cached_property
    def flat(self) -> dict[str, Any]:
        """This row as the columns of the CSV file."""
        result, row, manifest = self.result, self.result.row, self.result.manifest
        columns: dict[str, Any] = {"board": self.board or None, "rank": self.rank, "name": self.name}
        columns |= {key: getattr(row, key) for key in ("model", "defense", "dataset", "threat", "budget", "side")}
        columns |= {"pixels": result.pixels}
        columns |= {key: getattr(row, key) for key in ("attack", "attack_version", "queries", "source", "target", "n")}
        best = self.known.row
        values: dict[str, Any] = dict(vars(row))
        values |= {"best_known_acc": best.attack_acc, "best_known_acc_ci": best.attack_acc_ci}
        values |= {"certified_acc": best.certified_acc, "certified_acc_ci": best.certified_acc_ci}
        for share in SHARES:
            columns |= with_interval(share, values[share], values[f"{share}_ci"])
        for state, metrics in (("clean", result.clean), ("attacked", result.attacked)):
            columns |= {f"{state}_{score}": metrics.mean(score) for score in ("precision", "recall", "f1")}
            columns |= {f"{state}_auc": metrics.auc}
        return columns | {
            "p_next": self.p_next,
            "converged": best.converged,
            "best_known_queries": self.known.searches.total(),
            "parameters": manifest.parameters,
            "latency_ms": self.latency_ms,
            "device": manifest.identity.device,
            "flags": " ".join(self.flags) or None,
            "unranked_because": self.reason or None,
            **with_interval("success_rate", row.success_rate, row.success_rate_ci),
            "median_pixels": row.median_pixels,
            "region": row.region,
            "arm": self.arm,
            "p_against": self.p_against or None,
            "evaluation": manifest.key,
        }


def grouped[T](items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """Group the items by a key, in the order in which the keys first appear."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def rank(results: Sequence[Result]) -> list[BoardRow]:
    """The ranked rows, board after board, and then the rows that are not ranked."""
    names, titles, latencies = _names(results), scenario_titles(results), _latencies(results)
    attempts = grouped(results, lambda result: (result.images, result.pairing, result.region, result.classifier))
    known = {result: found for each in attempts for result, found in best_known(each).items()}
    order = partial(_order, titles, known)
    results = sorted(results, key=order)

    def board_row(result: Result, **ranking: Any) -> BoardRow:
        return BoardRow(result, names[result.classifier], known[result], latencies[result], **ranking)

    def robust(arm: Sequence[Result]) -> float:
        return fmean(known[result].row.n_robust for result in arm)

    reasons = {result: reason for result in results if (reason := _why_unranked(result, known[result]))}
    ranked = []
    for board in grouped((result for result in results if result not in reasons), _board_key):
        runs = grouped(reversed(board), lambda result: result.classifier)
        reasons |= {other: "another run of it found as much or more" for _, *others in runs for other in others}
        board = sorted((strongest for strongest, *_ in runs), key=order)
        title = _board_title(board[0], titles[board[0].scenario])
        flags = dict(zip(board, _less_attacked(board, known), strict=True))
        arms = sorted(grouped(board, lambda result: arm_of(names[result.classifier])), key=robust, reverse=True)
        ranks = {robust(arm): at for at, arm in reversed(list(enumerate(arms, 1)))}
        for arm, below in zip(arms, [*arms[1:], []], strict=True):
            p_next = _mcnemar(arm[0], below[0], known) if len(arm) == len(below) == 1 else None
            test = {} if p_next is None else {"p_next": p_next, "p_against": arm_of(names[below[0].classifier])}
            ranked += [
                board_row(each, board=title, rank=ranks[robust(arm)], less_attacked=flags[each], **test) for each in arm
            ]
    return ranked + [board_row(result, reason=reasons[result]) for result in results if result in reasons]


def _board_title(result: Result, scenario: str) -> str:
    row = result.row
    title = f"{scenario}, {budget_text(row)}, {STANDARD} v{row.attack_version} at {row.queries:,} passes"
    earlier = [f"{isqrt(each)}×{isqrt(each)}" if row.side else str(each) for each in result.earlier_budgets]
    return f"{title}, after {', '.join(earlier)}" if earlier else title


def scenario_titles(results: Sequence[Result]) -> dict[str, str]:
    """A distinct title for each `Result.scenario`."""

    def title(result: Result) -> str:
        row, (height, width) = result.row, result.manifest.framing.size
        limits = ", own classes only" * row.restricted_classes + (f", {region_text(row)}" if row.region else "")
        return f"{row.dataset}, {row.n:,} images of {height}×{width}{limits}"

    titles: dict[str, str] = {}
    for kind in grouped(results, lambda result: result.row.threat):
        # One data set may go by several names, as cifar10 and cifar10/test.
        scenarios = grouped(kind, lambda result: result.scenario)
        titles |= _told_apart({group[0].scenario: min(map(title, group)) for group in scenarios})
    return titles


def _order(titles: dict[str, str], known: dict[Result, BestKnown], result: Result) -> tuple[Any, ...]:
    row = result.row
    scenario = -row.n, titles[result.scenario], row.threat != "pixels"
    board = result.pixels, -row.queries, result.earlier_budgets
    accuracies = -known[result].row.n_robust, -row.n_robust, -row.n_correct
    return scenario, board, accuracies, row.model, row.defense or "", row.attack


def _board_key(result: Result) -> Hashable:
    return result.scenario, result.pixels, result.earlier_budgets, result.row.attack_version, result.row.queries


def _why_unranked(result: Result, known: BestKnown) -> str:
    row = result.row
    reasons = {
        "the attack did not search on this model": row.setting != "adaptive",
        f"the attack is not {STANDARD}": not result.is_standard,
        "the attack aimed at one class": isinstance(row.target, int),
        "the attack aimed at a class for each image": row.target is not None,
        "the model gives only labels, which weakens the attack": "labels-only" in row.flags,
        "the model was trained on some of these images": result.manifest.trained_on > 0,
        "the model may have been trained on these images": UNKNOWN_TRAINING in row.flags,
        "another run broke an image that this one certifies": (result.certified & ~known.robust).any(),
    }
    return next((reason for reason, applies in reasons.items() if applies), "")


def _less_attacked(board: Sequence[Result], known: dict[Result, BestKnown]) -> list[bool]:
    """Whether each row may be above some lower row only because it was attacked less.

    That is so if it lacks one of that row's searches, did no better under `standard` alone, and has too few certified
    images to prove that it is more robust.
    """
    own, found = np.array([result.row.n_robust for result in board]), [known[result] for result in board]
    best, proven = np.array([(each.robust.sum(), each.certified.sum()) for each in found]).T
    doubtful = (best[:, None] > best) & (proven[:, None] <= best) & (own[:, None] <= own)
    return [
        any(found[lower].searches - each.searches for lower in lowers.nonzero()[0])
        for each, lowers in zip(found, doubtful, strict=True)
    ]


def _latencies(results: Sequence[Result]) -> dict[Result, float | None]:
    """Each classifier's lowest latency on each kind of device, since a busy machine only ever adds to it."""
    found: dict[Result, float | None] = {}
    for runs in grouped(results, lambda result: (result.classifier, result.manifest.identity.device)):
        found |= dict.fromkeys(runs, min(filter(None, (run.manifest.latency_ms for run in runs)), default=None))
    return found


def _names(results: Sequence[Result]) -> dict[str, str]:
    """Each classifier's first given name, so that a further attack does not rename a board's row."""
    names = {result.classifier: plain_name(result.manifest) for result in reversed(results)}
    given = {result.classifier: result.description for result in reversed(results) if result.description.name}
    names |= {key: description.name for key, description in given.items()}

    def arm_key(key: str) -> str:
        """Two studies may use one name for different arms, whose seeds must not be averaged together."""
        options = given[key].arm_key if key in given else ""
        return key_of(arm_of(names[key]), options) if options or seed_of(names[key]) else key

    arms = _told_apart({arm_key(key): arm_of(name) for key, name in names.items()})
    return _told_apart({key: arms[arm_key(key)] + seed_of(name) for key, name in names.items()})


def _told_apart(names: dict[str, str]) -> dict[str, str]:
    """Append the start of its key to each name that several keys have."""
    keys_by_name = defaultdict(list)
    for key, name in names.items():
        keys_by_name[name].append(key)
    return {key: name if len(keys_by_name[name]) == 1 else f"{name} #{key[:4]}" for key, name in names.items()}


def _mcnemar(first: Result, second: Result, known: dict[Result, BestKnown]) -> float | None:
    """McNemar's exact test, on the images that are robust for only one of the two results."""
    if first.pairing != second.pairing:
        return None
    kept, others = known[first].robust, known[second].robust
    only_first, differing = int((kept & ~others).sum()), int((kept != others).sum())
    return min(1.0, 2 * float(bdtr(min(only_first, differing - only_first), differing, 0.5)))
