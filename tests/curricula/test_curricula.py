import math

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset
from toys import CPU, noise, small_cnn

import robustbench_clo as clo
from robustbench_clo.curricula import DeepCLO, Paced, Shuffled
from robustbench_clo.measures.images import measure, order
from robustbench_clo.training.data import Labelled
from robustbench_clo.training.loop import Trainer
from robustbench_clo.training.settings import Settings

IMAGES = noise(103) // torch.arange(1, 104, dtype=torch.uint8).view(-1, 1, 1, 1)
LABELS = torch.arange(103) % 4


def test_the_batch_scope_leaves_the_gradient_unchanged_and_the_window_does_not():
    def gradient(sampler):
        model = small_cnn()
        settings = Settings(optimizer="sgd", learning_rate=0.1, batch_size=10, steps=9, weight_decay=0)
        Trainer(model, Labelled(IMAGES, LABELS), settings, 0, CPU, torch.float32).step(0, sampler.batch(0))
        return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])

    shuffled, within = Shuffled(103, 10), DeepCLO(IMAGES, "l2", 10, scope="batch")
    assert shuffled.batch(0).tolist() != within.batch(0).tolist()
    assert (gradient(within) - gradient(shuffled)).norm() < 1e-4 * gradient(shuffled).norm()
    assert (gradient(DeepCLO(IMAGES, "l2", 10)) - gradient(shuffled)).norm() > 0.1 * gradient(shuffled).norm()


@pytest.mark.parametrize("chain", [False, True])
@pytest.mark.parametrize("reverse", [False, True])
def test_a_window_holds_the_shuffled_batches_in_order(chain, reverse):
    sampler, shuffled = DeepCLO(IMAGES, "l2", 10, window=4, chain=chain, reverse=reverse), Shuffled(103, 10)
    for steps in (range(4), range(8, 10), range(14, 18)):
        rows = torch.cat([shuffled.batch(step) for step in steps])
        expected = rows[order("l2", IMAGES[rows], chain=chain, reverse=reverse)]
        assert torch.equal(torch.cat([sampler.batch(step) for step in steps]), expected)


def test_the_dataset_scope_is_sorted_throughout_and_cached(monkeypatch):
    epoch = torch.tensor(list(DeepCLO(IMAGES, "entropy", 10, scope="dataset"))).flatten()
    assert (len(epoch.unique()), bool((measure("entropy", IMAGES[epoch]).diff() > -1e-9).all())) == (100, True)
    monkeypatch.setattr("robustbench_clo.curricula.samplers.order", lambda name, images, **_: torch.arange(len(images)))
    assert torch.equal(torch.tensor(list(DeepCLO(IMAGES, "entropy", 10, scope="dataset"))).flatten(), epoch)


@pytest.mark.parametrize(
    "make", [lambda: Shuffled(103, 10), lambda: DeepCLO(IMAGES, "ssim", 10), lambda: Paced(None, LABELS, 10)]
)
def test_curricula_serve_a_plain_data_loader(make):
    loader = DataLoader(TensorDataset(torch.arange(103)), batch_sampler=make())
    first, second = ([batch.tolist() for (batch,) in loader] for _ in range(2))
    resumed = make()
    resumed.set_epoch(1)
    assert (len(loader), {len(batch) for batch in first}) == (10, {10})
    assert first != second == list(resumed)


def test_pacing_follows_the_formula_and_balances_the_classes():
    values, labels = torch.rand(2500, generator=torch.Generator().manual_seed(0)), torch.arange(2500) // 500
    values += labels  # one class is far easier than the rest
    easy_first, hard_first = Paced(values, labels), Paced(values, labels, reverse=True)
    for step in (0, 99, 100, 250, 499, 500, 600, 10**7):
        count = math.ceil(round(2500 * min(1, 0.04 * 1.9 ** min(9, step // 100)), 6))
        pool, batch = easy_first.ranked[:count], easy_first.batch(step)
        assert easy_first.available(step) == count
        assert (len(batch.unique()), bool(torch.isin(batch, pool).all())) == (100, True)
        assert labels[pool].bincount().max() - labels[pool].bincount().min() <= 1
    by_class = values.view(5, 500).argsort(1) + 500 * torch.arange(5)[:, None]
    assert set(easy_first.batch(0).tolist()) == set(by_class[:, :20].flatten().tolist())
    assert set(hard_first.batch(0).tolist()) == set(by_class[:, -20:].flatten().tolist())


def test_the_random_control_keeps_the_pacing_and_follows_the_seed():
    first, second = (Paced(None, LABELS, 5, seed) for seed in (1, 2))
    assert set(first.batch(0).tolist()) == set(first.batch(50).tolist()) != set(second.batch(0).tolist())


def test_a_chain_over_a_large_set_is_refused():
    with pytest.raises(clo.CloBenchError, match="10,000"):
        DeepCLO(IMAGES[:1].expand(20_000, -1, -1, -1), scope="dataset", chain=True)
