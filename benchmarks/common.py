"""What the benchmarks share: their inputs, a timed evaluation, and a log that lets a long run resume."""

import argparse
import json
import platform
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import robustbench_clo as clo

Measurement = dict[str, Any]


@dataclass(frozen=True)
class Setting:
    name: str
    model: str
    dataset: Path
    limit: int
    split: str | None = None
    seed: int = 0


class Bench:
    def __init__(self, description: str | None, sections: list[str]) -> None:
        parser = argparse.ArgumentParser(description=description)
        parser.add_argument("--data", type=Path, required=True, help="folder with cifar10/ and imagenet500/")
        parser.add_argument("--cifar-model", required=True, help="file.py:factory of the CIFAR-10 ResNet-20")
        parser.add_argument("--log", type=Path, required=True, help="JSON file; what it holds is not measured again")
        parser.add_argument("--only", nargs="+", choices=sections, default=sections)
        parser.add_argument("--peer-rows", type=int, choices=range(100, 501, 100), default=500)
        parser.add_argument("--device", default="cpu")
        self.args = parser.parse_args()
        self.cifar = Setting("cifar10", self.args.cifar_model, self.args.data / "cifar10", 500)
        self.imagenet = Setting("imagenet", "resnet50.a1_in1k", self.args.data / "imagenet500", 50)

    def logged(self, name: str, measure: Callable[[], Measurement]) -> Measurement:
        if name not in self._read():
            measurement = measure()
            machine = {"cpu": platform.machine(), "threads": torch.get_num_threads(), "torch": torch.__version__}
            entries = {**self._read(), "machine": {**machine, "device": self.args.device}, name: measurement}
            lines = [f"{json.dumps(key)}: {json.dumps(entries[key])}" for key in sorted(entries)]
            self.args.log.write_text("{\n" + ",\n".join(lines) + "\n}\n")
        return self._read()[name]

    def ours(self, setting: Setting, attack: str, budget: int, queries: int, tuned: bool = True) -> Measurement:
        """One budget through the public API. The time includes loading, tuning and the referee."""

        def measure() -> Measurement:
            start = time.perf_counter()
            report = clo.evaluate(
                setting.model,
                setting.dataset,
                attack,
                budget=budget,
                queries=queries,
                limit=setting.limit,
                split=setting.split,
                seed=setting.seed,
                tuned=tuned,
                device=self.args.device,
            )
            return {
                "seconds": round(time.perf_counter() - start, 1),
                "correct": report.rows[0].n_correct,
                "passes": report.rows[0].passes,
                "broken": {record.index: record.found_at for record in report.records() if record.broken},
            }

        path = "tuned" if tuned else "plain"
        return self.logged(f"{setting.name} n={setting.limit} {attack} {path} N={budget} queries={queries}", measure)

    def _read(self) -> dict[str, Measurement]:
        return json.loads(self.args.log.read_text()) if self.args.log.exists() else {}


def print_table(title: str, header: list[str], rows: list[list[object]]) -> None:
    print(f"\n{title}\n")
    for cells in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)
