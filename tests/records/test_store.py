import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from toys import Function, noise, small_cnn

import robustbench_clo as clo
from robustbench_clo.evaluation.sweep import Sweep
from robustbench_clo.records.store import Store

OPTIONS = {"attack": "npixel", "budget": "1,4", "queries": 14, "out": "out"}


@pytest.fixture
def many(cnn):
    """Three work units."""
    images = noise(600)
    return images, cnn(images / 255).argmax(1)


@pytest.fixture
def units_run(monkeypatch):
    first_rows, run = [], Sweep.run

    def counted(self, batch, *rest):
        first_rows.append(batch.indices[0])
        return run(self, batch, *rest)

    monkeypatch.setattr(Sweep, "run", counted)
    return first_rows


def edits(report):
    return [(record.index, record.positions, record.colors, record.passes) for record in report.records()]


def test_records_outlive_their_report_without_a_results_folder(cnn, data):
    records = clo.evaluate(cnn, data, budget=1, queries=2).records()
    assert len(list(records)) == 24


def test_a_rerun_reuses_everything(cnn, many, units_run):
    first = clo.evaluate(cnn, many, **OPTIONS)
    assert clo.evaluate(small_cnn(), many, **OPTIONS).rows == first.rows
    assert units_run == [0, 256, 512]


def test_an_interrupted_run_resumes_to_the_same_records(cnn, many, units_run):
    def interrupt(stage, share):
        if stage == "npixel" and share > 0.5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        clo.evaluate(cnn, many, **OPTIONS, tuned=False, progress=interrupt)
    resumed = clo.evaluate(cnn, many, **OPTIONS, tuned=False)
    assert units_run == [0, 256, 256, 512]
    assert edits(resumed) == edits(clo.evaluate(cnn, many, **{**OPTIONS, "out": None}, tuned=False))


def test_only_the_unit_with_a_changed_image_or_label_runs_again(cnn, many, units_run):
    clo.evaluate(cnn, many, **OPTIONS)
    many[0][300, 0, 0, 0] ^= 1
    clo.evaluate(cnn, many, **OPTIONS)
    many[1][599] = (many[1][599] + 1) % 4
    clo.evaluate(cnn, many, **OPTIONS)
    assert units_run == [0, 256, 512, 256, 512]


@pytest.mark.parametrize("change", [{"seed": 1}, {"queries": 15}, {"budget": 4}, {"attack": "npixel:gradients=no"}])
def test_other_settings_never_reuse_records(change, cnn, data, units_run):
    clo.evaluate(cnn, data, **OPTIONS)
    clo.evaluate(cnn, data, **{**OPTIONS, **change})
    assert units_run == [0, 0]


def test_a_changed_model_never_reuses_records(cnn, data, units_run):
    clo.evaluate(cnn, data, **OPTIONS)
    with torch.no_grad():
        cnn[0].weight[0, 0, 0, 0] += 1e-6
    clo.evaluate(cnn, data, **OPTIONS)
    for scale in (1, 2, 1):  # lives in no weight and no layer's source
        clo.evaluate(Function(lambda logits, scale=scale: logits * scale, cnn), data, **OPTIONS)
    assert len(units_run) == 4


def test_a_damaged_unit_is_found_and_run_again(cnn, data, units_run):
    first = edits(clo.evaluate(cnn, data, **OPTIONS))
    (file,) = Path("out/records").iterdir()
    file.write_bytes(file.read_bytes()[:-20])
    assert "damaged" in clo.verify("out", cnn, data)[0].problems[0]
    assert edits(clo.evaluate(cnn, data, **OPTIONS)) == first
    assert units_run == [0, 0]


def test_a_dataset_with_random_transforms_is_refused(cnn):
    class Shaky(torch.utils.data.Dataset):
        def __len__(self):
            return 3

        def __getitem__(self, row):
            return torch.rand(3, 12, 12), 0

    with pytest.raises(clo.CloBenchError, match="random transforms"):
        clo.evaluate(cnn, Shaky())


