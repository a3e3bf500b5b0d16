import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest
from toys import Function, Scripted, noise

import robustbench_clo as clo
from robustbench_clo.core.edits import Edits
from robustbench_clo.core.intervals import wilson

BLACK = torch.zeros(4, 3, 4, 4)
BRIGHTNESS = Function(lambda x: torch.stack([torch.full((len(x),), 0.9), x[:, 0].sum((1, 2))], 1))


def ramp(values, pixels=1):
    """An attack that tries these brightnesses in turn."""

    def run(arena):
        for value in values:
            rows = arena.open()
            arena.margins(
                rows, Edits(torch.arange(pixels).repeat(len(rows), 1), torch.full((len(rows), pixels, 3), value))
            )

    return Scripted(run)


@given(st.integers(1, 10_000), st.floats(0, 1))
def test_wilson_equals_scipy(n, share):
    successes = round(share * n)
    assert wilson(successes, n) == pytest.approx(binomtest(successes, n).proportion_ci(method="wilson"))


def test_scores_by_hand():
    images = BLACK.clone()
    images[0, 0, 3, 3] = 0.6  # the only one that a further 0.5 breaks
    row = clo.evaluate(BRIGHTNESS, (images, [0, 0, 0, 1]), ramp([0.5]), budget=1).rows[0]
    assert (row.n, row.clean_acc, row.attack_acc, row.delta, row.beta, row.passes) == (4, 0.75, 0.5, 0.25, 2 / 3, 3)
    assert (row.beta_ci, row.delta_ci) == (wilson(2, 3), wilson(1, 4))


def test_beta_is_undefined_when_nothing_is_right():
    report = clo.evaluate(BRIGHTNESS, (noise(12, 4), [0] * 12), budget=1)
    assert (report.rows[0].beta, report.rows[0].beta_ci, report.rows[0].delta) == (None, None, 0)
    assert any("at chance" in note for note in report.notes)


@pytest.mark.parametrize(
    ("values", "converged"),
    [
        ([0.5] + [0.1] * 9, True),
        ([0.1] * 9 + [0.35], False),  # one image breaks at the very end
        ([0.0] * 9 + [0.1], False),  # none breaks, but one is on course to
        ([0.0] * 9 + [0.05], True),
    ],
)
def test_convergence(values, converged):
    images = BLACK.clone()
    images[0, 0, 3, 3] = 0.6
    attack = ramp(values)
    assert not clo.evaluate(BRIGHTNESS, (images, [0] * 4), attack, budget=1).rows[0].converged
    attack.converges = True
    assert clo.evaluate(BRIGHTNESS, (images, [0] * 4), attack, budget=1).rows[0].converged == converged


@pytest.mark.parametrize(("value", "converged"), [(0.85, True), (0.95, False)])
def test_a_search_that_stalls_just_short_of_success_has_not_converged(value, converged):
    model = Function(lambda x: torch.stack([torch.ones(len(x)), x.amax((1, 2, 3)), -torch.ones(len(x))], 1))
    attack = ramp([value] * 10)
    attack.converges = True
    row = clo.evaluate(model, (BLACK, [0] * 4), attack, budget=1).rows[0]
    assert (row.attack_acc, row.converged) == (1, converged)


def test_a_small_edit_found_at_a_large_budget_counts_for_smaller_ones():
    late = Scripted(lambda arena: arena.threat.count == 4 and ramp([0.5], pixels=2).run(arena))
    report = clo.evaluate(BRIGHTNESS, (BLACK, [0] * 4), late, budget="1,2,4")
    assert [row.attack_acc for row in report.rows] == [1, 0, 0]


def test_a_token_effort_never_counts_as_converged():
    never = Function(lambda x: torch.tensor([2.0, 1, 0]).repeat(len(x), 1))  # two scores would look one-hot
    rows = [clo.evaluate(never, (BLACK, [0] * 4), budget=2, queries=queries).rows[0] for queries in (5, 500)]
    assert [row.converged for row in rows] == [False, True]
