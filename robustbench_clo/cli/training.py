"""The commands `train`, `inspect` and `draw`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import robustbench_clo as clo
from robustbench_clo.cli import terminal
from robustbench_clo.cli.shared import AsJson, Device, given, shared_work, user_errors, with_options
from robustbench_clo.core.options import DATASET_HELP
from robustbench_clo.training.options import TrainOptions


@with_options(TrainOptions)
def train(*, as_json: AsJson = False, **options: Any) -> None:
    """Train a model, with or without a defense and a curriculum.

    The result is a folder that `evaluate --model` takes.

    Examples:
      clo-bench train --model small-cnn --dataset shapes --epochs 2 --out plain
      clo-bench train --model plain --dataset shapes --defense denoiser --out new
      clo-bench train --model slice-cnn --dataset cifar10 --budget 4 --out proven
    """
    model, out = options["model"], options["out"]
    with shared_work() as progress:
        config = clo.train(**given(options), progress=progress)
    if as_json:
        print(config.model_dump_json(indent=2))
    else:
        terminal.print_training(config)
    usage = f"--model {model} --checkpoint {out}" if config.own_network else f"--model {out}"
    command = f"certify {usage} --budget {','.join(options['budget'])}" if options["budget"] else f"evaluate {usage}"
    terminal.say(f"The model is in {out}. Score it with: clo-bench {command}", stderr=as_json)


def inspect(
    dataset: Annotated[str, Option(help=DATASET_HELP)],
    measure: Annotated[str, Option(help="Compute this image or hardness measure, as in mi:bins=16.")] = "entropy",
    out: Annotated[Path, Option(help="Save the two figures in this folder.")] = Path("runs/inspect"),
    split: Annotated[str | None, Option(help="Measure this split of the data set.", show_default="train")] = None,
    limit: Annotated[int | None, Option(help="Measure only this many images.")] = None,
    size: Annotated[int | None, Option(help="Crop photos to this side, in pixels.", show_default="224")] = None,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Show a measure's distribution over a data set and by class, and the easiest and hardest images.

    Examples:
      clo-bench inspect --dataset shapes --measure mi
      clo-bench inspect --dataset cifar10 --measure kdn --limit 1000
    """
    options = {name: value for name, value in locals().items() if name != "as_json"}
    with user_errors(), terminal.progress_bar() as progress:
        inspection = clo.inspect(**options, progress=progress)
    if as_json:
        print(json.dumps([asdict(spread) for spread in inspection.spreads], indent=2))
    else:
        terminal.print_inspection(inspection)
    terminal.say(f"Figures are in {out}.", stderr=as_json)


def draw(
    image: Annotated[Path | None, Argument(help="Draw this image file.")] = None,
    dataset: Annotated[str | None, Option(help="Draw an image from this data set instead of a file.")] = None,
    row: Annotated[int, Option(help="Draw the image in this row of the data set.")] = 0,
    defense: Annotated[str, Option(help="Show this defense: prosis2d or prosis3d, with any options.")] = "prosis3d",
    size: Annotated[int | None, Option(help="Scale a photo to this side, in pixels.")] = None,
    out: Annotated[Path | None, Option(help="Write the figure to this PNG file.", show_default="prosis.png")] = None,
) -> None:
    """Draw what PROSIS makes of an image: its patches, their ranks, the 2D layout and the volume.

    Examples:
      clo-bench draw photo.jpg --defense prosis3d:patch=32 --out prosis.png
      clo-bench draw --dataset shapes --row 3 --defense prosis2d
    """
    with user_errors():
        order = clo.draw(image, dataset=dataset, row=row, defense=defense, size=size, out=out)
    terminal.say(f"Patches by rank, numbered in raster order: {' '.join(map(str, order))}")
    terminal.say(f"The figure is {out or 'prosis.png'}.")