def test_verify_accepts_true_records(cnn, data):
    rows = clo.evaluate(cnn, data, **OPTIONS).rows
    (verdict,) = clo.verify("out", cnn, data)
    assert (verdict.problems, verdict.records) == ([], 48)
    assert verdict.successes == sum(row.n_correct - row.n_robust for row in rows) > 0


@pytest.mark.parametrize(
    ("forge", "message"),
    [
        (lambda record: replace(record, positions=[], colors=[]), "does not give the stored scores"),
        (lambda record: replace(record, attacked_scores=record.clean_scores), "does not give the stored scores"),
        (lambda record: replace(record, clean_scores=record.attacked_scores), "clean scores differ"),
        (lambda record: replace(record, positions=[0, 1], colors=[0] * 6), "more pixels than the budget"),
        (lambda record: replace(record, label=record.label + 1), "do not match"),
    ],
)
def test_verify_catches_forged_records(forge, message, cnn, data):
    records = list(clo.evaluate(cnn, data, **OPTIONS).records())
    victim = next(place for place, record in enumerate(records) if record.broken and record.budget == "1")
    records[victim] = forge(records[victim])
    Store(Path("out")).write_records(next(Path("out/records").iterdir()).stem, records)
    assert message in clo.verify("out", cnn, data)[0].problems[-1]


def test_verify_notices_other_weights_and_other_data(cnn, data):
    clo.evaluate(cnn, data, **OPTIONS)
    assert "other weights" in clo.verify("out", small_cnn(seed=1), data)[0].problems[0]
    assert "have changed" in clo.verify("out", cnn, (255 - data[0], data[1]))[0].problems[0]


def test_results_of_a_newer_release_are_refused(cnn, data):
    clo.evaluate(cnn, data, **OPTIONS)
    (file,) = Path("out/evaluations").iterdir()
    file.write_text(json.dumps({**json.loads(file.read_text()), "format_version": 99}))
    with pytest.raises(clo.CloBenchError, match="newer release"):
        clo.verify("out", cnn, data)


def test_format_1_still_opens_and_replays():
    """The fixture is never regenerated: it stands for what users have stored."""
    images = (torch.arange(6 * 3 * 4 * 4).view(6, 3, 4, 4) * 37 % 256).byte()
    model = Function(lambda x: 10 * x.mean((2, 3)))
    (verdict,) = clo.verify(Path(__file__).parents[1] / "format_1", model, (images, model(images / 255).argmax(1)))
    assert (verdict.problems, verdict.records) == ([], 12)
    assert verdict.successes > 0


def write_factory(folder, sign=1, threshold=9):
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "layers.py").write_text(f"SIGN = {sign}\nTHRESHOLD = {threshold}\n")
    Path(folder, "model.py").write_text(
        "import layers, toys\n"
        "def build():\n"
        "    model = toys.small_cnn()\n"
        "    model[-1].weight.data *= layers.SIGN\n"
        "    return model\n"
    )
    return f"{folder}/model.py:build"


def test_an_edit_to_a_factorys_neighbour_never_reuses_records(data, units_run):
    for threshold in (9, 9, 0.1):
        clo.evaluate(write_factory("a", threshold=threshold), data, **OPTIONS)
    assert len(units_run) == 2
    verdicts = clo.verify("out", "a/model.py:build", data)
    assert sorted((verdict.skipped, verdict.problems) for verdict in verdicts) == [(False, []), (True, [])]


def test_factories_do_not_share_their_neighbours(data):
    specs = write_factory("a"), write_factory("b", sign=-1)
    assert [clo.evaluate(spec, data, **OPTIONS).rows[0].n_correct > 12 for spec in specs] == [True, False]


class Paint:
    version, searches = 1, False

    def __init__(self, color):
        self._color = color

    def default_queries(self, pixels):
        return 1

    def run(self, arena):
        rows = arena.open()
        arena.margins(rows, clo.Edits(rows[:, None], torch.full((len(rows), 1, 3), self._color)))


def test_plugin_instances_are_told_apart_by_their_state(cnn, data, units_run):
    for color in (0.0, 1.0, 0.0):
        clo.evaluate(cnn, data, Paint(color), out="out")
    assert len(units_run) == 2
