"""Which images are trained on, which are scored, and how they are augmented."""

import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from toys import noise, tinted, write_folders, write_parquet
from training_runs import weights

import robustbench_clo as clo
from robustbench_clo.data.catalog import open_image_set
from robustbench_clo.training import schedule
from robustbench_clo.training.augmenting import augmented


@pytest.mark.usefixtures("_no_plot")
def test_without_a_test_split_only_unseen_images_are_scored(tmp_path, monkeypatch):
    images, labels = tinted(60)
    write_folders(tmp_path / "all", images, [f"class {label}" for label in labels.tolist()])
    seen, real = [], schedule.run
    monkeypatch.setattr(
        schedule, "run", lambda log, trainer, *rest: seen.append(trainer.data.images) or real(log, trainer, *rest)
    )
    clo.train("mlp", "all", "m", steps=2)
    shutil.copytree("all", "moved")
    for dataset in (None, "moved"):
        scored = images[
            [int(Path(record.image).stem) for record in clo.evaluate("m", dataset, budget=1, queries=1).records()]
        ]
        assert (len(seen[0]), len(scored), len(torch.cat([seen[0], scored]).unique(dim=0))) == (54, 6, 60)
    assert clo.evaluate(clo.load_model("m"), (images, labels), budget=1, queries=1, limit=4).rows[0].n == 4
    assert clo.evaluate("m", (images, labels), budget=1, queries=1).rows[0].n == 6


@pytest.mark.usefixtures("_no_plot")
def test_training_images_are_scored_only_on_request(tmp_path):
    (tmp_path / "data/test.parquet").unlink()
    clo.train("mlp", "data", "m", steps=1)
    assert clo.evaluate("m", budget=1, queries=1).rows[0].n == 12
    report = clo.evaluate("m", split="train", budget=1, queries=1)
    assert (report.rows[0].n, any("trained on 108" in note for note in report.notes)) == (120, True)


@pytest.mark.usefixtures("_no_plot")
def test_layouts_as_people_have_them(tmp_path):
    images, names = noise(12, 8), ["cafe\u0301", "A", "a"] * 4

    def counts(dataset):
        config = clo.train("mlp", dataset, f"model of {dataset}", steps=1, validation=0.25)
        scored = clo.evaluate(f"model of {dataset}", budget=1, queries=1).rows[0].n
        return len(config.class_names), *config.images.values(), scored

    write_folders(tmp_path / "vehicles", images, ["bus", "train"] * 6)
    assert counts("vehicles") == (2, 9, 3, 0, 3)
    write_folders(tmp_path / "three/train", images, names)
    write_folders(tmp_path / "three/val", 255 - images[:2], names[:2])
    write_folders(tmp_path / "three", images[:1], ["test"])
    assert counts("three") == (3, 9, 3, 2, 2)
    lines = [
        f"{file},{row % 2 * 2 - 1},{'test' if row < 4 else 'Train'}"
        for row, file in enumerate(Path("vehicles").rglob("*.png"))
    ]
    Path("list.csv").write_text("\n".join(["path,label,split", *lines]))
    assert counts("list.csv") == (2, 6, 2, 4, 4)
    for split in ("Training", "Testing"):
        write_folders(tmp_path / "odd" / split, images, names)
    with pytest.raises(clo.CloBenchError, match="taken for classes"):
        counts("odd")


@pytest.mark.usefixtures("_no_plot")
def test_the_test_split_changes_no_weight(tmp_path):
    clo.train("mlp", "data", "first", steps=3)
    write_parquet(tmp_path / "data/test.parquet", noise(9, 16), [0] * 9, ["red", "green", "blue"])
    clo.train("mlp", "data", "second", steps=3)
    assert weights("first") == weights("second")


def test_augmentation_gives_reflected_shifts_and_mirror_images():
    image = noise(1, 32)
    padded = F.pad(image, (2, 2, 2, 2), "reflect")[0]
    crops = torch.stack([padded[:, y : y + 32, x : x + 32] for y in range(5) for x in range(5)])
    torch.manual_seed(0)
    found = augmented(image.expand(800, -1, -1, -1), torch.arange(800))
    assert torch.equal(found.unique(dim=0), torch.cat([crops, crops.flip(3)]).unique(dim=0))


def test_shapes_are_fixed_and_the_splits_differ():
    def first(split):
        return [image.tobytes() for _, image in open_image_set("shapes", split).read(range(30))]

    assert first("train") == first("train")
    assert len({*first("train"), *first(None)}) == 60
