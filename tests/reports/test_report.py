"""What `evaluate` returns and writes for one model or several."""

import re
from pathlib import Path

import pandas as pd
import pytest
import torch
from toys import Function, Scripted, pictures_in, small_cnn

import robustbench_clo as clo

QUICK = {"budget": "1,4", "queries": 12}
ATTACKS = ["npixel", "npixel-random"]


def scores(rows):
    return [(row.attack, row.budget, row.n_correct, row.n_robust, row.converged) for row in rows]


def factory(path, seed):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(f"from toys import small_cnn\ndef build(): return small_cnn({seed})\n")
    return f"{path}:build"


def test_each_of_several_models_gets_its_own_rows_worst_case_and_examples(data):
    models = small_cnn(0), small_cnn(1)
    report = clo.evaluate(models, data, ATTACKS, budget=iter([1, 4]), queries=12, save_examples="shown")
    alone = [clo.evaluate(model, data, ATTACKS, **QUICK) for model in models]
    assert scores(report.rows) == scores(alone[0].rows + alone[1].rows)
    assert [row.model for row in report.rows] == ["Sequential #1"] * 6 + ["Sequential #2"] * 6
    for number, own in enumerate(alone, 1):
        expected = {f"{each.index}_{each.budget}.png" for each in own.records() if each.broken}
        assert {name for name in pictures_in(f"shown/model_{number}/npixel") if name[-5].isdigit()} == expected
        records = report.records("worst-case", f"Sequential #{number}")
        assert [each.positions for each in records] == [each.positions for each in own.records("worst-case")]
    with pytest.raises(clo.CloBenchError, match="several models"):
        report.records()
    with pytest.raises(clo.CloBenchError, match="This report has Sequential #1, Sequential #2"):
        report.records(model="other")


def test_files_of_one_name_go_by_their_paths_and_a_repeated_one_counts_once(data):
    first, second = factory("a/net.py", 0), factory("b/net.py", 1)
    report = clo.evaluate([first, second, f"./{first}"], data, budget=1, queries=2, save_examples="shown")
    assert [row.model for row in report.rows] == [first, second]
    assert len(list(Path("shown").glob("*/sheet.png"))) == 2


@pytest.mark.parametrize(
    ("last", "options", "message"),
    [
        ("resnet5o", {}, "Did you mean resnet50"),
        ("gone.onnx", {}, "no file"),
        ("a/net.py:biuld", {}, "a/net.py:biuld: Unknown name"),
        (small_cnn(classes=2), {}, "Model 2: "),
        ("a/net.py:build", {"checkpoint": "weights.pt"}, "one model's weights"),
        ("a/net.py:build", {"report": "page.html"}, "a page on one model"),
        ("a/net.py:build", {"table": "table.txt"}, "must end in"),
    ],
)
def test_mistakes_are_refused_before_the_first_attack(last, options, message, cnn, data):
    factory("a/net.py", 0)
    with pytest.raises(clo.CloBenchError, match=message):
        clo.evaluate([cnn, last], data, Scripted(lambda arena: pytest.fail("attacked")), **QUICK, **options)


def test_the_table_has_models_by_budgets_in_every_format(data):
    hostile = factory("=<b>_$x$.py", 1)
    files = ["out/t.csv", "out/t.md", "out/t.TEX"]
    report = clo.evaluate([factory("net.py", 0), hostile], data, ATTACKS, **QUICK, table=files)
    table, rows = pd.read_csv(files[0]), report.to_frame()
    assert table.model.tolist() == ["net.py:build"] * 3 + [f"'{hostile}"] * 3
    for budget in (1, 4):
        for name in ("attack_acc", "success_rate"):
            assert table[f"{name}_{budget}"].tolist() == pytest.approx(rows[rows.budget == budget][name].tolist())
        assert table[f"converged_{budget}"].tolist() == rows[rows.budget == budget].converged.tolist()
    lines = [line for line in Path(files[1]).read_text().splitlines() if line.startswith("|")]
    assert lines[0] == "| model | attack | effort | clean | 1 pixel | 4 pixels |"
    assert sum(line.count("≤") for line in lines) == (~rows.converged).sum() > 0
    assert r"=\<b\>\_\$x\$.py" in lines[-1]
    assert r"=\textless{}b\textgreater{}\_\$x\$.py" in Path(files[2]).read_text()
    assert ("<b>" in report._repr_html_(), "=&lt;b&gt;" in report._repr_html_()) == (False, True)


