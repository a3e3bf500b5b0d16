"""What only a GPU does: filled batches, recorded passes, and running out of its memory."""

import random
from pathlib import Path

import pytest
import safetensors.torch
import timm
import torch
from toys import Function, Wrapped, defended, noise, stored_records, tinted

import robustbench_clo as clo
from robustbench_clo.models import tuning
from robustbench_clo.models.tuning import Plan, build_engine, choose_plan
from robustbench_clo.runtime.engine import Engine
from robustbench_clo.training.loop import Trainer

CUDA = torch.device("cuda")


@pytest.mark.parametrize("budget", [2, "3x3"])
def test_filling_batches_changes_no_search(budget, cnn, data, monkeypatch):
    def outcomes():
        report = clo.evaluate(cnn, data, "standard", budget=budget, queries=60, tuned=False, device="cpu")
        return [(record.positions, record.passes, record.broken) for record in report.records()]

    plain = outcomes()
    monkeypatch.setattr(Engine, "_padded", lambda engine, count: count + -count % 8)
    assert outcomes() == plain


@pytest.mark.cuda
def test_a_gpu_meets_few_batch_sizes(cnn):
    sizes = set()
    engine = Engine(Wrapped(lambda inner, images: sizes.add(len(images)) or inner(images), cnn).cuda(), CUDA, 83)
    images = noise(200).cuda() / 255
    for count in range(1, 200, 3):
        torch.testing.assert_close(engine.logits(images[:count]), cnn(images[:count]).cpu(), atol=0.02, rtol=0)
    assert sizes == {11, 22, 33, 44, 55, 66, 77, 83}


@pytest.mark.cuda
@pytest.mark.parametrize("defense", [None, "median", "lgs", "prosis2d", "prosis3d", "volumizer", "band-smoothing"])
def test_recorded_passes_give_the_same_logits(defense, cnn):
    original, images = Engine(defended(defense, cnn).cuda().requires_grad_(False), CUDA, 32), noise(70).cuda() / 255
    fast = build_engine(original, Plan(batch_size=32, graphs=True), images)
    for part in (slice(70), slice(3, 8), slice(40, 41), slice(10, 42), slice(1, 6)):
        torch.testing.assert_close(fast.logits(images[part]), original.logits(images[part]), atol=1e-4, rtol=0)


@pytest.mark.cuda
@pytest.mark.parametrize("choose", [lambda logits: logits.sum() > 0, lambda logits: random.random() < 2])
def test_a_model_that_chooses_in_python_is_not_recorded(choose, cnn):
    def plan(model):
        return choose_plan(Engine(model.cuda().requires_grad_(False), CUDA, 16), noise(16).cuda() / 255, 1)

    assert not plan(Function(lambda logits: logits + 0 if choose(logits) else logits, cnn)).graphs
    assert plan(cnn).graphs


@pytest.mark.cuda
def test_a_compiled_model_is_recorded_too(cnn, monkeypatch):
    monkeypatch.setattr(tuning, "COMPILE_AFTER_SECONDS", 0)
    monkeypatch.setattr(tuning, "MIN_GAIN", 0)
    original, images = Engine(cnn.cuda().requires_grad_(False), CUDA, 32), noise(45).cuda() / 255
    plan = choose_plan(original, images, 1)
    assert (plan.compile, plan.graphs, plan.precision) == (True, True, "float16")
    torch.testing.assert_close(
        build_engine(original, plan, images).logits(images), original.logits(images), atol=0.05, rtol=0
    )


@pytest.mark.cuda
@pytest.mark.parametrize("region", [None, (torch.arange(144) > 30).view(12, 12)])
@pytest.mark.parametrize("budget", [2, "3x3"])
def test_a_gpu_repeats_its_records(budget, region, cnn, data):
    for out in ("first", "second"):
        clo.evaluate(cnn, data, "standard", budget=budget, queries=100, region=region, device="cuda", out=out)
    assert stored_records(Path("first")) == stored_records(Path("second"))
    assert not clo.verify("first", cnn, data, device="cpu")[0].problems


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("hardness-cnn", {}),
        ("resnet18", {"curriculum": "mi:span=2"}),
        ("tiny-cnn", {"defense": "prosis3d:patch=8"}),
        ("slice-cnn", {"defense": "volumizer"}),
        ("tiny-cnn", {"defense": "adversarial"}),
    ],
)
def test_recorded_steps_make_the_same_updates(model, options, monkeypatch):
    def weights(out):
        clo.train(model, tinted(90), out, steps=6, batch_size=16, device="cuda", **options)
        return safetensors.torch.load_file(f"{out}/model.safetensors")

    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    recorded = weights("recorded")
    assert len(replays) >= 6
    monkeypatch.setattr(Trainer, "_capture_graph", lambda trainer: None)
    torch.testing.assert_close(recorded, weights("plain"), atol=1e-4, rtol=0)


@pytest.mark.cuda
@pytest.mark.parametrize("budget", [4, "6x6"])
@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_windows_and_token_probes_run_on_a_gpu(name, budget):
    model, images = timm.create_model(name, num_classes=4).eval(), noise(6, 160)
    data = images, model(images / 255).argmax(1)
    clo.evaluate(model, data, budget=budget, queries=40, device="cuda", out="runs")
    assert not clo.verify("runs", model, data, device="cpu")[0].problems


@pytest.mark.cuda
def test_a_model_that_is_tied_to_the_cpu_is_told_what_to_do(cnn, data):
    with pytest.raises(clo.CloBenchError, match="--device cpu"):
        clo.evaluate(Function(lambda logits: logits + torch.ones(4), cnn), data)


@pytest.mark.cuda
def test_a_model_may_answer_on_the_cpu(cnn, data):
    options = {"budget": 8, "queries": 30, "restrict_classes": True}
    few = data[0][data[1] < 2], data[1][data[1] < 2]
    assert clo.evaluate(Function(torch.Tensor.cpu, cnn), few, **options).rows[0].delta > 0


@pytest.mark.cuda
def test_recordings_start_again_when_one_runs_out_of_memory(cnn):
    def cramped(inner, images):
        if len(images) > 16 and torch.cuda.is_current_stream_capturing():
            raise torch.OutOfMemoryError
        return inner(images)

    original, images = Engine(Wrapped(cramped, cnn).cuda().requires_grad_(False), CUDA, 32), noise(32).cuda() / 255
    fast = build_engine(original, Plan(batch_size=32, graphs=True), images)
    for count in (4, 32, 4):
        torch.testing.assert_close(fast.logits(images[:count]), original.logits(images[:count]), atol=1e-4, rtol=0)
        torch.cuda.empty_cache()
    assert fast.batch_size == 16


@pytest.mark.cuda
def test_a_full_gpu_lowers_the_batch(cnn):
    def greedy(inner, images):
        """A batch of 1,024 needs eight times the memory that this process may take."""
        images.new_empty(len(images), 2**23, dtype=torch.uint8)
        return inner(images)

    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 2**30
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        many = noise(600), cnn(noise(600) / 255).argmax(1)
        row = clo.evaluate(Wrapped(greedy, cnn), many, "standard", budget=8, queries=60, device="cuda").rows[0]
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    roomy = clo.evaluate(cnn, many, "standard", budget=8, queries=60, device="cuda").rows[0]
    assert row.n_correct == roomy.n_correct
    assert row.n_robust <= roomy.n_robust + 12
