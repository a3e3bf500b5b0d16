"""The voting rules against elections that are counted by hand, with every ballot that an attacker could cast."""

import itertools
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from test_certificates import SIZE, obeys, reachable
from toys import Function, Scripted, defended, faintly_coloured, noise

from robustbench_clo.core.threats import Patch, Pixels
from robustbench_clo.evaluation.api import open_job
from robustbench_clo.evaluation.options import EvaluateOptions
from robustbench_clo.slicing import partitions
from robustbench_clo.slicing.counting import VoteCount
from robustbench_clo.slicing.rules import RULES

CUTS = [partitions.grids(SIZE, (2, 4)), partitions.grids(SIZE, (3, 3)), partitions.bands(SIZE, 2)]
THREATS = [Pixels(1), Pixels(2), Patch(1, SIZE, ""), Patch(2, SIZE, "")]


def run_off(rankings):
    counts = Counter(ranking[0] for ranking in rankings)
    low, high = sorted(sorted(rankings[0], key=lambda each: (-counts[each], each))[:2])
    return low if 2 * sum(ranking.index(low) < ranking.index(high) for ranking in rankings) >= len(rankings) else high


def knockout(rankings):
    def match(low, high=None):
        votes = 0 if high is None else sum(ranking.index(high) < ranking.index(low) for ranking in rankings)
        return high if 2 * votes > len(rankings) else low

    left = sorted(rankings[0])
    while len(left) > 1:
        left = [match(*pair) for pair in itertools.batched(left, 2, strict=False)]
    return left[0]


def logits_of(rankings):
    return -torch.tensor(rankings).argsort(-1).float()


