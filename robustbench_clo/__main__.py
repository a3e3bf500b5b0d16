"""For `torchrun -m robustbench_clo`."""

from robustbench_clo.cli import main

main()
