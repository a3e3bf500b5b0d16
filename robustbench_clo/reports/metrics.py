"""Precision, recall, F1 and the ROC of scores that arrive a batch at a time."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from robustbench_clo.referee import as_logits

BINS, LARGEST_LOG_ODDS = 4096, 40
"""Scores are counted in bins of their log odds, so memory does not grow with the images."""
ROC_POINTS = 200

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
    classes: list[ClassScores]
    """Of those that have images."""
    auc: float
    roc: tuple[Floats, Floats]
    """False and true positive rates, micro-averaged."""

    def mean(self, score: str) -> float:
        return float(np.mean([getattr(each, score) for each in self.classes]))


class Tally:
    def __init__(self, outputs: int) -> None:
        self._images, self._predicted, self._hits = np.zeros((3, outputs), np.int64)
        self._all, self._true = np.zeros((2, BINS + 1), np.int64)

    def add(self, scores: NDArray[np.float32], labels: NDArray[np.int64]) -> None:
        predicted = scores.argmax(1)
        counted = (self._images, labels), (self._predicted, predicted), (self._hits, labels[predicted == labels])
        shares = as_logits(torch.from_numpy(scores).double()).softmax(1)
        places = (shares.logit().clamp(-LARGEST_LOG_ODDS, LARGEST_LOG_ODDS) / LARGEST_LOG_ODDS + 1) * BINS / 2
        bins = places.long().numpy()
        for counts, values in (*counted, (self._all, bins.ravel()), (self._true, bins[range(len(labels)), labels])):
            counts += np.bincount(values, minlength=len(counts))

    def metrics(self) -> Metrics:
        classes = []
        for label in self._images.nonzero()[0].tolist():
            n, predicted, hits = int(self._images[label]), int(self._predicted[label]), int(self._hits[label])
            classes.append(ClassScores(label, n, hits / max(1, predicted), hits / n, 2 * hits / (n + predicted)))
        false, true = (
            np.append(0, counts[::-1].cumsum()) / counts.sum() for counts in (self._all - self._true, self._true)
        )
        # Evenly along the curve, which is steep at one end and flat at the other.
        shown = np.unique(np.searchsorted(false + true, np.linspace(0, 2, ROC_POINTS)))
        return Metrics(classes, float(np.sum(np.diff(false) * (true[1:] + true[:-1]) / 2)), (false[shown], true[shown]))
