"""Training: accuracy within a time, throughput, the cost of curricula, and the measures beside other tools."""

import json
import os
import resource
import subprocess
import time
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import loops
import numpy as np
import torch
from common import Bench, Measurement, images_of, main, print_table, seconds
from torchvision import transforms

import robustbench_clo as clo
from robustbench_clo.data.catalog import open_image_set
from robustbench_clo.hardness import hardness
from robustbench_clo.hardness.images import image_features
from robustbench_clo.measures.images import measure
from robustbench_clo.measures.names import HARDNESS_MEASURES
from robustbench_clo.plugins.chains import Chain
from robustbench_clo.runtime.devices import has_bfloat16
from robustbench_clo.training.loop import Trainer
from robustbench_clo.training.new_network import new_network_for
from robustbench_clo.training.settings import choose_settings

MAMMALS = "cifar100_small_mammals"


def trained(bench: Bench, dataset: Path, **options: object) -> Measurement:
    with TemporaryDirectory() as out:
        start = time.perf_counter()
        config = clo.train("small-cnn", dataset, out, device=bench.args.device, **options)
        curve = [point.validation_accuracy for point in config.history]
        return {"seconds": round(time.perf_counter() - start, 1), "test": config.test_accuracy, "validation": curve}


def accuracy(bench: Bench) -> None:
    run = bench.logged("small-cnn cifar10 defaults", partial(trained, bench, bench.cifar.dataset))
    print_table(
        "small-cnn on CIFAR-10, defaults", ["test accuracy", "seconds"], [[f"{run['test']:.2%}", run["seconds"]]]
    )


def throughput(bench: Bench) -> None:
    data, device = images_of(bench.cifar.dataset, 2560), torch.device(bench.args.device)

    def both(name: str, steps: int) -> Measurement:
        start = new_network_for(name, False, None, open_image_set(bench.cifar.dataset), Chain())
        plain, ours = (start.start(data.images).to(device) for _ in range(2))
        sizes = {"images": len(data), "pixels": 1024, "batch_norm": True, "pretrained": False, "shuffled": True}
        settings = choose_settings("default", {"learning_rate": 0.01}, **sizes)
        dtype = torch.bfloat16 if has_bfloat16(device) else torch.float32
        trainer, optimizer = (
            Trainer(ours, data, settings, 0, device, dtype),
            torch.optim.SGD(plain.parameters(), 0.01, 0.9),
        )
        augment = transforms.Compose(
            [
                transforms.ToPILImage(),
                transforms.RandomCrop(32, 2, padding_mode="reflect"),
                transforms.RandomHorizontalFlip(),
                transforms.ToTensor(),
            ]
        )

        def collate(rows: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
            return torch.stack([augment(data.images[row]) for row in rows]), data.labels[rows]

        def plain_loop(steps: int) -> None:
            for images, labels in islice(
                torch.utils.data.DataLoader(range(len(data)), 128, True, collate_fn=collate), steps
            ):
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(plain(images.to(device)), labels.to(device)).backward()
                optimizer.step()
            next(plain.parameters()).cpu()  # waits for a GPU

        def our_loop(steps: int) -> None:
            for step in range(steps):
                trainer.step(step, torch.randperm(len(data))[:128])

        loops = {"plain": plain_loop, "ours": our_loop}
        return {name: (loop(2), round(128 * steps / seconds(partial(loop, steps))))[1] for name, loop in loops.items()}

    steps = {"small-cnn": 20, "hardness-cnn": 20, "mlp": 20, "resnet18": 5 if device.type == "cpu" else 20}
    runs = {name: bench.logged(f"throughput {name}", partial(both, name, steps[name])) for name in steps}
    rows = [[name, run["plain"], run["ours"], f"{run['ours'] / run['plain']:.2f}"] for name, run in runs.items()]
    print_table("Training images a second", ["model", "plain loop", "ours", "times"], rows)


def curricula(bench: Bench) -> None:
    run = partial(trained, bench, bench.args.data / MAMMALS, validation=0)
    run(steps=1, curriculum="kdn")  # fills the cache
    run(steps=1, curriculum="mi:scope=dataset,checks=0")
    names = ("none", "kdn", "mi:scope=dataset,checks=0", "mi:checks=0")
    times = {
        name: bench.logged(f"curriculum {name}", partial(run, steps=100, curriculum=name))["seconds"] for name in names
    }
    rows = [[name, times[name], f"{times[name] / times['none'] - 1:+.1%}"] for name in names]
    print_table("100 steps of small-cnn", ["curriculum", "seconds", "added"], rows)


def measures(bench: Bench) -> None:
    images = images_of(bench.cifar.dataset, 2000).images
    arrays = images.permute(0, 2, 3, 1).numpy()

    def both(name: str) -> Measurement:
        ours = min(seconds(partial(measure, name, images[1:], images[0])) for _ in range(3))
        return {"loop": seconds(lambda: list(map(loops.against(name, arrays[0]), arrays[1:]))), "ours": ours}

    runs = {name: bench.logged(f"measure {name}", partial(both, name)) for name in loops.NAMES}
    rows = [
        [name, *(f"{1000 * run[way]:.1f}" for way in run), f"{run['loop'] / run['ours']:.0f}"]
        for name, run in runs.items()
    ]
    print_table("2,000 CIFAR images", ["measure", "loop, ms", "ours, ms", "times"], rows)


def pyhard(bench: Bench) -> None:
    """$PYHARD_PYTHON names its interpreter. It is spared its search for a pruning cost, which we do run."""
    data = images_of(bench.args.data / MAMMALS, 2500)
    features, names = image_features(data.images, device=bench.args.device), list(HARDNESS_MEASURES)[:19]

    def both() -> Measurement:
        ours: dict[str, np.ndarray] = {}
        own = seconds(lambda: ours.update(hardness(features, data.labels, names)))
        with TemporaryDirectory() as folder:
            np.savez(f"{folder}/in.npz", features=features, labels=data.labels)
            script = Path(__file__).with_name("pyhard_peer.py")
            subprocess.run([os.environ["PYHARD_PYTHON"], script, "in.npz", "out.json", "0.01"], cwd=folder, check=True)
            peer = json.loads(Path(folder, "out.json").read_text())
        agree = {name: float(np.isclose(ours[name], peer["values"][name], atol=1e-4).mean()) for name in names}
        return {"ours": round(own, 1), "pyhard": round(peer["seconds"], 1), "share_agreeing": agree}

    run = bench.logged("hardness 2500x2048", both)
    print_table(
        "19 measures, seconds",
        ["PyHard", "ours", "times"],
        [[run["pyhard"], run["ours"], f"{run['pyhard'] / run['ours']:.1f}"]],
    )


def memory(bench: Bench) -> None:
    """Run it alone: the peak is the whole process's."""

    def peak() -> Measurement:
        random = np.random.default_rng(0)
        labels = random.integers(10, size=50_000)
        features = random.normal(size=(50_000, 16)) + random.normal(size=(10, 16))[labels]
        took = seconds(partial(hardness, features, labels, ["kDN", "N1"]))
        return {"seconds": round(took), "megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024}

    print_table(
        "Neighbour measures, 50,000 × 16", ["seconds", "MB"], [list(bench.logged("neighbours 50000x16", peak).values())]
    )


if __name__ == "__main__":
    main(__doc__, memory, accuracy, throughput, curricula, measures, pyhard)
