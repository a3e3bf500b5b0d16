"""`standard:quick` on one network as a module, as an ONNX file and as a .pt2 file, both exported for a batch of one."""

import time
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from common import Bench, Measurement, main, print_table

import robustbench_clo as clo
from robustbench_clo.data.catalog import open_image_set
from robustbench_clo.data.framing import plain_framing
from robustbench_clo.data.labels import Vocabulary

VIT, VIT_SIDE = "vit_small_patch16_224.augreg_in21k_ft_in1k", 128
FORMS = "module", "onnx", "pt2"


def exported(name: str, side: int, form: str, folder: Path) -> str:
    if form == "module":
        return name
    network, example, file = clo.load_model(name, size=side), (torch.rand(1, 3, side, side),), folder / f"model.{form}"
    if form == "onnx":
        torch.onnx.export(network, example, file, verbose=False)
    else:
        torch.export.save(torch.export.export(network, example), file)
    return str(file)


def compare(bench: Bench, title: str, name: str, side: int, data: object, budget: int, limit: int) -> None:
    """The times include loading and tuning. Processor time is reported too, since it holds on a busy machine."""
    options = {"budget": budget, "size": side, "device": bench.args.device}

    def measure(form: str) -> Measurement:
        with TemporaryDirectory() as folder:
            model = exported(name, side, form, Path(folder))
            clo.evaluate(model, data, limit=2, queries=10, **options)  # no form pays for the imports
            start, processor = time.perf_counter(), time.process_time()
            (row,) = clo.evaluate(model, data, "standard:quick", limit=limit, **options).rows
        times = {"seconds": time.perf_counter() - start, "processor": time.process_time() - processor}
        return {"clean": row.clean_acc, "attacked": row.attack_acc, "passes": row.passes, **times}

    rows = []
    runs = [bench.logged(f"exports {title} n={limit} N={budget} {form}", lambda f=form: measure(f)) for form in FORMS]
    for form, run in zip(FORMS, runs, strict=True):
        times = f"{run['seconds']:.0f} s", f"{run['processor']:.0f} s", f"{run['processor'] / runs[0]['processor']:.2f}"
        rows.append([form, f"{run['clean']:.1%}", f"{run['attacked']:.1%}", f"{run['passes']:,}", *times])
    header = ["form", "clean", "attacked", "passes", "time", "processor time", "relative"]
    print_table(f"{title}, {limit} images at {budget} pixels", header, rows)


def resnet(bench: Bench) -> None:
    compare(bench, "ResNet-20", bench.cifar.model, 32, bench.cifar.dataset, budget=2, limit=100)


def vit(bench: Bench) -> None:
    compare(bench, f"ViT-S at {VIT_SIDE}", VIT, VIT_SIDE, photos(bench.args.data / "nips500", 25), budget=8, limit=25)


def photos(folder: Path, count: int) -> tuple[torch.Tensor, list[int]]:
    """Photos that are cropped beforehand, since an export does not know the crop that timm publishes."""
    image_set, vocabulary = open_image_set(folder), Vocabulary(None, 1000)
    rows = range(0, image_set.size, image_set.size // count)
    images = [image for _, image in plain_framing(image_set, VIT_SIDE).read(image_set, rows)]
    return torch.stack(images), [vocabulary.find(image_set.class_names[image_set.label(row)]) for row in rows]


if __name__ == "__main__":
    main(__doc__, resnet, vit)
