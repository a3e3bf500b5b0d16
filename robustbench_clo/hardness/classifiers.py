"""Hardness measures from how unsure a simple classifier is about an item's class."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.calibration import CalibratedClassifierCV
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.naive_bayes import GaussianNB
from sklearn.svm import SVC

SVM_ITEMS = 8000
"""The SVM scores all items but is fitted on about this many, since its kernel matrix grows quadratically."""


class _Bayes(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """Naive Bayes with its probabilities as decision scores.

    Given probabilities as such, scikit-learn 1.10 and later would calibrate their logits instead.
    """

    def fit(self, features: NDArray[Any], labels: NDArray[Any]) -> _Bayes:
        self.classes_ = np.unique(labels)
        self.model_ = GaussianNB(priors=np.full(len(self.classes_), 1 / len(self.classes_))).fit(features, labels)
        return self

    def predict(self, features: NDArray[Any]) -> Any:
        return self.model_.predict(features)

    def decision_function(self, features: NDArray[Any]) -> Any:
        probabilities = self.model_.predict_proba(features)
        return probabilities[:, 1] if len(self.classes_) == 2 else probabilities


def likelihoods(features: NDArray[Any], labels: NDArray[Any]) -> dict[str, NDArray[Any]]:
    """Compute class likelihood (CL) and class likelihood difference (CLD) with calibrated naive Bayes."""
    classes = labels.max() + 1
    bayes = CalibratedClassifierCV(_Bayes(), cv=3, ensemble=False)
    features = features.astype(np.float64)  # float32 is too coarse to sum thousands of log-likelihoods
    probabilities = bayes.fit(features, labels).predict_proba(features)
    is_own = labels[:, None] == np.arange(classes)
    own, best_other = probabilities[is_own], np.where(is_own, 0, probabilities).max(1)
    return {"CL": 1 - own, "CLD": (1 - own + best_other) / 2}


def transfer_score(features: NDArray[Any], labels: NDArray[Any], seed: int) -> NDArray[Any]:
    """Compute Hacohen and Weinshall's score, as one minus an SVM's confidence so that higher is harder."""
    random, share = np.random.default_rng(seed), SVM_ITEMS / len(labels)
    members = (random.permutation(np.flatnonzero(labels == label)) for label in range(labels.max() + 1))
    fitted = np.sort(np.concatenate([rows[: max(5, round(share * len(rows)))] for rows in members]))
    basis = features[fitted]
    gamma = 1 / (basis.shape[1] * (basis.var() or 1))
    svm = CalibratedClassifierCV(SVC(kernel="precomputed"), ensemble=False)
    svm.fit(rbf_kernel(basis, gamma=gamma), labels[fitted])
    blocks = np.array_split(features, -(-len(features) // 2000))
    probabilities = np.concatenate([svm.predict_proba(rbf_kernel(block, basis, gamma=gamma)) for block in blocks])
    return np.asarray(1 - probabilities[np.arange(len(labels)), labels])
