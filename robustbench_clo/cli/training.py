"""`train`, `inspect` and `draw`."""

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
    """Train a model, with or without a defense and a curriculum, into a folder that `evaluate --model` takes."""
    model, out = options["model"], options["out"]
    with shared_work() as progress:
        config = clo.train(**given(options), progress=progress)
    if as_json:
        print(config.model_dump_json(indent=2))
    else:
        terminal.print_training(config)
    usage = f"--model {model} --checkpoint {out}" if config.own_network else f"--model {out}"
    terminal.say(f"The model is in {out}. Score it with: clo-bench evaluate {usage}", stderr=as_json)


def inspect(
    dataset: Annotated[str, Option(help=DATASET_HELP)],
    measure: Annotated[str, Option(help="An image or hardness measure, with options as mi:bins=16.")] = "entropy",
    out: Annotated[Path, Option(help="The folder for the two figures.")] = Path("runs/inspect"),
    split: Annotated[str | None, Option(help="The data set's split.", show_default="train")] = None,
    limit: Annotated[int | None, Option(help="Measure only this many images.")] = None,
    size: Annotated[int | None, Option(help="The side that photos are cropped to.", show_default="224")] = None,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Show a measure's distribution over a data set and by class, and the easiest and hardest images."""
    options = {name: value for name, value in locals().items() if name != "as_json"}
    with user_errors(), terminal.progress_bar() as progress:
        inspection = clo.inspect(**options, progress=progress)
    if as_json:
        print(json.dumps([asdict(spread) for spread in inspection.spreads], indent=2))
    else:
        terminal.print_inspection(inspection)
    terminal.say(f"Figures are in {out}.", stderr=as_json)


def draw(
    image: Annotated[Path | None, Argument(help="An image file.")] = None,
    dataset: Annotated[str | None, Option(help=f"In place of a file. {DATASET_HELP}")] = None,
    row: Annotated[int, Option(help="The image's row in the data set.")] = 0,
    defense: Annotated[str, Option(help="prosis2d or prosis3d, with options.")] = "prosis3d",
    size: Annotated[int | None, Option(help="The side that a photo is brought to.")] = None,
    out: Annotated[Path | None, Option(help="The PNG file to write.", show_default="prosis.png")] = None,
) -> None:
    """Draw what PROSIS makes of an image: its patches, their ranks, the 2D layout and the volume."""
    options = dict(locals())
    with user_errors():
        order = clo.draw(**options)
    terminal.say(f"Patches by rank, numbered in raster order: {' '.join(map(str, order))}")
    terminal.say(f"The figure is {out or 'prosis.png'}.")
