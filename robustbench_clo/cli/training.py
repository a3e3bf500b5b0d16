"""`train`, `inspect` and `draw`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import robustbench_clo as clo
from robustbench_clo import terminal
from robustbench_clo.cli.shared import DATASET_HELP, AsJson, Device, shared_work, user_errors

FROM_RECIPE = "the recipe's"


def train(
    model: Annotated[str, Option(help="small-cnn or another of our networks, a timm name, or a trained model.")],
    dataset: Annotated[str, Option(help=DATASET_HELP)],
    out: Annotated[Path, Option(help="The model folder. Running a command again resumes or reuses it.")],
    defense: Annotated[
        list[str] | None, Option(help="A defense to train with, as prosis3d:patch=8,measure=mi. Repeatable.")
    ] = None,
    curriculum: Annotated[
        str | None, Option(help="A measure with options, as mi:scope=dataset, or `random`.", show_default="none")
    ] = None,
    pretrained: Annotated[
        bool, Option("--pretrained", help="Fine-tune timm's weights. A name.tag implies it.")
    ] = False,
    recipe: Annotated[str, Option(help="default, dissertation or hardness.")] = "default",
    steps: Annotated[int | None, Option(help="The budget in updates.")] = None,
    epochs: Annotated[float | None, Option(help="The budget in epochs.", show_default="10")] = None,
    optimizer: Annotated[str | None, Option(help="sgd, adam or adagrad.", show_default=FROM_RECIPE)] = None,
    learning_rate: Annotated[float | None, Option("--learning-rate", "--lr", show_default=FROM_RECIPE)] = None,
    batch_size: Annotated[int | None, Option(show_default=FROM_RECIPE)] = None,
    weight_decay: Annotated[float | None, Option(show_default=FROM_RECIPE)] = None,
    augment: Annotated[bool | None, Option(help="Mirror and shift the images.", show_default=FROM_RECIPE)] = None,
    validation: Annotated[
        float | None, Option(help="The share of training images set apart.", show_default="0.1")
    ] = None,
    precision: Annotated[str | None, Option(help="float32 or bfloat16.", show_default="bfloat16 where native")] = None,
    size: Annotated[int | None, Option(help="The side of the network's input.", show_default="by the images")] = None,
    limit: Annotated[int | None, Option(help="Use only this many of the training images.")] = None,
    label_map: Annotated[str | None, Option(help="For a trained model, as for `evaluate`.")] = None,
    seed: Annotated[int, Option(help="Seeds the weights, the order and the augmentation.")] = 0,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Train a model, with or without a defense and a curriculum, into a folder that `evaluate --model` takes."""
    options = {name: value for name, value in locals().items() if name != "as_json"}
    with shared_work() as progress:
        config = clo.train(**options, progress=progress)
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
