"""What the benchmarks share: their inputs, a timed evaluation, and a log that lets a long run resume."""

import argparse
import json
import platform
import re
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import gettempdir
from typing import Any

import torch
from filelock import FileLock

import robustbench_clo as clo
from robustbench_clo.core.files import write_whole
from robustbench_clo.data.catalog import open_image_set
from robustbench_clo.data.framing import Framing
from robustbench_clo.runtime.devices import has_bfloat16
from robustbench_clo.training.data import Labelled, read

Measurement = dict[str, Any]
Options = Callable[[argparse.ArgumentParser], None]


@dataclass(frozen=True)
class Setting:
    name: str
    model: str
    dataset: Path
    limit: int
    split: str | None = None
    seed: int = 0
    wrap: Callable[[torch.nn.Module], torch.nn.Module] | None = None


class Bench:
    def __init__(self, description: str | None, sections: list[str], options: Options | None = None) -> None:
        parser = argparse.ArgumentParser(description=description)
        parser.add_argument("--data", type=Path, required=True, help="folder with cifar10/ and imagenet500/")
        parser.add_argument("--cifar-model", help="file.py:factory of the CIFAR-10 ResNet-20")
        parser.add_argument("--log", type=Path, required=True, help="JSON file; what it holds is not measured again")
        parser.add_argument("--only", nargs="+", choices=sections, default=sections)
        parser.add_argument("--peer-rows", type=int, choices=range(100, 501, 100), default=500)
        parser.add_argument("--device", default="cpu")
        parser.add_argument("--match", default="", help="a pattern that the names of races and wide cases must hold")
        if options:
            options(parser)
        self.args = parser.parse_args()
        self.cifar = Setting("cifar10", self.args.cifar_model, self.args.data / "cifar10", 500)
        self.imagenet = Setting("imagenet", "resnet50.a1_in1k", self.args.data / "imagenet500", 50)
        self.photos = Setting("nips500", self.imagenet.model, self.args.data / "nips500", 20)

    def logged(self, name: str, measure: Callable[[], Measurement]) -> Measurement:
        if name not in self._read():
            measurement = measure()
            with FileLock(Path(gettempdir(), f"{self.args.log.name}.lock")):  # several workers may share the log
                entries = {**self._read(), "machine": _machine(torch.device(self.args.device)), name: measurement}
                lines = [f"{json.dumps(key)}: {json.dumps(entries[key])}" for key in sorted(entries)]
                write_whole(self.args.log, ("{\n" + ",\n".join(lines) + "\n}\n").encode())
        return self._read()[name]

    def ours(
        self,
        setting: Setting,
        attack: Any,
        budget: int | str,
        queries: int,
        tuned: bool = True,
        target: int | None = None,
    ) -> Measurement:
        """One budget through the public API. The time includes loading, tuning, training and the verifier."""

        def measure() -> Measurement:
            start = time.perf_counter()
            report = clo.evaluate(
                setting.model if setting.wrap is None else setting.wrap(clo.load_model(setting.model)),
                setting.dataset,
                attack,
                budget=budget,
                queries=queries,
                limit=setting.limit,
                split=setting.split,
                seed=setting.seed,
                target=target,
                tuned=tuned,
                device=self.args.device,
            )
            row = report.rows[0]
            return {
                "seconds": round(time.perf_counter() - start, 1),
                "correct": row.n_correct,
                "passes": row.passes,
                "broken": {record.index: record.found_at for record in report.records() if record.broken},
                "flags": row.flags,
                **(
                    {}
                    if target is None
                    else {"target_success": row.target_success, "target_lead": _lead(report, target)}
                ),
            }

        name = Path(attack).name if isinstance(attack, str) else type(attack).__name__
        path, aim = "tuned" if tuned else "plain", "" if target is None else f" target={target}"
        return self.logged(f"{setting.name} n={setting.limit} {name} {path} N={budget} queries={queries}{aim}", measure)

    def race(
        self, setting: Setting, attacks: tuple[str, str], budget: int | str, queries: int, ladder: Sequence[int]
    ) -> list[list[object]]:
        """The plain baseline, and our attack at the first effort on the ladder at which it breaks as many images."""
        if not re.search(self.args.match, f"{setting.name} {budget}"):
            return []
        # Neither pays for the imports, or for starting a GPU.
        options = {"budget": budget, "queries": 10, "limit": 2, "device": self.args.device}
        clo.evaluate(setting.model, setting.dataset, attacks, **options)
        slow = self.ours(setting, attacks[0], budget, queries, tuned=False)
        for effort in ladder:
            if count(fast := self.ours(setting, attacks[1], budget, effort)) >= count(slow):
                break
        ratio = f"{slow['seconds'] / fast['seconds']:.1f}" if count(fast) >= count(slow) else "not reached"
        cells = [f"{count(run)} in {run['seconds']:.1f} s ({run['passes']:,} passes)" for run in (slow, fast)]
        return [[setting.name, budget, slow["correct"], queries, cells[0], effort, cells[1], ratio]]

    def _read(self) -> dict[str, Measurement]:
        return json.loads(self.args.log.read_text()) if self.args.log.exists() else {}


def _machine(device: torch.device) -> Measurement:
    return {
        "cpu": platform.machine(),
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "bfloat16": has_bfloat16(device),
    }


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def images_of(folder: Path, count: int, split: str = "train") -> Labelled:
    return read(open_image_set(folder, split), range(count), Framing(size=(32, 32)), lambda share: None)


def _lead(report: Any, target: int) -> float:
    """The target's mean logit less the top one: it tells patches apart before any of them succeeds."""
    return round(
        statistics.fmean(record.attacked_scores[target] - record.attacked_scores.max() for record in report.records()),
        2,
    )


def count(run: Measurement, rows: int = 10**9, passes: int = 10**9) -> int:
    return sum(int(index) < rows and found_at <= passes for index, found_at in run["broken"].items())


def print_races(attacks: tuple[str, str], rows: list[list[object]]) -> None:
    header = ["data", "budget", "correct", "queries", f"{attacks[0]}, plain", "queries", attacks[1], "times faster"]
    print_table("Time to the baseline's success", header, rows)


def main(description: str | None, *sections: Callable[[Bench], None], options: Options | None = None) -> None:
    by_name = {section.__name__: section for section in sections}
    bench = Bench(description, list(by_name), options)
    for name in bench.args.only:
        by_name[name](bench)


def print_table(title: str, header: list[str], rows: list[list[object]]) -> None:
    print(f"\n{title}\n")
    for cells in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)
