"""Choices that could go wrong silently: the order of numbered classes, the crop, and damaged EXIF data."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torchvision.datasets import ImageFolder
from toys import noise, picture, write_folders

import robustbench_clo as clo
from robustbench_clo.data.catalog import open_image_set
from robustbench_clo.data.framing import choose_framing
from robustbench_clo.data.images import decode
from robustbench_clo.data.labels import Vocabulary, map_labels, read_label_map


def indices(names, outputs, label_map=None, model_names=None, version=None):
    """The model's index for each folder, in the order given."""
    source = open_image_set(write_folders(Path("d"), noise(len(names)), names), version=version)
    given = label_map and read_label_map(label_map)
    mapping = map_labels(source, range(len(names)), Vocabulary(model_names, outputs), given)
    return [mapping[source.class_names.index(str(name))] for name in names]


@pytest.mark.parametrize("model_names", [None, [f"LABEL_{index}" for index in range(12)]])
@pytest.mark.parametrize("names", [range(12), range(1, 12), range(10), [10, 11]])
def test_numbered_folders_of_two_possible_orders_stop(names, model_names):
    with pytest.raises(clo.CloBenchError, match=r"--label-map numbers.*--label-map sorted"):
        indices(names, 12, model_names=model_names)
    assert indices(names, 12, "numbers") == indices(names, 12, version=2) == list(names)


def test_sorted_is_imagefolders_order():
    assert indices(range(12), 12, "sorted") == [ImageFolder("d").class_to_idx[str(name)] for name in range(12)]


@pytest.mark.parametrize(
    ("names", "outputs", "model_names"),
    [(range(10), 10, None), (["02", "10"], 12, None), ([2, 10], 1000, None), ([2, 10], 12, list("abcdefghijkl"))],
)
def test_numbered_folders_of_one_order(names, outputs, model_names):
    assert indices(names, outputs, model_names=model_names) == list(map(int, names))


def test_labels_that_count_from_one_stop_whatever_rows_are_chosen():
    source = open_image_set((noise(3), [1, 2, 3]))
    with pytest.raises(clo.CloBenchError, match="--label-map from-1"):
        map_labels(source, {1}, Vocabulary(None, 3), None)
    assert map_labels(source, {1, 3}, Vocabulary(None, 3), "from-1") == {1: 0, 3: 2}
    assert indices(range(1, 13), 12, "from-1") == list(range(12))


def test_files_of_the_models_size_stay_as_they_are_and_others_are_cropped():
    images = [*noise(8, 144), noise(1, 200)[0]]
    source = open_image_set(write_folders(Path("d"), images, "a" * 9))

    def framed(source, crop=None):
        return torch.stack([image for _, image in choose_framing(source, None, 144, crop).read(source, range(9))])

    cropped = framed(source, 0.875)
    assert torch.equal(framed(source), torch.stack([*images[:8], cropped[8]]))
    assert not torch.equal(cropped[0], images[0])
    assert torch.equal(framed(replace(source, earlier_rules=True)), cropped)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize("orientation", range(10))
def test_orientation_agrees_with_pillow(orientation, suffix):
    exif, file = Image.Exif(), Path(f"a.{suffix}")
    exif[274] = orientation
    picture(noise(1)[0, :, 3:]).save(file, exif=exif if suffix != "tif" or 0 < orientation < 9 else Image.Exif())
    with Image.open(file) as image:
        assert np.array_equal(decode(file, ""), ImageOps.exif_transpose(image))


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
def test_damaged_exif_costs_no_image(suffix):
    image, file = picture(noise(1)[0, :, 3:]), Path(f"a.{suffix}")
    turn, text = b"\x01\x12\0\3\0\0\0\1\0\6\0\0", b"\x01\x1b\0\2\0\0\0\3no\0\0"
    whole = b"Exif\0\0MM\0*\0\0\0\x08\0\2" + turn + text + bytes(4)
    for exif, size in (whole, (9, 12)), (whole[:12], (12, 9)), (b"Exif\0\0not a header", (12, 9)):
        image.save(file, exif=exif)
        assert decode(file, "").size == size
