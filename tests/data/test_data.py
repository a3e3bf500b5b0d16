import json
from collections import Counter

import huggingface_hub
import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from timm.data import ImageNetInfo
from toys import linear, noise, picture, write_folders, write_parquet

import robustbench_clo as clo
from robustbench_clo.data import selection
from robustbench_clo.data.catalog import open_image_set
from robustbench_clo.data.cifar import CIFAR10, CIFAR100
from robustbench_clo.data.framing import choose_framing
from robustbench_clo.data.image_set import ImageSet
from robustbench_clo.data.images import decode
from robustbench_clo.data.labels import Vocabulary, map_labels, read_label_map

SYNSETS = ImageNetInfo().label_names()


def contents(source, rows=None):
    rows = range(source.size) if rows is None else rows
    images = [torch.from_numpy(np.array(image)).permute(2, 0, 1) for _, image in source.read(rows)]
    return torch.stack(images), [source.class_names[source.label(row)] for row in rows]


def mapped(names, outputs, model_names=None, numbered=False, label_map=None):
    source = ImageSet("toy", len(names), lambda row: row, None, names, numbered)
    given = None if label_map is None else read_label_map(label_map)
    return list(map_labels(source, range(len(names)), Vocabulary(model_names, outputs), given).values())


@pytest.mark.parametrize(
    ("names", "outputs", "options", "expected"),
    [
        (["n01443537", "n15075141"], 1000, {"model_names": SYNSETS}, [1, 999]),
        (["n01443537_goldfish", "Golden_Retriever", "toaster"], 1000, {}, [1, 207, 859]),
        (["0", "10", "2"], 11, {}, [0, 10, 2]),
        (["cat", "ship"], 10, {}, [3, 8]),
        (sorted(CIFAR10), 10, {}, list(range(10))),
        (["baby", "boy", "girl", "man", "woman"], 100, {"numbered": True}, [2, 11, 35, 46, 98]),
        (["baby", "boy", "girl", "man", "woman"], 5, {"numbered": True}, [0, 1, 2, 3, 4]),
        (["cat", "dog"], 2, {"model_names": ["Dog", "Cat"], "numbered": True}, [1, 0]),
        (["ant", "bee"], 2, {"label_map": "sorted"}, [0, 1]),
        (["ant", "bee"], 5, {"label_map": {"ant": 4, "bee": 4}}, [4, 4]),
    ],
)
def test_sure_mappings(names, outputs, options, expected):
    assert mapped(names, outputs, **options) == expected


@pytest.mark.parametrize(
    ("names", "outputs", "options"),
    [
        (["ant", "bee"], 2, {}),
        (["crane", "toaster"], 1000, {}),  # a bird and a machine
        (list(CIFAR10), 1000, {"model_names": SYNSETS, "numbered": True}),
        (list(CIFAR10), 100, {"numbered": True}),
        (list(CIFAR100), 10, {"numbered": True}),
        (["1", "2"], 2, {}),
        (["ant", "bee"], 2, {"model_names": ["cat", "dog"], "numbered": True}),
    ],
)
def test_unsure_mappings_stop(names, outputs, options):
    with pytest.raises(clo.CloBenchError, match="--label-map"):
        mapped(names, outputs, **options)


def test_an_imagefolder_of_some_synsets_maps_by_name(tmp_path):
    write_folders(tmp_path / "d", noise(2), ["n01443537", "n15075141"])
    dataset = torchvision.datasets.ImageFolder(tmp_path / "d", torchvision.transforms.ToTensor())
    report = clo.evaluate(linear(12, 1000), dataset, "npixel-random", budget=1)
    assert [record.label for record in report.records()] == [1, 999]


def test_limit_takes_first_rows_or_spreads_over_sorted_classes():
    def select(labels, limit, seed=0):
        return selection.select(ImageSet("toy", len(labels), labels.__getitem__, None), limit, seed)

    assert select([1, 0, 2, 1, 0, 2], 4) == [0, 1, 2, 3]
    labels = [0] * 50 + [1] * 30 + [2] * 20
    assert Counter(labels[row] for row in select(labels, 10)) == {0: 5, 1: 3, 2: 2}
    assert set(select(labels, 7)) < set(select(labels, 12)) != set(select(labels, 12, seed=1))
    assert max(select(list(range(500)), 20)) > 250


