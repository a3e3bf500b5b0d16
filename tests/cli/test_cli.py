import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from toys import noise, overridden, pictures_in, write_folders, write_parquet
from typer.main import get_command
from typer.testing import CliRunner

from robustbench_clo.cli import app

TESTS = Path(__file__).parents[1]
COMMAND = Path(sys.executable).with_name("clo-bench")
MODEL = "model.py:build"
EVALUATE = ["evaluate", "--model", MODEL, "--dataset", "data", "--budget", "1,4", "--queries", "30"]


@pytest.fixture(autouse=True)
def _files(tmp_path, data):
    (tmp_path / "model.py").write_text(
        f"import sys; sys.path.append({str(TESTS)!r})\n"
        "from toys import small_cnn\n"
        "open('ran', 'w').close()\n"
        "print('chatter')\n"
        "def build(): return small_cnn()\n"
    )
    write_parquet(tmp_path / "data/test.parquet", data[0], data[1].tolist())


def run(*arguments):
    return CliRunner().invoke(app, overridden(arguments))


def test_json_is_all_of_stdout():
    rows = json.loads(run(*EVALUATE, "--attack", "npixel", "--attack", "npixel-random", "--json").stdout)
    assert [(row["attack"], row["budget"]) for row in rows] == [
        (a, n) for a in ("npixel", "npixel-random", "worst-case") for n in (1, 4)
    ]
    promised = "model defense dataset n clean_acc attack_acc delta beta certified_acc queries converged passes seconds"
    assert set(promised.split()) <= rows[0].keys()
    assert (rows[0]["n"], rows[0]["clean_acc"], rows[0]["queries"]) == (24, 22 / 24, 30)


def test_the_table_states_effort_and_marks_bounds():
    output = run(*EVALUATE, "--attack", "sparse-rs", "--queries", "3").stdout
    assert "up to 3 passes" in output
    assert re.search(r"1 +91\.7 \(74\.2–97\.7\) +≤", output)


def test_names_stay_text(tmp_path, data):
    write_folders(tmp_path / "[red]x\x1b[2J", *[data[0], data[1].tolist()])
    output = run(*EVALUATE, "--dataset", "[red]x\x1b[2J").stdout
    assert r"[red]x\x1b[2J" in output


def test_examples_are_lossless_and_fool_the_model(cnn, data):
    rows = json.loads(run(*EVALUATE, "--save-examples", "shown", "--json").stdout)

    def load(file):
        return torch.from_numpy(np.array(Image.open(file))).permute(2, 0, 1)

    assert torch.equal(torch.stack([load(f"shown/{index}_clean.png") for index in range(24)]), data[0])
    for row in rows:
        files = list(Path("shown").glob(f"*_{row['budget']}.png"))
        assert len(files) == row["n_correct"] - row["n_robust"] > 0
        for file in files:
            index = int(file.name.partition("_")[0])
            assert (load(file) != data[0][index]).any(0).sum() <= row["budget"]
            assert cnn(load(file)[None] / 255).argmax() != data[1][index]
    assert (torch.tensor([255, 0, 0]) == load("shown/sheet.png").flatten(1).T).all(1).any()


def test_verify_runs_a_file_only_when_named(tmp_path):
    run(*EVALUATE)
    (tmp_path / "ran").unlink()
    refused = run("verify", "runs")
    assert (refused.exit_code, "--model" in refused.stderr, (tmp_path / "ran").exists()) == (2, True, False)
    assert run("verify", "runs", "--model", MODEL).exit_code == 0
    write_parquet(tmp_path / "data/test.parquet", noise(24), [0] * 24)
    assert run("verify", "runs", "--model", MODEL).exit_code == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--attack", "npixle"], "Did you mean npixel"),
        (["--attack", "sparse-rs:p=1"], "takes: p_init"),
        (["--attack", "sparse-rs:p_init=7"], "less than or equal to 1"),
        (["--attack", "model.py:build"], "is no attack"),
        (["--defense", "shield"], "Unknown defense"),
        (["--dataset", "cifar11"], "Did you mean cifar1"),
        (["--model", "model.py:biuld"], "Did you mean build"),
        (["--model", "gone.py:build"], "no file"),
        (["--budget", "1025"], "1 to 1,024"),
        (["--budget", "145"], "more pixels than images of 12×12 have"),
        (["--attack", "patch"], "takes no pixel budget"),
        (["--attack", "npixel", "--budget", "5%"], "takes no patch budget"),
        (["--attack", "standard:hard"], "'quick', 'normal' or 'thorough'"),
        (["--attack", "sticker", "--budget", "5%"], "needs a PNG"),
        (["--attack", "sticker:data/test.parquet", "--budget", "5%"], "cannot be read"),
        (["--attack", "patch-universal", "--budget", "5%"], "--train-data"),
        (["--attack", "patch-universal:toaster", "--budget", "5%"], "0 to 3"),
        (["--attack", "foolbox:PGD"], "L0FMNAttack"),
        (["--attack", "foolbox:L0FMN,step=3"], "Did you mean steps"),
        (["--attack", "art:PixelAttack:th=3"], "--budget"),
        (["--attack", "foolbox:L0FMN,steps=-5"], "at least 1"),
        (["--attack", "art:PixelAttack,max_iter=abc"], "whole number"),
        (["--source", "undefended"], "needs a --defense"),
        (["--source", "undefend"], "Did you mean undefended"),
        (["--train-data", "data"], "universal patch"),
        (["--source", "gone.py:build"], "no file"),
        (["--queries", "0"], "--queries 0"),
        (["--limit", "-1"], "--limit -1"),
        (["--target", "9"], "0 to 3"),
        (["--device", "abacus"], "Device"),
        (["--table", "table.xlsx"], "must end in one of .csv, .md, .tex"),
        (["--table", "data/table.csv"], "lies in the data set"),
        (["--report", "page.pdf"], "must end in one of .html"),
        (["--report", "model.py/page.html"], "cannot be written"),
        *((["--fail-under", text], "is no accuracy") for text in ("-0.1", "101", "0,6", "nan", "high", "")),
        (["--fail-under", "1.5"], "write 1.5%"),
        (["--out", "model.py"], "cannot be written"),
    ],
)
def test_mistakes_exit_with_2_and_one_message(arguments, message):
    result = run(*EVALUATE, *arguments)
    assert (result.exit_code, result.stdout, result.stderr.count("Error: ") >= 1) == (2, "", True)
    assert message in result.stderr.splitlines()[-1]


