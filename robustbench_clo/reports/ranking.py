"""Decides which results may be compared, and ranks them."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from math import isqrt
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import bdtr

from robustbench_clo.records.consistency import STANDARD
from robustbench_clo.reports.best_known import BestKnown, best_known
from robustbench_clo.reports.results import Result
from robustbench_clo.search.checks import UNKNOWN_TRAINING

SHARES = "clean_acc", "attack_acc", "best_known_acc", "certified_acc", "delta", "beta"


@dataclass(frozen=True)
class BoardRow:
    result: Result
    name: str
    """The classifier's, with a mark where another one has the same."""
    board: str
    """The title of those that it is ranked among. Empty if it is not ranked."""
    rank: int | None
    reason: str
    """Why it is not ranked."""
    known: BestKnown
    less_attacked: bool
    """True if it may lead a row only because more attacks were run on that one."""
    p_next: float | None
    latency_ms: float | None

    @cached_property
    def flat(self) -> dict[str, Any]:
        """A row of the CSV file."""
        result, row, manifest = self.result, self.result.row, self.result.manifest
        columns: dict[str, Any] = {"board": self.board or None, "rank": self.rank, "name": self.name}
        columns |= {key: getattr(row, key) for key in ("model", "defense", "dataset", "threat", "budget", "side")}
        columns |= {"pixels": result.pixels}
        columns |= {key: getattr(row, key) for key in ("attack", "attack_version", "queries", "source", "target", "n")}
        best = self.known.row
        values: dict[str, Any] = vars(row) | {
            "best_known_acc": best.attack_acc,
            "best_known_acc_ci": best.attack_acc_ci,
        }
        values |= {"certified_acc": best.certified_acc, "certified_acc_ci": best.certified_acc_ci}
        for share in SHARES:
            low, high = values[f"{share}_ci"] or (None, None)
            columns |= {share: values[share], f"{share}_low": low, f"{share}_high": high}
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
            "flags": " ".join([*row.flags, *["less-attacked"] * self.less_attacked]) or None,
            "unranked_because": self.reason or None,
        }


def grouped(results: Iterable[Result], key: Callable[[Result], Hashable]) -> list[list[Result]]:
    groups = defaultdict(list)
    for result in results:
        groups[key(result)].append(result)
    return list(groups.values())


def rank(results: Sequence[Result]) -> list[BoardRow]:
    """Board after board, and then the unranked."""
    names, tasks, latencies = _names(results), task_titles(results), _latencies(results)
    attempts = grouped(results, lambda result: (result.images, result.pairing, result.classifier))
    known = {result: found for each in attempts for result, found in best_known(each).items()}
    order = partial(_order, tasks, known)
    results = sorted(results, key=order)

    def placed(
        result: Result,
        board: str = "",
        rank: int | None = None,
        p_next: float | None = None,
        less_attacked: bool = False,
    ) -> BoardRow:
        name, reason = names[result.classifier], reasons.get(result, "")
        return BoardRow(result, name, board, rank, reason, known[result], less_attacked, p_next, latencies[result])

    reasons = {result: reason for result in results if (reason := _weakness(result, known[result]))}
    places = []
    for board in grouped((result for result in results if result not in reasons), _board):
        runs = grouped(reversed(board), lambda result: result.classifier)
        reasons |= {other: "another run of it found as much or more" for _, *others in runs for other in others}
        board = sorted((strongest for strongest, *_ in runs), key=order)
        row = board[0].row
        budget = f"{row.side}×{row.side} patch" if row.side else f"{row.budget} pixel{'s' * (row.budget != 1)}"
        title = f"{tasks[board[0].task]}, {budget}, {STANDARD} v{row.attack_version} at {row.queries:,} passes"
        if before := board[0].earlier_budgets:
            title += (
                f", after {', '.join(f'{isqrt(each)}×{isqrt(each)}' if row.side else str(each) for each in before)}"
            )
        ranks = {known[result].row.n_robust: at for at, result in reversed(list(enumerate(board, 1)))}
        tests = [*(_mcnemar(*pair, known) for pair in pairwise(board)), None]
        for result, p_next, flag in zip(board, tests, _less_attacked(board, known), strict=True):
            places.append(placed(result, title, ranks[known[result].row.n_robust], p_next, bool(flag)))
    return places + [placed(result) for result in results if result in reasons]