def test_parquet_streams_any_rows_across_shards_and_groups(tmp_path):
    images, labels = noise(150, 4), [row % 3 for row in range(150)]
    write_parquet(tmp_path / "d/test-00000-of-00002.parquet", images[:12], labels[:12], "abc")
    write_parquet(tmp_path / "d/test-00001-of-00002.parquet", images[12:], labels[12:], "abc", group=100)
    write_parquet(tmp_path / "d/train-00000-of-00001.parquet", images[:2], labels[:2], "abc")
    rows = [0, 4, 11, 12, 80, 149]
    read, names = contents(open_image_set(tmp_path / "d"), rows)
    assert torch.equal(read, images[rows])
    assert names == ["abc"[row % 3] for row in rows]
    assert open_image_set(tmp_path / "d", "train").size == 2


def test_folders_as_people_keep_them(tmp_path):
    images = noise(3)
    root = write_folders(tmp_path / "d/val", images, ["bär", "bär", "train"])
    write_folders(tmp_path / "d/train", noise(5), ["bär"] * 5)
    (root / "bär/001.png").rename(root / "bär/001.PNG")
    (root / "empty").mkdir()
    for stray in (".DS_Store", "bär/._000.png", "bär/Thumbs.db", "notes.txt"):
        (root / stray).write_text("x")
    for folder in (tmp_path / "d", root):
        read, names = contents(open_image_set(folder))
        assert torch.equal(read, images)
        assert names == ["bär", "bär", "train"]


@pytest.mark.parametrize(
    "text",
    [
        "path,label\na/000.png,3\nb/001.png,1\n",
        "a/000.png,3\nb/001.png,1",
        "\ufeffLabel; File Name;note\r\n3.0;a\\000.png;x\r\n\r\n1; b\\001.png;\r\n;;\r\n",
        'My test set\n\nimage\tclass\n"a/000.png"\t3\nb/001.png\t1\n',
    ],
)
def test_csv_as_people_save_it(text, tmp_path):
    images = noise(2)
    write_folders(tmp_path, images, "ab")
    (tmp_path / "d.csv").write_bytes(text.encode())
    read, names = contents(open_image_set(tmp_path / "d.csv"))
    assert torch.equal(read, images)
    assert names == ["3", "1"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,label\ngone.png,1", "line 2.*gone.png"),
        ("path,label\nx.png,", "line 2.*empty"),
        ("a,b,c\n1,2,3", "header"),
    ],
)
def test_bad_csv(text, message, tmp_path):
    (tmp_path / "d.csv").write_text(text)
    with pytest.raises(clo.CloBenchError, match=message):
        open_image_set(tmp_path / "d.csv")


def test_odd_images_decode_upright_in_8_bits(tmp_path):
    Image.fromarray(np.full((4, 4), 128 * 257, np.uint16)).save(tmp_path / "deep.png")
    assert decode(tmp_path / "deep.png", "").getpixel((0, 0)) == (128, 128, 128)
    exif = Image.Exif()
    exif[274] = 6
    Image.new("CMYK", (8, 4)).save(tmp_path / "turned.jpg", exif=exif)
    turned = decode(tmp_path / "turned.jpg", "")
    assert (turned.size, turned.mode) == ((4, 8), "RGB")


def test_an_unreadable_image_stops_the_run_before_any_attack(tmp_path, cnn):
    root = write_folders(tmp_path / "d", noise(300), [0] * 300)
    (root / "0/299.png").write_bytes((root / "0/299.png").read_bytes()[:80])
    with pytest.raises(clo.CloBenchError, match=r"299\.png cannot be read"):
        clo.evaluate(cnn, root, out="out")
    assert not list(tmp_path.glob("out/records/*"))


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [
        (noise(2).float(), [0, 1], r"floats in \[0, 1\]"),
        (torch.rand(2, 12, 12, 5), [0, 1], "height, width"),
        (noise(2), [0], "2 images but 1 labels"),
        (noise(2), [0, 4], "outputs are 0 to 3"),
        (noise(2), [0, -1], "no class index"),
        (noise(0), [], "no images"),
        ([noise(1)[0], noise(1, 16)[0]], [0, 1], "--size"),
        (torch.zeros(1, 3, 4, 2000), [0], "limit"),
    ],
)
def test_bad_tensors(images, labels, message, cnn):
    with pytest.raises(clo.CloBenchError, match=message):
        clo.evaluate(cnn, (images, labels))


