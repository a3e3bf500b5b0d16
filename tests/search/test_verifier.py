import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from toys import CPU, Function, Scripted, arena_for, noise

import robustbench_clo as clo
from robustbench_clo.core.edits import Edits
from robustbench_clo.core.threats import Patch, parse_budgets, threat_of, threats_of
from robustbench_clo.runtime.engine import Engine

BLACK = torch.zeros(1, 3, 4, 4, dtype=torch.uint8)
ROW = torch.tensor([0])


def brightness_model(threshold):
    """Class 1 once the red channel sums to more than the threshold."""
    return Function(lambda x: torch.stack([torch.full((len(x),), threshold), x[:, 0].sum((1, 2))], 1))


def red(*positions, value=1.0):
    return Edits(torch.tensor([positions]), torch.full((1, len(positions), 3), value))


@given(st.lists(st.tuples(st.integers(-1, 19), st.floats(-1, 2)), max_size=8))
def test_painting_equals_a_plain_loop(pixels):
    image = torch.rand(1, 3, 4, 5, generator=torch.Generator().manual_seed(0))
    expected = image.clone()
    values = torch.tensor([value for _, value in pixels])
    for (position, _), value in zip(pixels, values, strict=True):
        if position >= 0:
            expected[0, :, position // 5, position % 5] = (value.clamp(0, 1) * 255).round() / 255
    edits = Edits(torch.tensor([[p for p, _ in pixels]], dtype=torch.long), values[None, :, None].repeat(1, 1, 3))
    assert torch.equal(edits.canonical().paint(image, ROW), expected)


def test_an_edit_over_budget_never_wins():
    arena = arena_for(brightness_model(1.5), BLACK, ROW, budget=1)
    assert arena.margins(ROW, red(0, 1)) < 0
    assert arena.open().tolist() == [0]
    assert arena.best_logits.argmax() == 0


def test_a_position_named_twice_counts_once():
    arena = arena_for(brightness_model(0.5), BLACK, ROW, budget=1)
    arena.margins(ROW, red(3, 3))
    assert arena.best_logits.argmax() == 1
    assert arena.best.positions.tolist() == [[3]]


@pytest.mark.parametrize(("threshold", "value"), [(100.2 / 255, 100.4 / 255), (1.5, 9.0)])
def test_an_edit_must_survive_8_bits(threshold, value):
    arena = arena_for(brightness_model(threshold), BLACK, ROW)
    arena.margins(ROW, red(0, value=value))
    assert arena.best_logits.argmax() == 0


def test_a_success_on_the_fast_model_alone_goes_back_to_the_search():
    arena = arena_for(brightness_model(0.8), BLACK, ROW, fast=Engine(brightness_model(0.1), CPU, 8))
    assert arena.margins(ROW, red(0, value=0.6)).item() == pytest.approx(0.2)
    assert arena.open().tolist() == [0]
    arena.margins(ROW, red(0))
    assert arena.counter.found_at.tolist() == [2]


def test_a_success_within_the_fast_models_error_is_not_missed():
    fast = Engine(brightness_model(1.02), CPU, 8, margin_error=0.1)
    arena = arena_for(brightness_model(0.98), BLACK, ROW, fast=fast)
    arena.margins(ROW, red(0))
    assert not len(arena.open())


def test_overflow_in_the_fast_model_falls_back_on_the_original():
    fast = Engine(Function(lambda logits: logits * torch.inf, brightness_model(2.0)), CPU, 8)
    assert arena_for(brightness_model(2.0), BLACK, ROW, fast=fast).margins(ROW, red(0)).item() == 1


def test_passes_stop_at_the_limit():
    arena = arena_for(brightness_model(9.0), BLACK.repeat(2, 1, 1, 1), torch.tensor([0, 0]), queries=2)
    rows = torch.tensor([0, 1, 0, 0])
    assert arena.margins(rows, red(0)[rows * 0]).tolist() == [8, 8, 8, torch.inf]
    assert arena.passes.tolist() == [2, 1]


@pytest.mark.parametrize("edits", [red(16), red(-2), red(0, value=torch.nan)])
def test_malformed_edits_are_errors(edits):
    with pytest.raises(clo.CloBenchError, match="outside the image or has a NaN"):
        arena_for(brightness_model(0.5), BLACK, ROW).margins(ROW, edits)


def test_a_plugin_cannot_win_by_writing_on_the_arena():
    def scribble(arena):
        arena.images[:] = 1
        arena.labels[:] = 1
        arena.clean_logits[:] = arena.best_logits[:] = torch.tensor([0.0, 1])
        arena.best.positions[:] = 5
        arena.margins(ROW, red(0))

    assert clo.evaluate(brightness_model(1.5), (BLACK, [0]), Scripted(scribble), budget=1).rows[0].attack_acc == 1


def test_nan_under_attack_is_an_error_not_robustness():
    model = Function(lambda x: torch.stack([torch.ones(len(x)), (0.999 - x.amax((1, 2, 3))).log()], 1))
    with pytest.raises(clo.CloBenchError, match="NaN"):
        clo.evaluate(model, (noise(2, 4) // 2, [0, 0]), "sparse-rs", queries=20)


def test_backward_passes_are_counted():
    arena = arena_for(brightness_model(9.0), BLACK, ROW)
    _, gradients = arena.gradients(ROW, red(0), lambda rows, logits: logits[:, 1])
    assert (arena.passes.item(), gradients[0].sum((1, 2)).tolist()) == (2, [16, 0, 0])
    logits = arena.forward(ROW, torch.zeros(1, 3, 4, 4, requires_grad=True))
    assert arena.passes.item() == 3
    logits.sum().backward()
    assert arena.passes.item() == 4


def test_a_whole_image_wins_only_within_the_budget():
    arena, image = arena_for(brightness_model(0.9), BLACK, ROW), torch.zeros(1, 3, 4, 4)
    assert arena.forward(ROW, image + 0.1).argmax() == 1
    assert len(arena.open())
    image[0, 0, 1, 1] = 1
    arena.forward(ROW, image + 1e-3)  # the rest rounds away
    assert (len(arena.open()), arena.best.positions.tolist()) == (0, [[5]])


def test_a_stage_has_its_own_passes_and_the_records_have_the_total():
    arena = arena_for(brightness_model(0.8), BLACK, ROW, queries=5)
    with arena.stage("first", 2):
        assert arena.margins(ROW.repeat(3), red(0, value=0.1)[ROW.repeat(3)]).isinf().tolist() == [False, False, True]
    with arena.stage("second", 9):
        assert (arena.queries, arena.passes.item()) == (3, 0)
        arena.margins(ROW, red(0))
    assert (arena.passes.item(), arena.counter.found_at.item(), arena.counter.found_in) == (3, 3, ["second"])


@given(st.lists(st.integers(-1, 34), max_size=5), st.integers(1, 4))
def test_a_patch_fits_if_some_square_covers_it(positions, side):
    squares = [
        {(y + dy) * 7 + x + dx for dy in range(side) for dx in range(side)}
        for y in range(6 - side)
        for x in range(8 - side)
    ]
    covered = any(set(positions) - {-1} <= square for square in squares)
    assert Patch(side, (5, 7), "").fits(torch.tensor([positions], dtype=torch.long)).item() == covered


@pytest.mark.parametrize(
    ("text", "budgets"),
    [
        ("4", "4"),
        (" 8, 1,2,", "1 2 8"),
        ("2-4,3", "2 3 4"),
        ([2, 1], "1 2"),
        ("25 %, 1.0%,.5%,10%", "0.5% 1% 10% 25%"),
        (["20×20", "5 X 5", "1%"], "5x5 20x20 1%"),
    ],
)
def test_budgets(text, budgets):
    assert " ".join(map(str, threats_of(parse_budgets(text), (224, 224)))) == budgets


@pytest.mark.parametrize(
    ("budget", "size", "side"), [("1%", 224, 22), ("25%", 224, 112), ("5%", 32, 7), ("0.49%", 100, 7)]
)
def test_a_share_gives_the_largest_side_within_it(budget, size, side):
    assert threat_of(budget, (size, size)).side == side


@pytest.mark.parametrize(
    "text", ["0", "1025", "-1", "4-2", "1.5", "", "0%", "25.1%", "4x5", "0x0", "1-999999999999", []]
)
def test_bad_budgets(text):
    with pytest.raises(clo.CloBenchError, match="1 to 1,024"):
        parse_budgets(text)


@pytest.mark.parametrize(("text", "message"), [("1,2%", "mixes"), ("17x17", "to 16×16"), ("0.05%", "0×0")])
def test_budgets_that_do_not_suit_each_other_or_the_image(text, message):
    with pytest.raises(clo.CloBenchError, match=message):
        threats_of(parse_budgets(text), (32, 32))


def test_a_stage_gives_each_image_what_it_has_left(cnn, data):
    arena = arena_for(cnn, data[0][2:5], data[1][2:5], queries=10)
    arena.margins(torch.tensor([0] * 10 + [1] * 7), Edits.empty(17, 1))
    with arena.stage("later", 5):
        assert arena.remaining().tolist() == [0, 3, 5]


@pytest.mark.parametrize(
    ("rows", "positions", "message"),
    [([2], [[0], [1]], "2 edits for 1 rows"), ([2, 3], [[0]], "1 edits for 2 rows"), ([2], [[0.5]], "integers")],
)
def test_edits_that_do_not_fit_their_rows_are_refused(rows, positions, message, cnn, data):
    arena, edits = arena_for(cnn, *data), Edits(torch.tensor(positions), torch.ones(len(positions), 1, 3))
    with pytest.raises(clo.CloBenchError, match=message):
        arena.margins(torch.tensor(rows), edits)
