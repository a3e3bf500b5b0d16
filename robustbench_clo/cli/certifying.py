"""The commands `certify` and `export`."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import robustbench_clo as clo
from robustbench_clo.certification.options import CertifyOptions
from robustbench_clo.cli import terminal
from robustbench_clo.cli.shared import AsJson, given, shared_work, user_errors, with_options
lazy from robustbench_clo.certification.report import CertifiedRow
lazy from robustbench_clo.reports import tables


@with_options(CertifyOptions, out=Path("runs"), budget=["1"])
def certify(*, as_json: AsJson = False, **options: Any) -> None:
    """Prove how much accuracy a model keeps against every edit within a budget.

    A model without a certified defense gets one, chosen on images that are not scored.

    Examples:
      clo-bench certify --model resnet50 --dataset imagenette --limit 100
      clo-bench certify --model shapes-model --budget 5x5 --figure certified.png
    """
    with shared_work() as progress:
        report = clo.certify(**given(options), progress=progress)
    if as_json:
        print(json.dumps([asdict(row) for row in report.rows], indent=2))
    else:
        _print_rows(report.rows)
    for note in (*report.notes, f"Records are in {options['out']}."):
        terminal.say(note, stderr=as_json)


def _print_rows(rows: Sequence[CertifiedRow]) -> None:
    last = rows[-1]
    cells = [
        {
            "patch" if row.side else "N": tables.Cell(_budget(row), row.radius),
            "clean accuracy": tables.percentage(row.clean_acc, row.clean_acc_ci),
            "certified accuracy": tables.percentage(row.certified_acc, row.certified_acc_ci),
        }
        for row in rows
    ]
    title = f"{last.model} with {last.defense} on {last.dataset}: {last.n:,} images"
    cost = f"The label and the certificates took {1000 * last.seconds_per_image:,.1f} ms an image."
    terminal.print_tables([tables.Table.of(title, cells)], ["Percent, with 95% Wilson intervals.", _median(last), cost])


def _budget(row: CertifiedRow) -> str:
    return f"{row.budget} ({row.side}×{row.side})" if str(row.budget).endswith("%") else str(row.budget)


def _median(largest: CertifiedRow) -> str:
    if (radius := largest.median_radius) is None:
        return "There is no median certified radius, since most images are misclassified."
    if radius == 0:
        return "The median certified radius is 0, since fewer than half of the images have a certificate."
    amount = f"a patch of {radius}×{radius}" if largest.side else f"{radius} pixel{'s' * (radius != 1)}"
    return f"The median certified radius is {'at least ' * (radius == largest.radius)}{amount}."


def export(
    model: Annotated[str, Option(help="Export this model: a `train` folder, or any model that `evaluate` takes.")],
    out: Annotated[Path, Option(help="Write this .pt2 or .onnx file.")],
    defense: Annotated[list[str] | None, Option(help="Add this defense, as `certify` printed it.")] = None,
    checkpoint: Annotated[Path | None, Option(help="Load --model's weights from this file or `train` folder.")] = None,
    size: Annotated[int | None, Option(help="Take images with this side.", show_default="the model's")] = None,
    mean: Annotated[str | None, Option(help="Subtract this from images in [0, 1], as in 0.49,0.48,0.45.")] = None,
    std: Annotated[str | None, Option(help="Then divide them by this, as in 0.25,0.24,0.26.")] = None,
) -> None:
    """Write a model with its defense as one .pt2 or .onnx file, which runs without clo-bench.

    Examples:
      clo-bench export --model shapes-voting --out voting.onnx
      clo-bench export --model resnet50 --defense volumizer:grid=2 --out vote.pt2
    """
    with user_errors():
        height, width = clo.export(model, out, defense=defense, checkpoint=checkpoint, size=size, mean=mean, std=std)
    terminal.say(f"The model is in {out}. It takes RGB images as float32 [n, 3, {height}, {width}] in [0, 1].")
