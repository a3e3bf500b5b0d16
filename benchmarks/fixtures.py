"""Large inputs for `wide.py`, made once from CIFAR-10."""

import random
from dataclasses import replace
from functools import cache
from pathlib import Path

import datasets
import numpy as np
import timm
import torch
from PIL import Image
from torchvision.datasets import ImageFolder

import robustbench_clo as clo
from robustbench_clo.core.files import key_of
from robustbench_clo.data.catalog import open_image_set
from robustbench_clo.records.record import Record
from robustbench_clo.records.store import Store


@cache
def quick_model(root: Path, cifar: Path) -> Path:
    clo.train("mlp", cifar, root / "model", limit=2000, steps=50, device="cpu")
    return root / "model"


@cache
def image_folder(root: Path, cifar: Path, count: int) -> Path:
    """Class folders of PNG files, with a CSV of their labels. They are mirrored, so that no model knows them."""
    source, folder, lines = open_image_set(cifar, "train"), root / f"images-{count}", ["path,label"]
    for row, (_, picture) in enumerate(source.read(range(count))):
        name = source.class_names[source.label(row)]
        (folder / name).mkdir(parents=True, exist_ok=True)
        picture.transpose(0).save(folder / name / f"{row}.png", compress_level=1)
        lines.append(f"{name}/{row}.png,{name}")
    (folder / "labels.csv").write_text("\n".join(lines))
    return folder


@cache
def arrays(root: Path, cifar: Path, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The images of `image_folder` as one array, and their labels."""
    pictures, labels = zip(*ImageFolder(image_folder(root, cifar, count)), strict=True)
    return np.stack(pictures), np.array(labels)


def npz_file(root: Path, cifar: Path, count: int) -> Path:
    images, labels = arrays(root, cifar, count)
    np.savez_compressed(file := root / f"images-{count}.npz", images=images, labels=labels)
    return file


def saved_dataset(root: Path, cifar: Path, count: int) -> Path:
    images, labels = arrays(root, cifar, count)
    dataset = datasets.Dataset.from_dict({"image": list(map(Image.fromarray, images)), "label": labels})
    dataset.save_to_disk(folder := root / f"saved-{count}")
    return folder


def checkpoint(root: Path, name: str) -> Path:
    """A timm model's weights, as a training script under `DataParallel` saves them."""
    weights = timm.create_model(name, pretrained=True).state_dict()
    torch.save({"epoch": 1, "state_dict": {f"module.{key}": each for key, each in weights.items()}}, root / "last.pt")
    return root / "last.pt"


@cache
def many_runs(root: Path, cifar: Path, count: int) -> Path:
    """One real evaluation, stored as that of many models, each of which withstands other images."""
    report = clo.evaluate(quick_model(root, cifar), cifar, "standard", queries=20, limit=100, out=root / "run")
    [manifest], records, store = report.manifests, list(report.records()), Store(root / f"runs-{count}")
    signature = Store(root / "run").signature(manifest.identity.model)
    for number in range(count):
        model = store.model_key(key_of(number), torch.from_numpy(signature))
        identity = manifest.identity.model_copy(update={"model": model})
        unit = manifest.units[0].model_copy(update={"key": key_of(identity, manifest.units[0].images_digest)})
        spared = set(random.Random(number).sample(unit.indices, 50))
        store.write_records(unit.key, [_unbroken(each) if each.index in spared else each for each in records])
        changes = {"model": f"model {number}", "weights_digest": model, "identity": identity, "units": [unit]}
        copy = manifest.model_copy(update=changes)
        store.write_manifest(copy.key, copy)
    return store.root


def _unbroken(record: Record) -> Record:
    return replace(record, attacked_scores=record.clean_scores, positions=[], colors=[], found_at=None, stage="")