@pytest.mark.parametrize("arguments", [["--help"], ["list", "attacks"], ["list", "datasets"], ["list", "measures"]])
def test_quick_commands_do_not_import_torch(arguments):
    result = subprocess.run([sys.executable, "-X", "importtime", COMMAND, *arguments], capture_output=True, text=True)
    assert result.returncode == 0
    assert not re.search(r"\| +(torch|numpy|pandas)$", result.stderr, re.MULTILINE)


@pytest.mark.parametrize("name", ["", *get_command(app).commands])
def test_help_ends_with_examples_that_parse(name):
    shown = CliRunner().invoke(app, [*name.split(), "--help"], env={"COLUMNS": "80"}).stdout
    examples = shown.partition("Examples:")[2].strip().splitlines()
    assert len(examples) in (2, 3)
    for example in examples:
        program, command, *arguments = shlex.split(example)
        assert (program, command) == ("clo-bench", name or command)
        get_command(app).commands[command].make_context(command, arguments)


def test_help_says_which_options_can_be_repeated():
    options = get_command(app).commands["evaluate"].params
    repeatable = {"model", "attack", "defense", "budget", "table"}
    assert {each.name for each in options if "can be repeated" in each.help} == repeatable


def test_list():
    assert {"npixel", "patch"} <= {line.split()[0] for line in run("list", "attacks").stdout.splitlines()}
    assert {"googlenet", "resnet50.a1_in1k"} <= set(run("list", "models").stdout.split())