def test_small_images_are_attacked_as_they_are_and_photos_as_cropped():
    config = {"input_size": (3, 224, 224), "crop_pct": 0.95, "interpolation": "bicubic"}
    small = choose_framing(open_image_set((noise(2, 32), [0, 0])), config, None)
    assert (small.size, small.upscale, small.crop) == ((32, 32), (224, 224), None)
    sample = open_image_set("imagenet-sample")
    photos = choose_framing(sample, config, None)
    resize = torchvision.transforms.Resize(235, torchvision.transforms.InterpolationMode.BICUBIC)
    expected = torchvision.transforms.CenterCrop(224)(resize(next(sample.read([0]))[1]))
    assert picture(next(photos.read(sample, [0]))[1]).tobytes() == expected.tobytes()
    assert (sample.size, sample.label(0)) == (20, 243)


@pytest.mark.parametrize(
    ("name", "repo", "file", "columns", "classes", "expected"),
    [
        ("cifar10", "uoft-cs/cifar10", "plain_text/test", ("img", "label"), CIFAR10, ["bird", "airplane", "bird"]),
        ("cifar100", "uoft-cs/cifar100", "cifar100/test", ("img", "fine_label"), CIFAR100, ["baby", "apple", "baby"]),
        ("cifar100_people", "uoft-cs/cifar100", "cifar100/test", ("img", "fine_label"), CIFAR100, ["baby", "baby"]),
        ("cifar100-coarse", "uoft-cs/cifar100", "cifar100/test", ("img", "coarse_label"), "abc", ["c", "a", "c"]),
        ("cats-vs-dogs", "microsoft/cats_vs_dogs", "data/train", ("image", "labels"), "abc", ["c", "a", "c"]),
        ("imagenet", "ILSVRC/imagenet-1k", "data/validation", ("image", "label"), "abc", ["c", "a", "c"]),
    ],
)
def test_hub_data_sets(name, repo, file, columns, classes, expected, tmp_path, monkeypatch):
    images = noise(3)
    shard = write_parquet(tmp_path / f"hub/{file}-00000-of-00001.parquet", images, [2, 0, 2], classes, *columns)

    def download(repo_id, repo_type, allow_patterns):
        assert (repo_id, repo_type) == (repo, "dataset")
        assert shard.match(allow_patterns)
        return tmp_path / "hub"

    monkeypatch.delenv("IMAGENET_DIR", raising=False)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    read, names = contents(open_image_set(name))
    assert names == expected
    assert torch.equal(read[-1], images[-1])


def test_imagenette_through_torchvision(tmp_path, monkeypatch):
    write_folders(tmp_path / "source/imagenette2/val", noise(2), ["n01440764", "n03888257"])
    for file in (tmp_path / "source").rglob("*.png"):
        Image.open(file).save(file.with_suffix(".JPEG"))
        file.unlink()

    def fetch(url, root, md5):
        (tmp_path / "source/imagenette2").rename(root / "imagenette2")

    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.setattr(torchvision.datasets.imagenette, "download_and_extract_archive", fetch)
    for _ in ("download", "cache"):
        assert contents(open_image_set("imagenette"))[1] == ["n01440764", "n03888257"]


def test_imagenet_from_a_local_folder(tmp_path, monkeypatch):
    write_folders(tmp_path / "ilsvrc/val", noise(2), SYNSETS[:2])
    monkeypatch.setenv("IMAGENET_DIR", str(tmp_path / "ilsvrc"))
    assert contents(open_image_set("imagenet"))[1] == SYNSETS[:2]


