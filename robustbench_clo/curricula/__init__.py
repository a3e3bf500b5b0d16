"""Curricula set the order in which a network sees its training images. Each is a DataLoader's batch sampler."""

from robustbench_clo.curricula.samplers import Curriculum, DeepCLO, Paced, Shuffled

__all__ = ["Curriculum", "DeepCLO", "Paced", "Shuffled"]
