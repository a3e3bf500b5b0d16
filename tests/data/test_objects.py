"""Python objects and array files in any usual layout give the images and classes that they hold."""

import itertools
import random
from collections import namedtuple
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from forms import ALL, IMAGES, LABELS, NAMES, WORDS, assert_gives, contents, write_images
from torch.utils import data
from torchvision.datasets import ImageFolder
from toys import linear, picture

import robustbench_clo as clo
from robustbench_clo.data import streams
from robustbench_clo.data.catalog import open_image_set
from robustbench_clo.data.images import as_png

LAST = IMAGES.permute(0, 2, 3, 1).numpy()
ITEMS = list(zip(IMAGES, LABELS, strict=True))
TENSORS = data.TensorDataset(IMAGES, torch.tensor(LABELS))
SHUFFLED = np.random.default_rng(0).permutation(12)
Sample = namedtuple("Sample", "index image label")


class Stream(data.IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items())


def collate_to_dict(items):
    images, labels = data.default_collate(items)
    return {"pixel_values": (255 - images) / 255, "labels": labels}


FORMS = {
    "channels last": (LAST, np.array(LABELS)[:, None]),
    "floats in a list": [LAST.astype(">f8") / 255, LABELS],
    "wide integers": (LAST.astype(int), LABELS),
    "negative strides": (LAST[..., ::-1].copy()[..., ::-1], LABELS),
    "one-hot": (IMAGES, torch.eye(3)[LABELS]),
    "series": (pd.Series(list(LAST), SHUFFLED), pd.Series(LABELS, SHUFFLED)),
    "dictionary": {"test_images": LAST, "test_labels": LABELS, "train_images": 255 - LAST, "train_labels": LABELS},
    "splits": {"train": (255 - IMAGES, LABELS), "val": TENSORS},
    "longer items": [(image, np.eye(3)[label], row) for row, (image, label) in enumerate(ITEMS)],
    "dict items": [{"target": 0, "img": picture(image), "true_label": label} for image, label in ITEMS],
    "named items": [Sample(row, *item) for row, item in enumerate(ITEMS)],
    "shuffling loader": data.DataLoader(TENSORS, 5, shuffle=True, drop_last=True),
    "one rank": data.DataLoader(TENSORS, sampler=data.DistributedSampler(TENSORS, 2, 1)),
    "collate": data.DataLoader([(255 - image, label) for image, label in ITEMS], 5, collate_fn=collate_to_dict),
    "stream": data.DataLoader(Stream(lambda: ITEMS), 5, drop_last=True),
    "stream of batches": Stream(lambda: data.DataLoader(TENSORS, 5)),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms(form):
    assert_gives(FORMS[form])


@pytest.mark.parametrize("shape", [(12, 8, 8), (12, 1, 8, 8), (12, 8, 8, 1)])
def test_grey_arrays_get_three_equal_channels(shape):
    assert_gives((LAST[..., 0].reshape(shape), LABELS), images=IMAGES[:, [0, 0, 0]])


def test_a_nearly_black_image_of_wide_integers_stays_black():
    images = torch.cat([IMAGES[:1] % 2, IMAGES[1:]])
    assert_gives((images.long(), LABELS), images=images)
    assert_gives((images.long() % 2, LABELS), images=images % 2 * 255)


def test_labels_that_are_names():
    write_images("{row}.png")
    files = [(f"{row}.png", WORDS[row]) for row in ALL]
    for dataset in (IMAGES, pd.Series(WORDS, SHUFFLED, "category")), (IMAGES, pd.get_dummies(WORDS)), files:
        assert_gives(dataset, labels=WORDS)


@pytest.mark.parametrize(
    "options",
    [
        {"sampler": data.SubsetRandomSampler([7, 2, 5])},
        {"sampler": data.WeightedRandomSampler([row in (2, 5, 7) for row in ALL], 2)},
        {"sampler": [5, 2, 7, 2]},
        {"batch_sampler": [[7], [2, 5]]},
        {"batch_sampler": data.BatchSampler(data.SubsetRandomSampler([7, 2, 5]), 2, True)},
    ],
)
def test_a_sampler_limits_the_rows(options):
    assert_gives(data.DataLoader(TENSORS, **options), [2, 5, 7])


def test_a_shuffling_stream_gives_the_same_rows_each_time():
    stream = Stream(lambda: random.sample(ITEMS, 12))
    images, labels = contents(stream)
    rows = [next(row for row in ALL if torch.equal(IMAGES[row], image)) for image in images]
    assert (sorted(rows), labels) == (list(ALL), [LABELS[row] for row in rows])
    assert_gives(stream, rows)


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (iter(ITEMS), "only once"),
        (IMAGES, "no labels"),
        (Stream(lambda: itertools.cycle(ITEMS)), "more than 100 images"),
        (Stream(lambda: [(torch.rand(3, 8, 8), 0)]), "random transforms"),
        (data.DataLoader(range(999), sampler=Stream(lambda: random.sample(range(999), 9))), "other images each time"),
        ((IMAGES, np.full((12, 2), 0.5)), "nor one-hot"),
        ((IMAGES, np.ones((12, 2))), "nor one-hot"),
        ((IMAGES, [*WORDS[1:], None]), "Label 11 is None"),
        ((LAST.astype(np.uint16), LABELS), "uint8"),
        ([(image, row, label) for row, (image, label) in enumerate(ITEMS)], "row number"),
        ([{"photo": IMAGES[0], "kind": 0}], "It has: photo, kind"),
        ({"train": TENSORS}, "choose from: train"),
    ],
)
def test_unusable_objects_stop(dataset, message, monkeypatch):
    monkeypatch.setattr(streams, "MAX_IMAGES", 100)
    with pytest.raises(clo.CloBenchError, match=message):
        contents(dataset)


