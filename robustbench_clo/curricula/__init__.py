"""Curricula: the order in which training meets its images. Each is a batch sampler for a DataLoader."""

from robustbench_clo.curricula.samplers import Curriculum, DeepCLO, Paced, Shuffled

__all__ = ["Curriculum", "DeepCLO", "Paced", "Shuffled"]
