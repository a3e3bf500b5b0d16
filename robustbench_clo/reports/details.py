"""What the page says about one model or arm in one scenario: what it is, and how to repeat and check its rows."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from robustbench_clo.records.descriptions import Description
from robustbench_clo.records.publishing import portable_plugin
from robustbench_clo.records.wording import attack_text, budget_text
from robustbench_clo.reports.boards import share_cell
from robustbench_clo.reports.commands import repeat_command, verify_command
from robustbench_clo.reports.describing import defense_summaries, describe
from robustbench_clo.reports.ranking import BoardRow, grouped


@dataclass(frozen=True)
class Run:
    """One stored evaluation."""

    title: str
    accuracies: str
    repeat: str
    verify: str


@dataclass(frozen=True)
class Seed:
    name: str
    description: Description
    weights: str
    runs: list[Run]


@dataclass(frozen=True)
class Details:
    name: str
    model: str
    parameters: int | None
    defenses: dict[str, str]
    label_map: str
    seeds: list[Seed]
    harder: str
    """The command for a stronger attack, if the row is ranked."""


def details_of(board_rows: Sequence[BoardRow]) -> Details:
    """`board_rows` are those of one arm, with the ranked ones first."""
    first, manifest = board_rows[0], board_rows[0].result.manifest
    seeds = [_seed(own) for own in grouped(board_rows, lambda each: each.name)]
    label_map = manifest.setup.label_map
    return Details(
        name=first.arm,
        model=portable_plugin(" + ".join(filter(None, (manifest.model, manifest.defense, manifest.trained_with)))),
        parameters=manifest.parameters,
        defenses=defense_summaries(manifest),
        label_map=json.dumps(label_map, ensure_ascii=False) if isinstance(label_map, dict) else "",
        seeds=sorted(seeds, key=lambda seed: seed.name),
        harder=repeat_command(first.result.store, manifest, harder=True) if first.rank else "",
    )


def _seed(board_rows: Sequence[BoardRow]) -> Seed:
    manifest = board_rows[0].result.manifest
    given = reduce(Description.updated, (each.result.description for each in reversed(board_rows)))
    runs = list(map(_run, grouped(board_rows, lambda each: each.result.manifest.key)))
    return Seed(board_rows[0].name, describe(manifest, given), manifest.weights_digest[:12], runs)


def _run(board_rows: Sequence[BoardRow]) -> Run:
    result = board_rows[0].result
    rows = [each.result.row for each in sorted(board_rows, key=lambda each: each.result.pixels)]
    accuracies = ", ".join(
        f"{share_cell(row, 'attack_acc', row.converged).text}% at {budget_text(row)}" for row in rows
    )
    title = f"{portable_plugin(attack_text(rows[0]))}, {rows[0].queries:,} pass{'es' * (rows[0].queries > 1)}"
    stored = result.store, result.manifest
    return Run(title, accuracies, repeat_command(*stored), verify_command(*stored))
