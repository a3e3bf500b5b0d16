"""Turns the labels of ImageNet's lists into synsets where they are not a model's indices."""

from pathlib import Path

lazy import pandas as pd
lazy from scipy.io import loadmat

from robustbench_clo.core.errors import CloBenchError, explained
from robustbench_clo.data.columns import title_of
from robustbench_clo.data.labels import imagenet_info

GROUND_TRUTH = "ILSVRC2012_validation_ground_truth.txt"
FIRST_IDS = {"ILSVRC2012_val_00000001": "490", "ILSVRC2012_val_00000002": "361", "ILSVRC2012_val_00000003": "171"}
"""The devkit's ids of the first validation images, by which a list of such ids is recognised."""


def read_ground_truth(file: Path) -> pd.DataFrame:
    """Read the devkit's list, which holds only an id for each validation image in turn."""
    with explained(f"{file} cannot be read"):
        ids = [line.split()[-1] for line in file.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    lines = pd.RangeIndex(1, len(ids) + 1, name="line")
    paths = [f"ILSVRC2012_val_{line:08}" for line in lines]
    return pd.DataFrame({"path": paths, "label": _synsets(ids, file.parent, file)}, lines)


def as_synsets(table: pd.DataFrame, paths: pd.Series, labels: pd.Series, folder: Path, where: object) -> pd.Series:
    """Return the labels of a table, as synsets if it is one of the lists that number ImageNet's classes otherwise."""
    if title_of(labels.name) == "predictionstring":  # Kaggle: a synset and a box for each object
        return labels.str.replace(r"^(n\d{8})\s.*", r"\1", regex=True)
    if title_of(labels.name) == "truelabel" and "originallandingurl" in map(title_of, table.columns):
        # The NIPS 2017 competition counts from 1, since Inception's class 0 is the background.
        return labels.replace({str(number): name for number, name in enumerate(imagenet_info().label_names(), 1)})
    first = paths.str.contains("|".join(FIRST_IDS))
    if first.any() and all(
        FIRST_IDS.get(Path(path).stem) == label for path, label in zip(paths[first], labels[first], strict=True)
    ):
        return pd.Series(_synsets(labels.tolist(), folder, where), labels.index)
    return labels


def _synsets(ids: list[str], folder: Path, where: object) -> list[str]:
    fault = f"{where} holds the ILSVRC devkit's ids, which are not a model's indices, and their synsets cannot be read"
    fix = "Put the devkit's meta.mat beside it, or use Caffe's val.txt or Kaggle's LOC_val_solution.csv."
    with explained(fault, fix), (folder / "meta.mat").open("rb") as file:
        classes = loadmat(file, squeeze_me=True)["synsets"]
        synsets = {str(int(each["ILSVRC2012_ID"])): str(each["WNID"]) for each in classes}
    if unknown := set(ids) - synsets.keys():
        raise CloBenchError(f"{where} has the id {min(unknown)!r}, and meta.mat does not. Take both from one devkit.")
    return [synsets[each] for each in ids]
