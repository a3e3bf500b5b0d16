"""The image measures as one would write them with numpy, scipy and scikit, for one image [height, width, 3] a call."""

from collections.abc import Callable

import numpy as np
from PIL import Image
from scipy.stats import entropy
from skimage import metrics
from sklearn.metrics import mutual_info_score, pairwise

NAMES = ("entropy", "mi", "vi", "kl", "l1", "l2", "ssim", "psnr")


def grey(image: np.ndarray) -> np.ndarray:
    return np.asarray(Image.fromarray(image).convert("L"))


def against(name: str, reference: np.ndarray) -> Callable[[np.ndarray], float]:
    """The measure against this square reference, with as many bins as it has rows."""
    side = len(reference)

    def levels(image: np.ndarray) -> np.ndarray:
        return grey(image).ravel() // (256 // side)

    def counts(image: np.ndarray) -> np.ndarray:
        return np.bincount(levels(image), minlength=side)

    its_grey, its_levels, its_counts = grey(reference), levels(reference), counts(reference)
    flat = reference.reshape(1, -1) / 255
    return {
        "entropy": lambda image: entropy(counts(image), base=2),
        "mi": lambda image: mutual_info_score(levels(image), its_levels),
        "vi": lambda image: metrics.variation_of_information(levels(image), its_levels).sum(),
        "kl": lambda image: entropy(counts(image) + 0.5, its_counts + 0.5, base=2),
        "l1": lambda image: pairwise.manhattan_distances(image.reshape(1, -1) / 255, flat).item(),
        "l2": lambda image: pairwise.euclidean_distances(image.reshape(1, -1) / 255, flat).item(),
        "ssim": lambda image: metrics.structural_similarity(grey(image), its_grey, win_size=side - 1),
        "psnr": lambda image: metrics.peak_signal_noise_ratio(reference, image),
    }[name]
