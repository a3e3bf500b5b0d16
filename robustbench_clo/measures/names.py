"""The names and descriptions of all measures, which can be listed without importing torch."""

import re

from robustbench_clo.core.errors import unknown_name

IMAGE_MEASURES = {
    "entropy": "Entropy of the grey levels. Low comes first",
    "joint-entropy": "Joint entropy with the reference. Low is similar",
    "mi": "Mutual information with the reference. High is similar",
    "vi": "Variation of information. Low is similar",
    "conditional-entropy": "Entropy given the reference. Low is similar",
    "kl": "KL divergence of the histogram from the reference's. Low is similar",
    "l1": "Sum of absolute differences. Low is similar",
    "l2": "Euclidean distance. Low is similar",
    "max-norm": "Largest difference. Low is similar",
    "ssim": "Structural similarity of the whole image. High is similar",
    "psnr": "Peak signal-to-noise ratio. High is similar",
}
HARDNESS_MEASURES = {
    "kDN": "Hardness: share of the 10 nearest neighbours with another label",
    "DS": "Hardness: how small its leaf is in an unpruned tree",
    "DCP": "Hardness: share of other labels in its leaf of a pruned tree",
    "TD_P": "Hardness: its depth in a pruned tree",
    "TD_U": "Hardness: its depth in an unpruned tree",
    "CL": "Hardness: 1 minus naive Bayes' probability of its class",
    "CLD": "Hardness: naive Bayes' best other class against its own",
    "MV": "Hardness: how much smaller its class is than the largest",
    "CB": "Hardness: how much smaller its class is than an even share",
    "N1": "Hardness: share of its spanning-tree neighbours with another label",
    "N2": "Hardness: distance to its own class against that to another",
    "LSC": "Hardness: how few items are nearer than another class",
    "LSR": "Hardness: how near another class is, relative to its own class's extent",
    "Harmfulness": "Hardness: how many items have it as their nearest of another class",
    "Usefulness": "Hardness: how few items have it nearer than any other class",
    "F1": "Hardness: share of its features where classes overlap",
    "F2": "Hardness: its features' least closeness to the middle of the overlap",
    "F3": "Hardness: its features' mean closeness to the middle of the overlap",
    "F4": "Hardness: its features' greatest closeness to the middle of the overlap",
    "transfer": "Hardness: 1 minus an RBF SVM's probability of its class",
}
MEASURES = IMAGE_MEASURES | HARDNESS_MEASURES


def measure_named(name: str, known: dict[str, str] = MEASURES) -> str:
    """Return the known spelling of a measure's name, ignoring case, hyphens, underscores and spaces."""

    def plain(text: str) -> str:
        return re.sub(r"[-_ ]", "", text.casefold())

    for candidate in known:
        if plain(candidate) == plain(name):
            return candidate
    raise unknown_name(
        "measure", name, known, "" if known is MEASURES else f"Here it must be one of: {', '.join(known)}."
    )
