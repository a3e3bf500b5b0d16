"""Our searches keep their state on the model's device. A pretended GPU checks what a CPU alone would let pass."""

from contextlib import contextmanager

import pretend_gpu
import pytest
import timm
import torch
from toys import Function, Scripted, Wrapped, defended, noise

import robustbench_clo as clo
from robustbench_clo.attacks import standard
from robustbench_clo.attacks.npixel import climb, moves
from robustbench_clo.attacks.shared.boundary import loss_for


@pytest.fixture
def gpu(monkeypatch):
    @contextmanager
    def pretended():
        with monkeypatch.context() as patch, pretend_gpu.PretendGpu() as mode:
            patch.setattr(torch, "Generator", pretend_gpu.Generator)
            yield mode

    return pretended


def outcomes(device, model, data, attack, **options):
    report = clo.evaluate(model, data, attack, device=str(device), tuned=False, **options)
    return [(each.positions, each.colors, each.passes, each.found_at, each.late_gain) for each in report.records()]


def agree(gpu, model, data, attack="standard", **options):
    with gpu():
        found = outcomes(pretend_gpu.DEVICE, model, data, attack, **options)
    assert found == outcomes("cpu", model, data, attack, **options)
    assert any(passes for _, _, passes, _, _ in found)


def sturdy(model, data):
    """Its margins are so wide that a search uses all its passes and all its moves."""
    return Function(lambda logits: logits + 100 * torch.eye(4)[0], model), (
        data[0][:4],
        torch.zeros(4, dtype=torch.long),
    )


@pytest.mark.parametrize("budget", ["1,2", "2x2,3x3"])
def test_a_search_on_the_device_equals_that_on_the_cpu(budget, gpu, cnn, data):
    agree(gpu, cnn, data, budget=budget, queries=15)


@pytest.mark.parametrize("budget", [2, 20])
def test_every_move_of_npixel_stays_on_the_device(budget, gpu, cnn, data):
    def run(arena):
        state = climb.Climb(arena, loss_for(arena))
        for name in [
            "jump",
            "follow_survey",
            "follow_survey",
            "borrow",
            "join",
            "descend",
            "nudge",
            "shift",
            "recolor",
            "tint_group",
        ]:
            getattr(moves, name)(state)
        state.count_failures(arena.open().repeat(2000))
        state.restart_stuck()

    attack = Scripted(run)
    attack.on_device = True
    agree(gpu, *sturdy(cnn, data), attack, budget=budget, queries=100)


@pytest.mark.parametrize(
    ("attack", "budget", "queries"),
    [
        ("npixel:give_up=false", 1, 8 * 144 + 2),
        ("patch:give_up=false", "2x2", 70),
        ("patch:gradients=false", "2x2", 40),
        ("sparse-rs", "16,30", 5),
        ("patch-rs", "5x5", 6),
        ("spgd:projected=true", 3, 10),
    ],
)
def test_each_search_stays_on_the_device(attack, budget, queries, gpu, cnn, data):
    agree(gpu, *sturdy(cnn, data), attack, budget=budget, queries=queries)


def test_all_stages_of_standard_stay_on_the_device(gpu, cnn, data, monkeypatch):
    monkeypatch.setattr(standard, "SHORTEST_STAGE", 0)
    agree(gpu, *sturdy(cnn, data), budget=4, queries=30, region=(torch.arange(144) > 30).view(12, 12))


@pytest.mark.parametrize("budget", [3, "3x3"])
def test_a_model_without_a_boundary_gets_random_edits_on_the_device(budget, gpu, data):
    constant = Function(lambda images: torch.eye(4)[0].repeat(len(images), 1))
    agree(gpu, constant, sturdy(constant, data)[1], budget=budget, queries=8)


@pytest.mark.parametrize("budget", [3, "3x3"])
@pytest.mark.parametrize("kind", ["labels", "random", "prosis2d", "volumizer", "target", "region"])
def test_every_kind_of_model_and_threat_stays_on_the_device(kind, budget, gpu, cnn, data):
    model, options = cnn, {}
    if kind == "labels":
        model = Function(lambda images: torch.eye(4)[cnn(images).argmax(1)])
    elif kind == "random":
        model = Wrapped(lambda inner, images: inner(images + 0.02 * torch.randn_like(images)), cnn)
    elif kind == "target":
        options = {"target": 1}
    elif kind == "region":
        options = {"region": (torch.arange(144) > 30).view(12, 12)}
    else:
        model, options = defended(kind, cnn), {"skip_certified": kind == "volumizer"}
    agree(gpu, model, (data[0][:10], model(data[0][:10] / 255).argmax(1)), budget=budget, queries=12, **options)


@pytest.mark.parametrize(
    ("name", "attack", "budget"),
    [
        ("test_resnet", "npixel", 4),
        ("test_resnet", "npixel:gradients=false", 4),
        ("test_resnet", "patch", "6x6"),
        ("test_resnet", "patch:gradients=false", "6x6"),
        ("test_vit", "npixel", 4),
    ],
)
def test_windows_and_token_probes_stay_on_the_device(name, attack, budget, gpu):
    model, images = timm.create_model(name, num_classes=4).eval(), noise(1, 160)
    agree(gpu, *sturdy(model, (images,))[:1], (images, torch.zeros(1).long()), attack, budget=budget, queries=24)


def test_a_patch_goes_to_the_cpu_only_to_be_verified(gpu, cnn, data):
    def downloaded(queries):
        with gpu() as mode:
            outcomes(pretend_gpu.DEVICE, *sturdy(cnn, data), "patch", budget="3x3", queries=queries)
        return sum(shape.numel() for shape in mode.downloads)

    assert downloaded(20) == downloaded(40)


@pytest.mark.parametrize("on_device", [False, True])
def test_a_plugin_gets_tensors_on_the_cpu_unless_it_asks(on_device, gpu, cnn, data):
    def run(arena):
        rows = arena.open()
        edits = clo.Edits.empty(len(rows), 1, arena.device)
        found = arena.margins(rows, edits), *arena.gradients(rows, edits, arena.margins_of)
        seen.update(each.device for each in (*found, rows, arena.images, arena.best.colors, arena.noise))

    seen, attack = set(), Scripted(run)
    attack.on_device = on_device
    with gpu():
        outcomes(pretend_gpu.DEVICE, cnn, data, attack, budget=1)
    assert seen == {pretend_gpu.DEVICE if on_device else torch.device("cpu")}


def test_the_pretended_gpu_refuses_what_cuda_refuses(gpu):
    with gpu(), pytest.raises(AssertionError, match="mixes devices"):
        clo.Edits.empty(1, 1).followed_by(clo.Edits.empty(1, 1, pretend_gpu.DEVICE))