def test_joined_folders_that_lack_classes_keep_their_names():
    owls, others = ([row for row in ALL if (WORDS[row] == "owl") == wanted] for wanted in (True, False))
    write_images("a/{word}/{row:02}.png", rows=owls)
    write_images("b/{word}/{row:02}.png", rows=others)
    rows = owls + sorted(others, key=WORDS.__getitem__)
    joined = ImageFolder("a") + data.Subset(ImageFolder("b"), range(8))
    assert_gives(joined, rows, WORDS)
    assert_gives(data.DataLoader(data.Subset(joined, [9, 1]), shuffle=True), [rows[9], rows[1]], WORDS)
    relabelled = data.DataLoader(ImageFolder("a"), collate_fn=lambda items: ([items[0][0]], [7]))
    assert_gives(relabelled, owls, [7] * 12)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz(save):
    save("keras.npz", x_train=255 - LAST, y_train=LABELS, x_test=LAST, y_test=np.eye(3)[LABELS])
    assert_gives("keras.npz")
    assert_gives("keras.npz", images=255 - IMAGES, split="train")
    save("plain.npz", np.asfortranarray(IMAGES), LABELS, class_names=NAMES)
    assert_gives("plain.npz", labels=WORDS)


@pytest.mark.parametrize(
    ("images", "labels"), [("fog", "labels"), ("X_test", "y_test"), ("v6_data", "v6_labels"), ("a", "a_labels")]
)
def test_npy_finds_its_labels(images, labels):
    np.save("labels.npy", [0] * 12)
    np.save(f"{images}.npy", LAST)
    np.save(f"{labels}.npy", LABELS)
    assert_gives(f"{images}.npy")
    assert images != "X_test" or contents(".")[1] == LABELS


@pytest.mark.parametrize(("images", "labels"), [("images", "true_labels"), ("testX", "testY")])
def test_npy_files_follow_the_names_of_an_npz_file(images, labels):
    for name, values in ((images, LAST), (labels, LABELS), ("targets", [0] * 12)):
        np.save(f"{name}.npy", values)
    assert_gives(".")
    assert_gives(f"{images}.npy")


def test_bad_array_files():
    np.savez("pickled.npz", images=LAST, labels=np.array(WORDS, object))
    np.savez("short.npz", images=LAST, labels=LABELS[1:])
    np.savez("seen.npz", x_train=LAST, y_train=LABELS)
    np.save("alone.npy", LAST)
    np.save("cut_labels.npy", LABELS)
    Path("cut.npy").write_bytes(Path("alone.npy").read_bytes()[:-9])
    faults = {"pickled.npz": "could run code", "short.npz": "12 images", "seen.npz": "choose from: train"}
    for file, message in (faults | {"alone.npy": "no labels", "cut.npy": "cannot be read"}).items():
        with pytest.raises(clo.CloBenchError, match=message):
            contents(file)