def task_titles(results: Sequence[Result]) -> dict[str, str]:
    def title(result: Result) -> str:
        row, (height, width) = result.row, result.manifest.framing.size
        return f"{row.dataset}, {row.n:,} images of {height}×{width}{', own classes only' * row.restricted_classes}"

    titles: dict[str, str] = {}
    for kind in grouped(results, lambda result: result.row.threat):
        # One data set may go by several names, as cifar10 and cifar10/test.
        tasks = grouped(kind, lambda result: result.task)
        titles |= _told_apart({task[0].task: min(map(title, task)) for task in tasks})
    return titles


def _order(tasks: dict[str, str], known: dict[Result, BestKnown], result: Result) -> tuple[Any, ...]:
    row = result.row
    setting = -row.n, tasks[result.task], row.threat != "pixels", result.pixels, -row.queries, result.earlier_budgets
    return (
        *setting,
        -known[result].row.n_robust,
        -row.n_robust,
        -row.n_correct,
        row.model,
        row.defense or "",
        row.attack,
    )


def _board(result: Result) -> Hashable:
    return result.task, result.pixels, result.earlier_budgets, result.row.attack_version, result.row.queries


def _weakness(result: Result, known: BestKnown) -> str:
    row = result.row
    reasons = {
        "the attack did not search on this model": row.setting != "adaptive",
        f"the attack is not {STANDARD}": not result.is_standard,
        "the attack aimed at one class": row.target is not None,
        "the model gives only labels, which weakens the attack": "labels-only" in row.flags,
        "the model was trained on some of these images": result.manifest.trained_on > 0,
        "the model may have been trained on these images": UNKNOWN_TRAINING in row.flags,
        "another run broke an image that this one certifies": (result.certified & ~known.robust).any(),
    }
    return next((reason for reason, applies in reasons.items() if applies), "")


def _less_attacked(board: Sequence[Result], known: dict[Result, BestKnown]) -> NDArray[np.bool_]:
    """The rows that do no better than a lower one at equal effort, lack one of its searches, and prove no lead."""
    own, found = np.array([result.row.n_robust for result in board]), [known[result] for result in board]
    best, proven = np.array([(each.robust.sum(), each.certified.sum()) for each in found]).T
    doubtful = (best[:, None] > best) & (proven[:, None] <= best) & (own[:, None] <= own)
    return np.array(
        [
            any(found[lower].searches - each.searches for lower in lowers.nonzero()[0])
            for each, lowers in zip(found, doubtful, strict=True)
        ]
    )


def _latencies(results: Sequence[Result]) -> dict[Result, float | None]:
    """A classifier's lowest on each kind of device, since a busy machine only ever adds to it."""
    found: dict[Result, float | None] = {}
    for runs in grouped(results, lambda result: (result.classifier, result.manifest.identity.device)):
        found |= dict.fromkeys(runs, min(filter(None, (run.manifest.latency_ms for run in runs)), default=None))
    return found


def _names(results: Sequence[Result]) -> dict[str, str]:
    def name(result: Result) -> str:
        return result.alias or " + ".join(filter(None, (result.row.model, result.row.defense)))

    return _told_apart({result.classifier: name(result) for result in results})


def _told_apart(names: dict[str, str]) -> dict[str, str]:
    bearers = defaultdict(list)
    for key, name in names.items():
        bearers[name].append(key)
    return {key: name if len(bearers[name]) == 1 else f"{name} #{key[:4]}" for key, name in names.items()}


def _mcnemar(first: Result, second: Result, known: dict[Result, BestKnown]) -> float | None:
    """The exact test, on the images that only one of the two keeps."""
    if first.pairing != second.pairing:
        return None
    kept, others = known[first].robust, known[second].robust
    only_first, differing = int((kept & ~others).sum()), int((kept != others).sum())
    return min(1.0, 2 * float(bdtr(min(only_first, differing - only_first), differing, 0.5)))
