"""Small models and data files with known behaviour."""

import io
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from torch import nn

from robustbench_clo.core.threats import threat_of
from robustbench_clo.models.defended import defend
from robustbench_clo.plugins.chains import Chain
from robustbench_clo.runtime.engine import Engine, gives_gradients
from robustbench_clo.search.arena import Arena
from robustbench_clo.search.verifier import Verifier

CPU = torch.device("cpu")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def small_cnn(seed=0, classes=4):
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1),
        nn.BatchNorm2d(8, momentum=None),
        nn.ReLU(inplace=True),
        nn.Conv2d(8, 8, 3, 2, 1),
        nn.BatchNorm2d(8, momentum=None),
        nn.ReLU(inplace=True),
        nn.AdaptiveAvgPool2d(3),
        nn.Flatten(),
        nn.Linear(72, classes),
        nn.BatchNorm1d(classes, momentum=None),
    )
    model(torch.rand(256, 3, 12, 12))  # centres the logits, so that every class occurs
    return model.eval()


def linear(side, classes=2, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * side * side, classes)).eval()


class Function(nn.Module):
    def __init__(self, function, inner=None):
        super().__init__()
        self.function, self.inner = function, inner or nn.Identity()

    def forward(self, images):
        return self.function(self.inner(images))


class Wrapped(nn.Module):
    """A model, called in some way."""

    def __init__(self, call, inner):
        super().__init__()
        self.call, self.inner = call, inner

    def forward(self, images):
        return self.call(self.inner, images)


def sealed(model):
    """Neither gradients nor layers can be reached."""
    return Function(lambda images: model(images).detach())


def defended(spec, network, size=(12, 12)):
    return defend(Chain.load(spec), network, size, None).eval()


def broken(report, budget, attack=None):
    return {record.index for record in report.records(attack) if record.broken and record.budget == str(budget)}


class Scripted:
    """An attack that plays a function."""

    version, searches, threats = 1, True, ("pixels", "patch")

    def __init__(self, run):
        self.run = run

    def default_queries(self, pixels):
        return 10


def arena_for(model, images, labels, budget=1, queries=100, fast=None, target=None):
    original = Engine(model, CPU, 64)
    original.gradients = gives_gradients(original, images[:2] / 255)
    verifier = Verifier(original, images, labels, target)
    return Arena(
        verifier,
        fast or original,
        threat_of(str(budget), tuple(images.shape[2:])),
        queries,
        torch.Generator().manual_seed(0),
    )


def picture(image):
    return Image.fromarray(image.permute(1, 2, 0).numpy())


def write_folders(root, images, names):
    for row, (image, name) in enumerate(zip(images, names, strict=True)):
        (root / str(name)).mkdir(parents=True, exist_ok=True)
        picture(image).save(root / str(name) / f"{row:03}.png")
    return root


def write_parquet(path, images, labels, names=None, image_column="img", label_column="label", group=5):
    cells = []
    for image in images:
        buffer = io.BytesIO()
        picture(image).save(buffer, "PNG")
        cells.append({"bytes": buffer.getvalue(), "path": None})
    table = pa.table({image_column: cells, label_column: list(labels)})
    if names:
        features = {image_column: {"_type": "Image"}, label_column: {"names": list(names), "_type": "ClassLabel"}}
        table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, row_group_size=group)
    return path


def noise(count, side=12, seed=0):
    return torch.randint(256, (count, 3, side, side), generator=torch.Generator().manual_seed(seed), dtype=torch.uint8)


def tinted(count, seed=0, side=16):
    """Noise whose brightest channel is the label."""
    images, labels = noise(count, side, seed) // 2, torch.arange(count) % 3
    images[torch.arange(count), labels] += 60
    return images, labels


def stored_records(out):
    """Each file's rows, without their times."""
    return {
        file.name: pq.read_table(file).drop_columns("seconds").to_pylist() for file in out.glob("records/*.parquet")
    }


def overridden(arguments):
    """Command-line arguments without those values of an option that a later one replaces."""
    kept = list(arguments)
    for option in ("--model", "--dataset", "--budget", "--queries", "--limit", "--out"):
        while kept.count(option) > 1:
            del kept[kept.index(option) : kept.index(option) + 2]
    return kept


def pictures_in(folder):
    return {file.name for file in Path(folder).glob("*.png")}


def faintly_coloured():
    """Images of 6×6 in which one channel is slightly brighter, so that slices often disagree."""
    generator = torch.Generator().manual_seed(0)
    images = torch.rand(60, 3, 6, 6, generator=generator) * 0.5
    images[torch.arange(60), torch.arange(60) % 3] += 0.15 * torch.rand(60, 1, 1, generator=generator)
    return images
