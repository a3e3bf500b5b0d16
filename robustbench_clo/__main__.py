"""Runs the command line as a module, which `torchrun -m robustbench_clo` needs."""

from robustbench_clo.cli import main

main()
