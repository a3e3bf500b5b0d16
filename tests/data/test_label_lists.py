"""Label lists as data sets ship them give the right images and classes, or an error that names the cause."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from forms import IMAGES, LABELS, WORDS, assert_gives, write_images, write_list
from scipy.io import savemat
from toys import picture

import robustbench_clo as clo
from robustbench_clo.data.catalog import open_for_training
from robustbench_clo.training.data import open_splits

FIRST_SYNSETS = ["n01440764", "n01443537", "n01484850"]
SYNSETS = [FIRST_SYNSETS[label] for label in LABELS]
VAL = "ILSVRC2012_val_{number:08}"


@pytest.mark.parametrize(
    ("header", "line", "images", "labels"),
    [
        ("Filename;Width;Roi.X1;ClassId", "{row}.ppm;8;0;{label}", "GTSRB/Final_Test/Images/{row}.ppm", LABELS),
        ("Width,ClassId,Path", "8,{label},Test/{row}.png", "Test/{row}.png", LABELS),
        ("", "my photos/a, {row}.png  {label}", "my photos/a, {row}.png", LABELS),
        ("", "a{row} {label}", "a{row}.png", LABELS),
        ("path label", "{row}.png {label}", "{row}.png", LABELS),
        ("Image class list", "{row}.png {label}", "{row}.png", LABELS),
        ("Foto;Klasse", "{row}.png;{label},0", "{row}.png", LABELS),
        ("id,breed", "{row:03},{word}", "images/{row:03}.JPG", WORDS),
        (",id_code,diagnosis", "{row},a.{row},{label}", "a.{row}.png", LABELS),
        ("id,file,label", "{number},{row}.png,{label}", "{row}.png", LABELS),
        ("id,label", "{row}.0,{label}.000e+00", "{row}.png", LABELS),
        ("path,target,true_label", "{row}.png,{other},{label}", "{row}.png", LABELS),
        ("path,label,Ground Truth", "{row}.png,{other},{label}", "{row}.png", LABELS),
        ("path,target,label", "{row}.png,{other},{label}", "{row}.png", LABELS),
        ("ImageId,TrueLabel,TargetClass", "{row},{label},{other}", "images/{row}.png", LABELS),
        ("path,label,subset", "{row}.png,{label},night{other}", "{row}.png", LABELS),
    ],
)
def test_layouts(header, line, images, labels):
    write_images(images)
    assert_gives(write_list("list.csv", header, line), labels=labels)


def test_a_column_for_each_class_of_which_one_is_a_train():
    write_images("{row}.png")
    hot = [",".join(map(str, np.eye(3)[label])) for label in LABELS]
    write_list("list.csv", "image_id,bus,train,tram", "{row},{hot}", hot=hot)
    assert_gives("list.csv", labels=[["bus", "train", "tram"][label] for label in LABELS])


@pytest.mark.parametrize(
    ("header", "line", "message"),
    [
        ("path,target,category", "{row}.png,{other},{label}", "both target and category"),
        ("path,prediction", "{row}.png,{other}", "Rename the column"),
        ("path,split", "{row}.png,test", "Rename the column"),
        ("path,a,b", "{row}.png,{label},{other}", "line 2: one class"),
        ("path,a,b", "{row}.png,1,1", "line 2: one class"),
        ("path,label,set", "{row}.png,{label},Training", "choose from: Training"),
        ("path,label,set,phase", "{row}.png,{label},test,train", "both set and phase"),
        ("id,label", "{row},{label}", "0.jpg or 0.png"),
        ("gone,1", "{row}.png,{label}", "line 1.*gone"),
    ],
)
def test_ambiguous_lists_stop(header, line, message):
    write_images("{row}.png")
    write_images("{row}.jpg")
    with pytest.raises(clo.CloBenchError, match=message):
        assert_gives(write_list("list.csv", header, line))


@pytest.mark.parametrize(
    ("title", "seen", "held_out"),
    [
        ("subset", "train", "test"),
        ("Split", "training", "testing"),
        ("data set", "TRAIN", "dev"),
        ("Usage", "Training", "Holdout"),
        ("anything", "train", "validation"),
        ("is_valid", "False", "True"),
        ("is_training_image", "1", "0"),
    ],
)
def test_split_columns(title, seen, held_out):
    write_images("{row}.png")
    write_list("list.csv", f"path,label,{title}", "{row}.png,{label},{part}", part=[seen] * 8 + [held_out] * 4)
    for dataset in "list.csv", pd.read_csv("list.csv"):
        assert_gives(dataset, range(8, 12))
        assert_gives(dataset, range(8), split="train")
        training, _, test = open_splits(dataset, None)
        assert (training.size, test.size) == (8, 4)


@pytest.mark.parametrize("list_file", ["val.txt", "val/labels.csv", "meta/val.txt", "val_labels.tsv"])
def test_a_flat_folder_finds_its_list(list_file):
    write_images("val/{row}.png")
    write_images("train/{word}/{row}.png", 255 - IMAGES)
    write_list("train.txt", "", "{word}/{row}.png {label}")
    write_list(list_file, "", "{row}.png {label}")
    Path("val/notes.txt").write_bytes("Größe".encode("cp1252"))
    for dataset in "val", ".", list_file:
        assert_gives(dataset)
    assert open_for_training("val", None).class_names == ["0", "1", "2"]
    assert open_splits(".", None)[2] is None  # the numbers cannot be matched to the training folders


def test_a_competition_whose_test_images_have_the_same_ids_and_no_labels():
    write_images("train/{row}.png")
    write_images("test/{row}.png", 255 - IMAGES)
    write_list("trainLabels.csv", "id,label", "{row},{word}")
    write_list("test/sampleSubmission.csv", "id,label", "{row},owl")
    assert_gives("trainLabels.csv", labels=WORDS)
    assert_gives("train", labels=WORDS)
    assert_gives(".", labels=WORDS, split="train")
    for dataset in "test", ".":
        with pytest.raises(clo.CloBenchError, match="no class folders"):
            assert_gives(dataset)
    Path("trainLabels.csv").rename("labels.csv")
    for dataset in "test", "labels.csv":
        with pytest.raises(clo.CloBenchError, match="is in both"):
            assert_gives(dataset)


def test_one_folder_of_images_with_a_list_for_each_split():
    write_images("data/images/{row}.png")
    write_list("data/train.txt", "", "{row}.png {label}", range(8))
    with pytest.raises(clo.CloBenchError, match="choose from: train"):
        assert_gives("data")
    write_list("data/val.txt", "", "{row}.png {label}", range(8, 12))
    assert_gives("data", range(8, 12))
    assert_gives("data", range(8), split="train")
    write_list("data/val_noisy.txt", "", "{row}.png {other}", range(8, 12))
    with pytest.raises(clo.CloBenchError, match="Give one as --dataset"):
        assert_gives("data")


def test_tiny_imagenet():
    write_images("tiny/val/images/val_{row}.JPEG")
    write_images("tiny/test/images/test_{row}.JPEG", 255 - IMAGES)
    write_images("tiny/train/n01440764/images/{row}.JPEG", 255 - IMAGES)
    write_list("tiny/val/val_annotations.txt", "", "val_{row}.JPEG\t{synset}\t0\t0\t7\t7", synset=SYNSETS)
    for dataset in "tiny", "tiny/val", "tiny/val/val_annotations.txt":
        assert_gives(dataset, labels=SYNSETS)
    assert open_splits("tiny", None)[1] == "val"
    write_list("tiny/val/val_annotations.txt", "", "val_{row}.JPEG\t{synset}\t0\t0\t7\t", synset=SYNSETS)
    assert_gives("tiny", labels=SYNSETS)


def test_kaggles_imagenet():
    write_images(f"ILSVRC/Data/CLS-LOC/val/{VAL}.JPEG")
    write_list("LOC_val_solution.csv", "ImageId,PredictionString", VAL + ",{s} 1 2 3 4 {s} 5 6 7 8 ", s=SYNSETS)
    for dataset in "LOC_val_solution.csv", "ILSVRC/Data/CLS-LOC/val":
        assert_gives(dataset, labels=SYNSETS)


def test_the_devkits_ids_become_synsets_and_never_indices():
    write_images(f"val/{VAL}.JPEG")
    ids, data = [[361, 171, 490][label] for label in LABELS], "ILSVRC2012_devkit_t12/data"
    write_list(f"{data}/ILSVRC2012_validation_ground_truth.txt", "", "{id}", id=ids)
    write_list("other/pairs.txt", "", f"../val/{VAL}.JPEG {{id}}", id=ids)
    for dataset in "val", "other/pairs.txt":
        with pytest.raises(clo.CloBenchError, match=r"not a model's indices.*meta\.mat"):
            assert_gives(dataset)
    synsets = np.array(list(zip([361, 171, 490], FIRST_SYNSETS, strict=True)), [("ILSVRC2012_ID", int), ("WNID", "O")])
    for folder, dataset in (data, "val"), ("other", "other/pairs.txt"):
        savemat(f"{folder}/meta.mat", {"synsets": synsets})
        assert_gives(dataset, labels=SYNSETS)


def test_the_nips_competition_counts_from_one():
    write_images("images/{row}.png")
    header, true = "ImageId,TrueLabel,TargetClass,OriginalLandingURL", [label + 1 for label in LABELS]
    assert_gives(write_list("images.csv", header, "{row},{true},9,x", true=true), labels=SYNSETS)


def test_data_frames():
    write_images("images/{row}.png")
    paths = [Path(f"images/{row}.png") for row in range(12)]
    frame = pd.DataFrame({"path": paths, "label": pd.Categorical(WORDS)}).sample(frac=1, random_state=0)
    assert_gives(frame, frame.index, WORDS)
    assert_gives(frame.set_index("path"), frame.index, WORDS)
    assert_gives(pd.DataFrame({"id": range(12), "label": map(float, LABELS)}))
    assert_gives(pd.DataFrame({"image": map(picture, IMAGES), "label": LABELS}).iloc[::-1], range(11, -1, -1))
    with pytest.raises(clo.CloBenchError, match="row 1: a cell is empty"):
        assert_gives(pd.DataFrame({"path": paths[:2], "label": [0, None]}))


def test_earlier_rules_read_a_list_as_stored_results_did():
    write_images("{row}.png")
    header, part = "path,target,true_label,subset,split", ["train", "test"] * 6
    assert_gives(write_list("list.csv", header, "{row}.png,{label},{other},{part},train", part=part), version=2)