@pytest.mark.parametrize("name", ["cifar10", "imagenette"])
def test_no_network(name, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(clo.CloBenchError, match=r"could not be fetched.*Check the network"):
        open_image_set(name)


def test_a_label_map_file(tmp_path):
    (tmp_path / "map.json").write_text(json.dumps({"ant": 1}), encoding="utf-8-sig")
    assert mapped(["ant"], 2, label_map=tmp_path / "map.json") == [1]
    with pytest.raises(clo.CloBenchError, match="lacks 'bee'"):
        mapped(["ant", "bee"], 2, label_map=tmp_path / "map.json")


def test_target_names_follow_the_data_set_not_the_assumed_classes(tmp_path):
    names = ["airplane", "bird", "car", "cat", "deer", "dog", "horse", "monkey", "ship", "truck"]
    data = write_parquet(tmp_path / "stl.parquet", noise(2), [0, 1], names)
    assert clo.evaluate(linear(12, 10), data, budget=1, queries=2, target="bird").rows[0].target == 1
    with pytest.raises(clo.CloBenchError, match="not one class"):
        clo.evaluate(linear(12, 10), data, target="frog")


def test_matches_by_name_are_shown(tmp_path):
    report = clo.evaluate(linear(12, 1000), write_folders(tmp_path / "d", noise(1), ["mouse"]), budget=1, queries=1)
    assert "mouse → 673 (mouse, computer mouse)" in report.notes[0]


@pytest.mark.parametrize(
    "labels",
    [
        [0] * 60 + [1] * 60 + [0],
        [2] + [0] * 40 + [1] * 40 + [2] * 40,
        [label for _ in ("first batch", "second batch") for label in range(3) for _ in range(30)],
        [0, 1] * 50 + [2, 3] * 50,
    ],
)
def test_limit_spreads_wherever_the_order_follows_the_classes(labels):
    rows = selection.select(ImageSet("toy", len(labels), labels.__getitem__, None), 24, 0)
    assert set(Counter(labels[row] for row in rows).values()) == {24 // len(set(labels))}


@pytest.mark.parametrize("seed", range(10))
def test_limit_keeps_the_first_rows_of_shuffled_data(seed):
    labels = torch.randint(2 + 10 * seed, (1000,), generator=torch.Generator().manual_seed(seed)).tolist()
    assert selection.select(ImageSet("toy", 1000, labels.__getitem__, None), 100, 0) == list(range(100))


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["test-00001-of-00003", "test-00002-of-00003"], "lacks shard 0"),
        (["test-00001-of-00003", "test-00003-of-00003"], "lacks shard 2"),
        (["part-0", "part-2"], "lacks shard 1"),
        (["cifar10-test-0000", "cifar10-test-0002"], "lacks shard 1"),
        (["data_0", "data_1", "data_3"], "lacks shard 2"),
        (["test-00000-of-00001", "test-00000-of-00002", "test-00001-of-00002"], "several downloads"),
    ],
)
def test_incomplete_shards_are_refused(names, message, tmp_path):
    for name in names:
        write_parquet(tmp_path / f"d/{name}.parquet", noise(2), [0, 1])
    with pytest.raises(clo.CloBenchError, match=message):
        open_image_set(tmp_path / "d")


def test_imagenets_unlabelled_test_folder_is_passed_over(tmp_path, monkeypatch):
    write_folders(tmp_path / "ilsvrc/val", noise(2), SYNSETS[:2])
    write_folders(tmp_path / "ilsvrc/test", noise(3), ["unknown"] * 3)
    monkeypatch.setenv("IMAGENET_DIR", str(tmp_path / "ilsvrc"))
    assert contents(open_image_set("imagenet"))[1] == SYNSETS[:2]


def test_a_limit_fetches_only_the_first_training_shards_of_imagenet(tmp_path, monkeypatch):
    def download(repo_id, repo_type, allow_patterns):
        for name in (f"data/train-{shard:05}-of-00009.parquet" for shard in range(9)):
            if (tmp_path / name).match(allow_patterns):
                write_parquet(tmp_path / name, noise(4), [0, 1, 1, 0])
        return tmp_path

    monkeypatch.delenv("IMAGENET_DIR", raising=False)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert open_image_set("imagenet", "train", 6).size == 8
    assert len(list(tmp_path.glob("data/*"))) == 2


def test_the_hubs_misspelt_crab_is_a_crab(tmp_path):
    names = ["cra" if name == "crab" else name for name in CIFAR100]
    file = write_parquet(tmp_path / "test.parquet", noise(1), [names.index("cra")], names)
    assert contents(open_image_set(file))[1] == ["crab"]


def test_a_16_bit_pgm_keeps_its_range(tmp_path):
    (tmp_path / "d/a").mkdir(parents=True)
    values = b"".join((257 * 16 * level).to_bytes(2) for level in range(16))
    (tmp_path / "d/a/grey.pgm").write_bytes(b"P5 4 4 65535\n" + values)
    assert contents(open_image_set(tmp_path / "d"))[0][0, 0].flatten().tolist() == list(range(0, 256, 16))


def test_two_labels_for_one_name_are_refused(tmp_path):
    (tmp_path / "map.json").write_text('{"ant": 0, "ant": 1}')
    with pytest.raises(clo.CloBenchError, match="'ant' twice"):
        mapped(["ant"], 2, label_map=tmp_path / "map.json")
    write_folders(tmp_path, noise(1), ["a"])
    (tmp_path / "list.csv").write_text("path,label\na/000.png,ant\na/000.png,bee\n")
    with pytest.raises(clo.CloBenchError, match="line 3"):
        open_image_set(tmp_path / "list.csv")


def test_limit_keeps_the_first_rows_of_shuffled_data_with_a_rare_class():
    for seed in range(30):
        labels = (torch.rand(3000, generator=torch.Generator().manual_seed(seed)) < 0.015).long().tolist()
        assert selection.select(ImageSet("toy", 3000, labels.__getitem__, None), 100, 0) == list(range(100))