def test_notes_name_the_model_that_they_concern(cnn, data):
    report = clo.evaluate([cnn, Function(lambda logits: logits.softmax(1), cnn)], data, "npixel-random", **QUICK)
    assert sum(note.startswith("Function: The model returns probabilities") for note in report.notes) == 1
    assert sum(note.startswith("No attack searched") for note in report.notes) == 1


def test_models_that_bring_their_own_images_are_not_passed_off_as_comparable():
    images = torch.zeros(4, 3, 32, 32, dtype=torch.uint8) + torch.arange(4, dtype=torch.uint8).view(4, 1, 1, 1)
    data = images, torch.tensor([0, 1, 0, 1])
    clo.train("mlp", data, "second", steps=1)
    others = torch.cat([images, images + 9]), data[1].repeat(2)
    report = clo.evaluate(["second", small_cnn()], others, budget=1, queries=1)
    assert "scored on different images" in report.notes[-1]
    assert "images" in report.table.header


def test_frames_agree_with_the_rows(cnn, data):
    report = clo.evaluate(cnn, data, ATTACKS, **QUICK)
    rows, records = report.to_frame(), report.records_frame()
    assert list(zip(rows.attack_acc_low, rows.attack_acc_high, strict=True)) == [r.attack_acc_ci for r in report.rows]
    assert rows.certified_acc.dtype == float
    records["kept"] = (records.clean_prediction == records.label) & (records.attacked_prediction == records.label)
    joined = rows.merge(records.groupby(["model", "attack", "budget"], as_index=False).kept.mean())
    assert (len(joined), joined.kept.tolist()) == (4, joined.attack_acc.tolist())
    assert report.records_frame("worst-case").robust.sum() == rows.query("attack == 'worst-case'").n_robust.sum()


def test_the_manuals_example_runs(cnn, data):
    page = (Path(__file__).parents[2] / "docs/reports.md").read_text()
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {"model": cnn, "images": data[0], "labels": data[1]})
    assert Path("success.pdf").read_bytes().startswith(b"%PDF")


def test_success_against_queries_counts_the_records(cnn, data):
    report = clo.evaluate(cnn, data, "sparse-rs", budget="1,4", queries=30)
    frame, records = report.success_frame(), list(report.records())
    assert frame.success_rate.nunique() > 4
    for point in frame.itertuples():
        found = [each for each in records if each.broken and each.budget == str(point.budget)]
        assert point.success_rate == sum(each.found_at <= point.queries for each in found) / 22
    assert frame.query("queries == 30").success_rate.tolist() == [row.success_rate for row in report.rows]
    [panel] = report.success_figure().axes
    assert [y for line in panel.lines for y in line.get_ydata()] == frame.success_rate.tolist()
    assert len(panel.texts) == sum(not row.converged for row in report.rows)


def test_a_table_replaces_only_an_earlier_table(cnn, data):
    Path("labels.csv").write_text(labels := "path,label\na.png,0\n")
    with pytest.raises(clo.CloBenchError, match="no table of results"):
        clo.evaluate(cnn, data, **QUICK, table="labels.csv")
    assert Path("labels.csv").read_text() == labels
    for budget in (1, 2):
        clo.evaluate(cnn, data, "npixel-random", budget=budget, table="t.csv")
    assert "attack_acc_2" in pd.read_csv("t.csv")


def test_several_models_are_verified_at_once(data):
    models = [factory("a.py", 0), factory("b.py", 1)]
    clo.evaluate(models, data, **QUICK, out="runs")
    assert sorted(each.skipped for each in clo.verify("runs", models[0], data)) == [False, True]
    assert [(each.skipped, each.problems) for each in clo.verify("runs", models, data)] == [(False, [])] * 2


def test_success_is_plotted_without_a_correct_image(cnn, data):
    wrong = (cnn(data[0] / 255).argmax(1) + 1) % 4
    [panel] = clo.evaluate(cnn, (data[0], wrong), **QUICK).success_figure().axes
    assert panel.get_xlim()[1] > QUICK["queries"]
