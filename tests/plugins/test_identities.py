import json
from pathlib import Path

import pytest

import robustbench_clo as clo
from robustbench_clo.plugins.chains import load_defense


@pytest.mark.parametrize("spec", ["median:3", "median:side=3", " median, side = 3 "])
def test_spellings_of_the_same_options_have_one_identity(spec):
    assert load_defense(spec).identity == load_defense("median").identity != load_defense("median:5").identity


def test_a_key_that_is_added_to_a_stored_identity_is_noticed(cnn, data):
    clo.evaluate(cnn, data, budget=1, queries=3, out="runs")
    file = next(Path("runs/evaluations").iterdir())
    manifest = json.loads(file.read_text())
    manifest["identity"]["attack"]["further"] = "1"
    file.write_text(json.dumps(manifest))
    assert "settings are not those" in clo.verify("runs", cnn, data)[0].problems[0]
