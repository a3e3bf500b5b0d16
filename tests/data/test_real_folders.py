"""Folders and files as people have them give what clean ones give, or an error that names the file."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from toys import noise, picture, small_cnn, write_folders

import robustbench_clo as clo
from robustbench_clo.data.catalog import open_image_set
from robustbench_clo.data.images import decode
from robustbench_clo.studies.definition import read_study


def clean_scores(dataset, **options):
    report = clo.evaluate(small_cnn(), dataset, "npixel-random", budget=1, label_map="sorted", **options)
    return [(record.label, record.clean_scores.tolist()) for record in report.records()]


def test_every_kind_of_image_scores_as_its_rgb_copy():
    def photo(seed, side):
        return picture(noise(1, side, seed)[0, :, :, 3:])

    grey, turned = photo(0, 30).convert("L"), Image.Exif()
    turned[274] = 6
    palette, cmyk = photo(2, 40).quantize(), photo(3, 25).convert("CMYK")
    kinds = {
        "Bär/grey.PNG": (grey, grey, {}),
        "Bär/deep.png": (Image.fromarray(np.asarray(grey).astype(np.uint16) * 257), grey, {}),
        "Bär/more/grey with alpha.png": (grey.convert("LA"), grey, {}),
        "café/alpha.WebP": (photo(1, 33).convert("RGBA"), photo(1, 33), {"lossless": True}),
        "café/palette.gif": (palette, palette, {}),
        "猫/cmyk.TIF": (cmyk, photo(3, 25), {}),
        "猫/turned.png": (photo(4, 50).rotate(90, expand=True), photo(4, 50), {"exif": turned}),
    }
    for name, (odd, plain, options) in kinds.items():
        for file, image in ((Path("real/Val", name), odd), (Path("clean", f"{name}.png"), plain.convert("RGB"))):
            file.parent.mkdir(parents=True, exist_ok=True)
            image.save(file, **options if image is odd else {})
    for root in ("real/Val", "clean"):
        Path(root, "empty").mkdir()
    write_folders(Path("real/train"), noise(2), ["Bär", "猫"])
    for stray in (".DS_Store", "Val/README.md", "Val/Bär/Thumbs.db", "Val/Bär/._grey.PNG", "Val/猫/boxes.xml"):
        Path("real", stray).write_bytes(bytes(range(200)))
    found = clean_scores("real", size=12)
    assert found == clean_scores("clean", size=12)
    assert [label for label, _ in found] == [0, 0, 0, 1, 1, 3, 3]


def test_linked_folders_count_and_circles_do_not():
    write_folders(Path("data"), noise(2), "ab")
    write_folders(Path("elsewhere"), noise(3), "ccc")
    Path("data/a/linked").symlink_to(Path("elsewhere/c").resolve())
    Path("data/a/circle").symlink_to(Path("data/a").resolve())
    for link, target in (("up", ".."), ("twice", "linked"), ("other", "../b")):
        Path("data/a", link).symlink_to(target)
    assert open_image_set("data").size == 5


def test_names_that_are_not_utf8_are_stored_as_text():
    write_folders(Path("data"), noise(4), ["a", "b", "c", os.fsdecode(b"d\xe4")])
    report = clo.evaluate(small_cnn(), "data", budget=1, queries=5, label_map="sorted", out="out")
    assert list(report.records())[3].image == r"d\xe4/003.png"
    assert not clo.verify("out", small_cnn())[0].problems


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda: shutil.copy("data/a/000.png", "data/a/download"), "download is an image without"),
        (lambda: shutil.copy("data/a/000.png", "data/a/000.png.bak"), "png.bak is an image without"),
        (lambda: Path("data/a/empty.JPG").touch(), "empty.JPG cannot be read"),
        (lambda: Path("data/a/phone.HEIC").write_bytes(b"ftypheic"), "phone.HEIC cannot be read"),
        (lambda: Path("data/a/gone.png").symlink_to("nowhere"), "gone.png cannot be read"),
        (lambda: Path("data/e").symlink_to("unmounted"), "leads nowhere"),
        (lambda: Path("data/a/more").symlink_to("unmounted"), "leads nowhere"),
        (lambda: Image.new("1", (20_000, 10_000)).save("data/a/huge.png"), "huge.png cannot be read.*exceeds limit"),
    ],
)
def test_no_image_is_dropped_silently(spoil, message):
    write_folders(Path("data"), noise(4), "abcd")
    spoil()
    with pytest.raises(clo.CloBenchError, match=message):
        clean_scores("data")


def test_csv_files_of_windows_and_spreadsheets():
    write_folders(Path(), noise(2), ["Bär", "b"])
    text = 'sep=;\r\nPath;Label;;\r\nBär\\000.png;"Bär; groß";;\r\nb\\001.png;b;;\r\n;;;\r\n'
    Path("labels.CSV").write_bytes(text.encode("utf-8-sig"))
    assert open_image_set("labels.CSV").class_names == ["Bär; groß", "b"]
    for encoding in ("cp1252", "utf-16"):
        Path("labels.CSV").write_bytes(text.encode(encoding))
        with pytest.raises(clo.CloBenchError, match="Save it as CSV in UTF-8"):
            open_image_set("labels.CSV")


def test_study_files_of_windows():
    text, file = "title = 'Bär'\n[[arm]]\nname = 'a'\nmodel = 'mlp'\ndataset = 'C:\\data\\new'\n", Path("study.toml")
    file.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert (read_study(file, {}).title, read_study(file, {}).arm[0].dataset) == ("Bär", "C:\\data\\new")
    for content in (text.replace("'", '"').encode(), text.encode("utf-16")):
        file.write_bytes(content)
        with pytest.raises(clo.CloBenchError, match="UTF-8, with Windows paths in single quotes"):
            read_study(file, {})


def test_postscript_under_a_photos_name_goes_to_no_other_program(monkeypatch):
    monkeypatch.setattr("PIL.EpsImagePlugin.Ghostscript", lambda *_, **__: pytest.fail("it ran"))
    Image.new("RGB", (12, 12)).save("photo.jpg", "EPS")
    with pytest.raises(clo.CloBenchError, match="cannot identify"):
        decode(Path("photo.jpg"), "photo.jpg")


def test_a_csv_keeps_rows_with_decomposed_accents_or_a_stray_full_stop():
    for name in ("é", "b", "c"):
        Image.new("RGB", (12, 12)).save(f"{name}.png")
    Path("labels.csv").write_text('path,label,split\ne\u0301.png,"two\nlines",test.\nb.png,dog,test\nc.png,dog,train\n')
    source = open_image_set("labels.csv")
    assert [name for name, _ in source.read(range(source.size))] == ["é.png", "b.png"]
    assert source.class_names == ["dog", "two\nlines"]
