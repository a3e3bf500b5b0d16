"""Studies: grids of training runs and evaluations, and their effects over seeds."""