def test_parquet_with_a_column_of_splits():
    Path("d").mkdir()
    cells = {"image": [as_png(picture(image)) for image in IMAGES], "label": 0, "true_label": LABELS}
    pd.DataFrame(cells | {"subset": ["train"] * 8 + ["test"] * 4}).to_parquet("d/all.parquet")
    for dataset in "d", "d/all.parquet":
        assert_gives(dataset, range(8, 12))
        assert_gives(dataset, range(8), split="train")


def test_hugging_face():
    import datasets

    features = datasets.Features({"photo": datasets.Image(), "label": datasets.ClassLabel(names=NAMES)})
    whole = datasets.Dataset.from_dict({"photo": list(map(picture, IMAGES)), "label": LABELS}, features)
    shuffled = whole.select(SHUFFLED)
    assert_gives(shuffled.with_format("torch"), SHUFFLED, WORDS)
    whole = whole.rename_column("photo", "image")
    assert_gives(whole.to_iterable_dataset(), labels=WORDS)
    assert_gives(data.DataLoader(whole.with_format("torch"), 5, shuffle=True), labels=WORDS)
    assert_gives(whole.with_transform(lambda batch: batch), labels=WORDS)
    assert_gives(whole.with_transform(lambda batch: batch | {"label": [7]}), labels=[7] * 12)
    assert_gives(datasets.Dataset.from_dict({"image": LAST, "label": WORDS}), labels=WORDS)
    unlabelled = datasets.Dataset.from_dict({"photo": [picture(IMAGES[0])], "label": [-1]}, features)
    splits = datasets.DatasetDict(train=whole, validation=shuffled, test=unlabelled)
    splits.save_to_disk("saved")
    for dataset in splits, "saved":
        assert_gives(dataset, SHUFFLED, WORDS)
        assert_gives(dataset, labels=WORDS, split="train")


def test_train_inspect_and_verify_take_the_forms():
    write_images("{row}.png")
    np.savez("set.npz", x_train=LAST, y_train=LABELS, x_test=255 - LAST[:5], y_test=LABELS[:5])
    frame = pd.DataFrame({"path": [f"{row}.png" for row in ALL], "label": LABELS})
    for name, dataset in {"npz": "set.npz", "frame": frame, "loader": FORMS["shuffling loader"]}.items():
        config = clo.train("mlp", dataset, f"{name} model", steps=1)
        assert (config.images["training"], config.images["test"]) == (11, 5 if name == "npz" else 0)
        clo.inspect(dataset, "mi")
        clo.evaluate(linear(8, 3), dataset, "npixel-random", budget=1, out=name)
        assert not clo.verify(name, linear(8, 3), dataset)[0].problems


class Counted(data.Dataset):
    """Writes each image into one buffer. With `turns`, those rows' images change after their first reading."""

    def __init__(self, turns=()):
        self.reads, self.turns, self.buffer = [0] * 300, turns, torch.zeros(3, 4, 4)

    def __len__(self):
        return len(self.reads)

    def __getitem__(self, row):
        self.reads[row] += 1
        return self.buffer.fill_(row % 200 + (row in self.turns and self.reads[row] > 1)).div_(255), row % 2


def test_a_label_that_came_with_its_image_is_not_made_again():
    image_set = open_image_set(dataset := Counted())
    assert len(list(image_set.read(range(300)))) == 300
    assert [image_set.label(row) for row in range(300)] == [0, 1] * 150
    assert set(dataset.reads[20:]) == {1}


def test_a_dataset_makes_most_images_once_and_a_random_part_is_still_found():
    clo.evaluate(linear(4), dataset := Counted(), "npixel-random", budget=1, mean=0, std=1)
    assert dataset.reads.count(1) > 150
    with pytest.raises(clo.CloBenchError, match="random transforms"):
        clo.evaluate(linear(4), Counted(turns=range(270, 300)), "npixel-random", budget=1, mean=0, std=1)
