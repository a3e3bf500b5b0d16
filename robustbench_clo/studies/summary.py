"""A study's findings as tables and sentences."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean

from robustbench_clo.reports.tables import Cell, Table, number
from robustbench_clo.studies.convergence import Convergence, validation_accuracy
from robustbench_clo.studies.effects import NO_EFFECT, Effect, mean_and_interval
from robustbench_clo.studies.measuring import Measured, Measurement, validated
from robustbench_clo.studies.running import RunResult

LEGEND = (
    "Percent or points: means over seeds, with 95% intervals over seeds and images. Attacks' columns hold the accuracy "
    "that is left. Effects are paired by seed and by image, and not corrected for their number."
)


def arms_table(title: str, measured: Measured) -> Table:
    """Each arm's mean over seeds on each metric, with its interval."""
    values: dict[str, dict[str, list[Measurement]]] = defaultdict(lambda: defaultdict(list))
    for each in measured:
        values[each.arm][each.metric].append(each)
    rows = []
    for arm, metrics in values.items():
        cells = {"arm": Cell(arm)}
        for metric, seeds in metrics.items():
            known = [each.value for each in seeds if each.value is not None]
            if len(known) < len(seeds):
                cells[metric] = Cell(f"reached by {len(known)} of {len(seeds)}")
            else:
                mean, interval = mean_and_interval({arm: 1}, {arm: seeds}, measured)
                low, high = (max(0, interval[0]), min(1, interval[1])) if interval else (None, None)
                cells[metric] = _cell(mean, low, high, "≤" * any(not each.converged for each in seeds))
        rows.append(cells)
    return Table.of(title, rows)


def compute_table(results: Sequence[RunResult], convergence: Mapping[str, Convergence]) -> Table:
    """What each arm cost to train and to attack, and whether its training converged."""
    arms: dict[str, list[RunResult]] = defaultdict(list)
    for result in results:
        arms[result.run.arm.name].append(result)
    rows = []
    for arm, runs in arms.items():
        configs = [run.config for run in runs if run.config]
        reports = [report for run in runs for _, report in run.reports]
        latencies = [report.manifests[0].latency_ms or 0 for report in reports]
        settings = configs[0].settings if configs else {}
        is_validated = configs and validated(*configs)
        cells = {
            "arm": Cell(arm),
            "seeds": number(len(configs) or None),
            "steps": number(settings.get("steps")),
            "batch": number(settings.get("batch_size")),
            "test images": number(configs[0].images["test"] or None if configs else None),
            "training, s": number(fmean(config.seconds for config in configs) if configs else None, ",.0f"),
            "attacks, s": number(sum(row.seconds for each in reports for row in each.rows) / len(runs) or None, ",.0f"),
            "parameters": number(reports[0].manifests[0].parameters if reports else None),
            "ms an image": number(min(latencies, default=None), ".2f"),
            "validation, %": number(100 * fmean(map(validation_accuracy, configs)) if is_validated else None, ".1f"),
            "converged": Cell(str(convergence.get(arm, ""))),
        }
        rows.append(cells)
    return Table.of("Compute, for one seed", rows)


def effects_table(effects: Sequence[Effect]) -> Table:
    rows = [
        {
            "effect": Cell(effect.contrast),
            "on": Cell(effect.metric),
            "points": _cell(effect.mean, effect.low, effect.high, sign="+"),
            "verdict": Cell(effect.verdict),
            "note": Cell(effect.reason),
        }
        for effect in effects
    ]
    return Table.of("Effects", rows)


def _cell(mean: float | None, low: float | None, high: float | None, bound: str = "", sign: str = "") -> Cell:
    if mean is None:
        return Cell("")
    interval = "" if low is None or high is None else f"({100 * low:{sign}z.1f} to {100 * high:{sign}z.1f})"
    return Cell(f"{bound}{100 * mean:{sign}z.1f}", mean, interval)


def sentences(effects: Sequence[Effect]) -> Iterator[str]:
    """Say which effects are distinguishable from noise, which are shown to be small, and why others have no verdict."""
    clear = [
        f"{effect.contrast} on {effect.metric} ({100 * (effect.mean or 0):+.1f} points"
        + (f", though {effect.reason})" if effect.reason else ")")
        for effect in effects
        if effect.verdict in ("higher", "lower")
    ]
    noise = sum(effect.verdict in ("within noise", NO_EFFECT) for effect in effects)
    if clear:
        yield f"Distinguishable from noise: {'; '.join(clear)}." + f" {noise} more are not." * bool(noise)
    elif noise:
        yield "No effect is distinguishable from noise."
    small = [
        f"{effect.contrast} on {effect.metric}" + f" ({effect.reason})" * bool(effect.reason)
        for effect in effects
        if effect.verdict == NO_EFFECT
    ]
    if small:
        yield f"{NO_EFFECT.capitalize()}: {'; '.join(small)}."
    if reasons := [effect.reason for effect in effects if effect.verdict == "no verdict"]:
        share, why = f"{len(reasons)} of {len(effects)}", "; ".join(dict.fromkeys(reasons))
        yield f"For {share} effects, noise cannot be told from signal, and there is no verdict: {why}."