@pytest.mark.parametrize(("kill", "status"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
def test_a_killed_run_keeps_its_finished_units(kill, status, tmp_path):
    write_parquet(tmp_path / "data/test.parquet", noise(1500), [0] * 1500, group=500)
    arguments = overridden([*EVALUATE, "--queries", "60"])
    with subprocess.Popen(
        [COMMAND, *arguments], preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as job:
        while not (finished := list(tmp_path.glob("runs/records/*.parquet"))) and job.poll() is None:
            time.sleep(0.01)
        job.send_signal(kill)
    assert job.returncode == status
    written = finished[0].stat().st_mtime_ns
    assert run(*arguments).exit_code == 0
    assert finished[0].stat().st_mtime_ns == written
    assert run("verify", "runs", "--model", MODEL).exit_code == 0


def test_the_documented_plugins_run(tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (TESTS.parent / "docs/plugins.md").read_text(), re.DOTALL)
    (tmp_path / "mine.py").write_text("\n".join(blocks))
    options = ["--attack", "mine.py:WhiteDots:tries=4", "--defense", "mine.py:Blur:size=3", "--json"]
    rows = json.loads(run(*EVALUATE, *options).stdout)
    assert rows[-1]["attack_acc"] < rows[-1]["clean_acc"] != 22 / 24
    assert run("verify", "runs", "--model", MODEL).exit_code == 2
    assert run("verify", "runs", "--model", MODEL, "--defense", "mine.py:Blur:size=3").exit_code == 0
    assert run("verify", "runs", "--model", MODEL, "--defense", "mine.py:Blur:size=5").exit_code == 1


def test_the_documented_plugins_install_as_a_package(tmp_path):
    page = (TESTS.parent / "docs/plugins.md").read_text()
    (tmp_path / "project/my_package").mkdir(parents=True)
    (tmp_path / "project/my_package/__init__.py").write_text(
        "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    )
    (tmp_path / "project/pyproject.toml").write_text(re.search(r"```toml\n(.*?)```", page, re.DOTALL)[1])
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]
    subprocess.run([sys.executable, "-m", "pip", "install", *offline, "--target", "site", "./project"], check=True)
    options = ["--attack", "white-dots:tries=4", "--defense", "blur", "--json"]
    output = subprocess.check_output([COMMAND, *EVALUATE, *options], env={**os.environ, "PYTHONPATH": "site"})
    row = json.loads(output)[-1]
    assert (row["attack"], row["defense"]) == ("white-dots:tries=4", "blur")
    assert row["attack_acc"] < row["clean_acc"]


def test_patches_on_the_command_line():
    output = run(*EVALUATE, "--budget", "5%,4x4", "--save-examples", "shown").stdout
    assert re.search(r"patch \(adaptive\).*5% \(2×2\) +91\.7.*4x4 +91\.7", output, re.DOTALL)
    assert list(Path("shown").glob("*_5%.png"))
    run(*EVALUATE, "--budget", "4x4", "--save-examples", "shown")
    assert not list(Path("shown").glob("*_5%.png"))
    assert run("verify", "runs", "--model", MODEL).exit_code == 0


def test_verify_never_runs_the_source_of_a_transfer(tmp_path):
    (tmp_path / "other.py").write_text("from toys import small_cnn\nopen('other ran', 'w').close()\n")
    assert "transferred from other.py:small_cnn" in run(*EVALUATE, "--source", "other.py:small_cnn").stdout
    (tmp_path / "other ran").unlink()
    assert run("verify", "runs", "--model", MODEL).exit_code == 0
    assert not (tmp_path / "other ran").exists()


def test_examples_replace_an_earlier_runs_and_nothing_else():
    run(*EVALUATE, "--save-examples", "shown")
    Path("shown/2020_12.png").touch()
    run(*EVALUATE, "--save-examples", "shown", "--limit", "2")  # both are wrong when clean
    assert pictures_in("shown") == {"0_clean.png", "1_clean.png", "2020_12.png", "sheet.png"}


@pytest.mark.parametrize("more", [["--queries", "5"], ["--queries=5"], ["--dataset", "other"]])
def test_a_second_value_for_an_option_is_refused(more):
    result = CliRunner().invoke(app, [*EVALUATE, *more])
    assert result.exit_code == 2
    assert "takes one value" in result.stderr


def test_repeated_budgets_add_up_and_a_plugins_options_do_not():
    rows = json.loads(CliRunner().invoke(app, [*EVALUATE, "--budget", "2", "--json"]).stdout)
    assert [row["budget"] for row in rows] == [1, 2, 4]
    assert "given twice" in run(*EVALUATE, "--attack", "sparse-rs:p_init=0.1,p_init=0.2").stderr


def test_the_table_prints_in_ascii():
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    assert b"beta" in subprocess.run([COMMAND, *EVALUATE], env=environment, capture_output=True, check=True).stdout


def test_the_table_has_the_papers_figures_the_region_and_the_target():
    Image.fromarray(np.arange(144).reshape(12, 12) < 72).save("half.png")
    arguments = [*EVALUATE, "--budget", "8", "--region", "half.png", "--target", "runner-up"]
    output, [row] = run(*arguments).stdout, json.loads(run(*arguments, "--json").stdout)
    assert "aimed at the runner-up class of each image, within a region of 50% of the image" in output
    assert "target reached" in output
    assert re.search(rf"{100 * row['success_rate']:.1f} +≤{row['median_pixels']:g}\n", output)


def test_the_gate_fails_only_below_the_threshold_and_prints_first():
    arguments = [*EVALUATE, "--budget", "1", "--limit", "20", "--json", "--fail-under"]
    kept = json.loads(run(*arguments, "0").stdout)[0]["n_robust"]
    assert 0 < kept < 20
    for form in ("{share}", "{percent}%", "{percent}", " {percent} % "):
        for percent, status in ((5 * kept, 0), (5 * kept + 0.1, 1)):
            result = run(*arguments, form.format(share=f"{percent / 100:.3f}", percent=percent))
            assert (result.exit_code, len(json.loads(result.stdout))) == (status, 1)
            assert result.stderr.splitlines()[-1].startswith(("Passed", "Failed")[status])
    assert run(*arguments, "1").exit_code == 1
    assert "a stronger one may fail it" in run(*arguments, "0", "--attack", "npixel-random").stderr


def test_several_models_print_one_table_and_any_of_them_fails_the_gate():
    Path("other.py").write_text("from toys import small_cnn\ndef build(): return small_cnn(1)\n")
    arguments = [*EVALUATE, "--model", "other.py:build"]
    rows = json.loads(CliRunner().invoke(app, [*arguments, "--json"]).stdout)
    assert [(row["model"], row["budget"]) for row in rows] == [
        (m, n) for m in (MODEL, "other.py:build") for n in (1, 4)
    ]
    result = CliRunner().invoke(app, [*arguments, "--table", "t.md", "--table", "t.tex", "--fail-under", "0.9"])
    assert (result.exit_code, result.stdout.count("4 pixels\n"), Path("t.tex").exists()) == (1, 1, True)
    assert re.search(
        rf"other.py:build +{100 * rows[2]['clean_acc']:.1f} .*{100 * rows[3]['attack_acc']:.1f}", result.stdout
    )