def elections(count, slices, classes, seed=0):
    """Random logits, in which a random class has a lead of random size."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(classes, (count,), generator=generator)
    logits = torch.randn(count, slices, classes, generator=generator)
    logits[torch.arange(count), :, labels] += 3 * torch.rand(count, 1, generator=generator)
    return logits, labels


@settings(max_examples=60)
@given(st.lists(st.permutations(range(4)), min_size=1, max_size=8))
def test_the_run_off_winner(rankings):
    assert RULES["runoff"].winners(logits_of(rankings)[None]).item() == run_off(rankings)


@settings(max_examples=60)
@given(st.integers(2, 7).flatmap(lambda count: st.lists(st.permutations(range(count)), min_size=1, max_size=8)))
def test_the_knockout_winner(rankings):
    assert RULES["knockout"].winners(logits_of(rankings)[None]).item() == knockout(rankings)


@pytest.mark.parametrize("name", ["runoff", "knockout"])
@pytest.mark.parametrize("classes", [2, 3, 4])
def test_no_ballots_overturn_a_certificate(name, classes):
    """The winners come from the rule itself, which the tests above compare with a count by hand."""
    ballots, rule = logits_of(list(itertools.permutations(range(classes)))), RULES[name]
    stands, proven = [], []
    for partition, threat in itertools.product(CUTS, THREATS):
        touched = reachable(partition, threat)
        touched = touched[touched.sum(1) == touched.sum(1).max()] if isinstance(threat, Pixels) else touched
        if len(ballots) ** touched.sum(1).max() > 600:
            continue
        logits, labels = elections(40, len(partition), classes)
        holds = torch.ones(len(labels), dtype=torch.bool)
        for taken in touched:
            forged = ballots[torch.combinations(torch.arange(len(ballots)), int(taken.sum()), True)]
            attacked = logits[:, None].repeat(1, len(forged), 1, 1)
            attacked[:, :, taken] = forged
            holds &= (rule.winners(attacked.flatten(0, 1)).view(len(labels), -1) == labels[:, None]).all(1)
        stands.append(holds)
        proven.append(rule.proven(logits, labels, partition, [threat])[:, 0])
    stands, proven = torch.cat(stands), torch.cat(proven)
    assert not (proven & ~stands).any()
    assert 0.2 * len(stands) < 0.97 * stands.sum() <= proven.sum() < 0.9 * len(stands)


def test_a_run_off_certifies_what_a_plurality_cannot():
    """Class 2 leads by two votes, and the slices that vote for class 1 prefer it to class 0, and vice versa."""
    logits = logits_of([[2, 0, 1]] * 5 + [[0, 2, 1]] * 3 + [[1, 2, 0]])[None]
    found = [rule.proven(logits, torch.tensor([2]), CUTS[1], [Pixels(1)]).item() for rule in RULES.values()]
    assert found == [False, True, True]


def test_a_knockout_certifies_a_class_that_most_slices_put_second():
    logits = logits_of([[0, 3, 1, 2], [1, 3, 2, 0], [2, 3, 0, 1]] * 3)[None]
    found = [rule.proven(logits, torch.tensor([3]), CUTS[1], [Pixels(1)]).item() for rule in RULES.values()]
    assert found == [False, False, True]


def counted(logits, partition, ran):
    def run(rows, slices):
        found = logits[rows] if slices is None else logits[rows[:, None], slices]
        ran.append(found.shape[:2].numel())
        return found

    return VoteCount(run, torch.arange(len(logits)), partition, 1)


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("partition", [partitions.grids(SIZE, (4, 4)), partitions.bands(SIZE, 2)], ids=str)
def test_stopping_early_changes_no_verdict(name, partition):
    (logits, labels), rule = elections(400, len(partition), 5), RULES[name]
    logits[::7, ::3] = logits[::7, ::3].round()  # ties
    for threats in ([Pixels(1)], THREATS):
        count = counted(logits, partition, ran := [])
        assert torch.equal(count.winners(rule).argmax(1), rule.winners(logits))
        assert torch.equal(count.certified(rule, labels, threats), rule.proven(logits, labels, partition, threats))
        assert sum(ran) < logits.shape[:2].numel()
        assert torch.equal(count.complete(), logits)
        assert sum(ran) == logits.shape[:2].numel()


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize(("label", "pixels", "needed"), [(0, 1, 9), (0, 4, 12), (1, 4, 13), (2, 4, 8)])
def test_a_unanimous_vote_stops_at_half_the_slices_plus_the_budget(name, label, pixels, needed):
    logits, ran = torch.eye(3)[min(label, 1)].expand(1, 16, 3), []
    count = counted(logits, partitions.grids(SIZE, (4, 4)), ran)
    assert count.certified(RULES[name], torch.tensor([label]), [Pixels(pixels)]).item() == (label < 2)
    assert sum(ran) == needed


@pytest.mark.parametrize(
    "spec", ["volumizer:3,vote=runoff", "volumizer:bands=2,vote=runoff", "volumizer:3,vote=knockout"]
)
def test_no_pixel_breaks_a_certificate(spec):
    images = faintly_coloured()
    model = defended(spec, Function(obeys), (6, 6))
    labels, stands = model(images).argmax(1), torch.ones(60, dtype=torch.bool)
    for y, x, color in itertools.product(range(6), range(6), itertools.permutations([0.8, 0.9, 1.0])):
        edited = images.clone()
        edited[:, :, y, x] = torch.tensor(color)
        stands &= model.join(model.parts(edited)).argmax(1) == labels
    proven = model.certify(images, labels, Pixels(1))
    assert not (proven & ~stands).any()
    assert 5 < stands.sum() - 2 <= proven.sum() < 55


@pytest.mark.parametrize("defense", ["volumizer:2", "volumizer:2,vote=runoff", "patchcleanser:1x1,masks=2"])
def test_an_attack_and_its_certificates_share_one_clean_pass(defense):
    ran = []
    network = Function(lambda inputs: ran.append(len(inputs)) or inputs.mean((2, 3)))
    images, labels = noise(6) // 4, torch.zeros(6).long()
    images[:, 0] += 100
    options = EvaluateOptions(network, (images, labels), Scripted(lambda arena: None), defense=defense, budget="1,2")
    with open_job(options) as job:
        (batch,), (_, sweep) = job.task.batches([range(6)]), job.attacks[0]
        ran.clear()
        records = sweep.run(batch, job.task, job.task.view.engine, lambda share: None)
    assert all(record.certified for record in records if record.budget == "1")
    assert sum(ran) == 6 * (4 + 6 * defense.startswith("patchcleanser"))  # four slices or masks, and six pairs
