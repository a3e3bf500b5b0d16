"""For `torchrun -m robustbench_clo`."""

from robustbench_clo.cli import app

app(prog_name="clo-bench")
