"""`evaluate` and `verify`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import robustbench_clo as clo
from robustbench_clo import terminal
from robustbench_clo.cli.shared import DATASET_HELP, AsJson, Device, shared_work, user_errors

MODEL_HELP = "A timm name (name.tag, hf-hub:, local-dir:), googlenet, a folder from `train`, or file.py:factory."
Checkpoint = Annotated[
    Path | None,
    Option(help="Weights for a timm architecture, or a folder trained around your --model."),
]
Dataset = Annotated[str | None, Option(help=DATASET_HELP)]
Defense = Annotated[
    list[str] | None,
    Option(help="A name or file.py:name, with options as name:a=1,b=2. Repeatable: the first sees the image first."),
]


def evaluate(
    model: Annotated[str, Option(help=MODEL_HELP)],
    dataset: Dataset = None,
    attack: Annotated[
        list[str] | None,
        Option(help="A name or file.py:name, with options. Repeatable.", show_default="npixel or patch"),
    ] = None,
    budget: Annotated[
        list[str] | None,
        Option(help="Pixels: 50, 1,2,4 or 1-16. Patches: 5%, 2%,25% or 5x5. Repeatable.", show_default="five sizes"),
    ] = None,
    queries: Annotated[int | None, Option(help="Passes per image and budget.", show_default="the attack's")] = None,
    limit: Annotated[int | None, Option(help="Score only this many images.")] = None,
    seed: Annotated[int, Option(help="Seeds the attack and the choice of images.")] = 0,
    defense: Defense = None,
    target: Annotated[str | None, Option(help="A class to aim at, by index or name.")] = None,
    source: Annotated[
        str | None, Option(help="Transfer: craft the edits on this model, or on `undefended`, and score on --model.")
    ] = None,
    train_data: Annotated[
        str | None, Option(help="Images to train a universal patch on.", show_default="those not scored")
    ] = None,
    checkpoint: Checkpoint = None,
    split: Annotated[str | None, Option(help="The data set's split.", show_default="test or validation")] = None,
    size: Annotated[int | None, Option(help="The side of the network's input.", show_default="the model's")] = None,
    test_size: Annotated[bool, Option("--test-size", help="Use timm's test size and crop for the model.")] = False,
    crop: Annotated[
        float | None, Option(help="The share of a photo's side to keep.", show_default="the model's")
    ] = None,
    label_map: Annotated[
        str | None, Option(help="A JSON file from class names to the model's indices, or `sorted`.")
    ] = None,
    restrict_classes: Annotated[
        bool, Option("--restrict-classes", help="Predict among the data set's classes only.")
    ] = False,
    skip_certified: Annotated[
        bool, Option("--skip-certified", help="Trust the certificate, and attack only the other images.")
    ] = False,
    device: Device = None,
    tuned: Annotated[bool, Option(help="Attack an accelerated copy. The referee always runs the original.")] = True,
    out: Annotated[Path, Option(help="The results folder. Running a command again resumes or reuses it.")] = Path(
        "runs"
    ),
    save_examples: Annotated[Path | None, Option(help="A folder for clean and attacked images, and a sheet.")] = None,
    as_json: AsJson = False,
) -> None:
    """Attack a model, and print the accuracy that it keeps."""
    with shared_work() as progress:
        report = clo.evaluate(
            model,
            dataset,
            attack or None,
            budget=budget or None,
            queries=queries,
            limit=limit,
            seed=seed,
            defense=defense or None,
            target=target,
            source=source,
            train_data=train_data,
            checkpoint=checkpoint,
            split=split,
            size=size,
            test_size=test_size,
            crop=crop,
            label_map=label_map,
            restrict_classes=restrict_classes,
            skip_certified=skip_certified,
            device=device,
            tuned=tuned,
            out=out,
            save_examples=save_examples,
            progress=progress,
        )
    if as_json:
        print(json.dumps([asdict(row) for row in report.rows], indent=2))
    else:
        terminal.print_rows(report.rows)
    for note in [*report.notes, f"Records are in {out}."]:
        terminal.say(note, stderr=as_json)


def verify(
    folder: Annotated[Path, Argument(help="A results folder that `evaluate` wrote.")],
    model: Annotated[str | None, Option(help=f"{MODEL_HELP} A file runs only when named here.")] = None,
    dataset: Dataset = None,
    defense: Defense = None,
    checkpoint: Checkpoint = None,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Replay stored edits against the model. Exits with 1 if a record does not hold, and 3 if any was skipped."""
    with user_errors(), terminal.progress_bar() as progress:
        verdicts = clo.verify(
            folder, model, dataset, defense=defense or None, checkpoint=checkpoint, device=device, progress=progress
        )
    if as_json:
        print(json.dumps([asdict(verdict) for verdict in verdicts], indent=2))
    else:
        terminal.print_verdicts(verdicts)
    if any(verdict.problems for verdict in verdicts):
        raise typer.Exit(1)
    raise typer.Exit(3 if any(verdict.skipped for verdict in verdicts) else 0)
