"""What results/baselines.toml leaves out: the baselines on photos, and PatchCleanser's certificate."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from common import Bench, Measurement, images_of, main, print_table, seconds

import robustbench_clo as clo
from robustbench_clo.core.threats import threat_of

PATCH = "5x5"
ATTACKED, TIMED = 50, 32


def photos(bench: Bench) -> None:
    def measure(defense: str | None, source: str | None) -> Measurement:
        options = {"budget": "5%", "limit": 30, "queries": 30, "device": bench.args.device}
        row = clo.evaluate("resnet18", bench.imagenet.dataset, "patch", defense=defense, source=source, **options).rows[
            0
        ]
        return {"correct": row.n_correct, "robust": row.n_robust}

    rows = []
    for defense in (None, "lgs", "watermarking"):
        runs = [
            bench.logged(f"photos {defense} source={source}", partial(measure, defense, source))
            for source in ("undefended" if defense else None, None)
        ]
        rows.append([defense, runs[0]["correct"], *(run["robust"] for run in runs)])
    print_table("ResNet-18, 30 photos, a 5% patch", ["defense", "correct", "kept, transferred", "kept, adaptive"], rows)


def _certifier(bench: Bench) -> tuple[torch.nn.Module, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]]:
    model = clo.load_model(bench.args.patchcleanser).to(bench.args.device)
    return model, partial(model.network.certify, threat=threat_of(PATCH, (32, 32)))


def soundness(bench: Bench) -> None:
    def measure() -> Measurement:
        (model, certify), data, rows = _certifier(bench), images_of(bench.cifar.dataset, 1000, "test"), []
        for part in torch.arange(len(data)).split(16):
            if len(rows) < ATTACKED:
                images, labels = (each[part].to(bench.args.device) for each in (data.images / 255, data.labels))
                rows += part[certify(images, labels).cpu()].tolist()
        chosen = data.images[rows[:ATTACKED]], data.labels[rows[:ATTACKED]]
        row = clo.evaluate(model, chosen, "standard:quick", budget=PATCH, device=bench.args.device).rows[0]
        return {"certified": round(row.certified_acc * row.n), "robust": row.n_robust, "passes": row.passes}

    run = bench.logged("patchcleanser soundness", measure)
    print_table("standard:quick on the first certified test images", list(run), [list(run.values())])


@torch.no_grad()
def certification(bench: Bench) -> None:
    def measure() -> Measurement:
        (model, certify), data = _certifier(bench), images_of(bench.cifar.dataset, TIMED, "test")
        images, labels = (data.images / 255).contiguous().to(bench.args.device), data.labels.to(bench.args.device)
        masks, network, verdicts = model.network.masks, model.network.network, []

        def loop() -> None:
            hidden = (one | two for number, one in enumerate(masks) for two in masks[number:])
            right = [network(images.masked_fill(mask, 0.5)).argmax(1) == labels for mask in hidden]
            verdicts.append(torch.stack(right).all(0))

        times = {"loop": seconds(loop), "ours": seconds(lambda: verdicts.append(certify(images, labels)))}
        return times | {"certified": int(verdicts[1].sum()), "same": torch.equal(*verdicts)}

    race = bench.logged("patchcleanser certification", measure)
    cells = [race["certified"], f"{race['loop'] / race['ours']:.1f}", race["same"]]
    print_table(
        f"Beside a loop over the 666 pairs, {TIMED} images", ["certified", "times faster", "same verdicts"], [cells]
    )


def options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--patchcleanser", type=Path, required=True, help="the study's model folder of that arm")


if __name__ == "__main__":
    main(__doc__, photos, soundness, certification, options=options)
