"""Precision, recall, F1 and the ROC of scores that arrive a batch at a time."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import logit, softmax

from robustbench_clo.core.logits import are_probabilities

BINS, LARGEST_LOG_ODDS = 4096, 40
"""Scores are counted in bins of their log odds, so memory does not grow with the images."""
ROC_POINTS = np.linspace(0, 2, 200)
"""The ROC is sampled evenly in the sum of both rates, since it is steep at one end and flat at the other."""

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class ClassScores:
    label: int
    n: int
    precision: float
    recall: float
    f1: float


@dataclass(frozen=True)
class Metrics:
    labels: NDArray[np.int64]
    """The classes that have images. `n`, `precision`, `recall` and `f1` have a value for each of them."""
    n: NDArray[np.int64]
    precision: Floats
    recall: Floats
    f1: Floats
    auc: float
    roc: tuple[Floats, Floats]
    """The false and the true positive rates, micro-averaged."""

    @property
    def classes(self) -> list[ClassScores]:
        columns = self.labels, self.n, self.precision, self.recall, self.f1
        return [ClassScores(*values) for values in zip(*(column.tolist() for column in columns), strict=True)]

    def mean(self, score: str) -> float:
        return float(getattr(self, score).sum()) / len(self.labels)


class MetricCounts:
    """Accumulates the counts behind `Metrics` for several states of the same images: clean, and at each budget."""

    def __init__(self, states: int, outputs: int) -> None:
        self._images, self._predicted, self._hits = np.zeros((3, states, outputs), np.int64)
        self._all, self._true = np.zeros((2, states, BINS + 1), np.int64)

    def add(self, scores: NDArray[np.float32], labels: NDArray[np.int64]) -> None:
        """Count a batch, whose scores are [states, images, outputs]."""
        exact = scores.astype(np.float64)
        shares = np.where(are_probabilities(exact)[..., None], exact.clip(0, 1), softmax(exact, 2))
        scaled = (logit(shares).clip(-LARGEST_LOG_ODDS, LARGEST_LOG_ODDS) / LARGEST_LOG_ODDS + 1) * BINS / 2
        rows = np.arange(len(labels))
        for state, (predicted, bins) in enumerate(zip(scores.argmax(2), scaled.astype(np.int64), strict=True)):
            counted = (self._images, labels), (self._predicted, predicted), (self._hits, labels[predicted == labels])
            for counts, values in (*counted, (self._all, bins.ravel()), (self._true, bins[rows, labels])):
                counts[state] += np.bincount(values, minlength=counts.shape[1])

    def metrics(self) -> list[Metrics]:
        return [self._metrics(state) for state in range(len(self._all))]

    def _metrics(self, state: int) -> Metrics:
        labels, used = self._images[state].nonzero()[0], self._all[state].nonzero()[0][::-1]
        n, predicted, hits = (counts[state, labels] for counts in (self._images, self._predicted, self._hits))
        right, every = (np.concatenate([[0], counts[state, used].cumsum()]) for counts in (self._true, self._all))
        false, true = (every - right) / (every[-1] - right[-1]), right / right[-1]
        area = float((false[1:] - false[:-1]) @ (true[1:] + true[:-1]) / 2)
        shown = np.searchsorted(false + true, ROC_POINTS)
        scores = hits / np.maximum(1, predicted), hits / n, 2 * hits / (n + predicted)
        return Metrics(labels, n, *scores, area, (false[shown], true[shown]))
