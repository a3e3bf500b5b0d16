"""Twelve known images, and a check that a data set gives exactly them."""

from pathlib import Path

import torch
from toys import noise, picture

from robustbench_clo.data.catalog import open_image_set
from robustbench_clo.data.images import pixels_of

IMAGES = noise(12, 8)
LABELS = [2, 0, 1, 1, 0, 2, 2, 1, 0, 0, 2, 1]
NAMES = ["owl", "hen", "elk"]
WORDS = [NAMES[label] for label in LABELS]
ALL = range(12)


def contents(dataset, split=None, **options):
    """The images, and each one's class: its name, or else its number."""
    source = open_image_set(dataset, split, **options)
    images = [pixels_of(image) for _, image in source.read(range(source.size))]
    labels = [source.label(row) for row in range(source.size)]
    names = [source.class_names[label] if source.class_names else str(label) for label in labels]
    return torch.stack(images), [int(name) if name.isdecimal() else name for name in names]


def assert_gives(dataset, rows=ALL, labels=LABELS, images=IMAGES, **options):
    found, classes = contents(dataset, **options)
    assert classes == [labels[row] for row in rows]
    assert torch.equal(found, images[list(rows)])


def write_images(pattern, images=IMAGES, rows=ALL):
    for row in rows:
        file = Path(pattern.format(row=row, number=row + 1, label=LABELS[row], word=WORDS[row]))
        file.parent.mkdir(parents=True, exist_ok=True)
        picture(images[row]).save(file, "PNG")


def write_list(file, header, line, rows=ALL, **columns):
    columns |= {"label": LABELS, "word": WORDS, "other": [(label + 1) % 3 for label in LABELS]}
    lines = [line.format(row=row, number=row + 1, **{key: each[row] for key, each in columns.items()}) for row in rows]
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    Path(file).write_text("\n".join([header, *lines] if header else lines) + "\n")
    return file
