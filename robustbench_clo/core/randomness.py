"""Draws random numbers, and seeds and inspects the global generators, which random models and other libraries use."""

import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed Python, numpy and torch inside the block, and restore their generators' states afterwards."""
    gpus = [torch.cuda.current_device() if device.index is None else device.index] if device.type == "cuda" else []
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(gpus, device_type="cuda"):
            random.seed(seed)
            np.random.seed(seed % 2**32)
            for generator in (torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in gpus)):
                generator.manual_seed(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def uniform(generator: torch.Generator, *shape: int) -> Tensor:
    """Draw values in [0, 1) on the generator's device."""
    return torch.rand(shape, generator=generator, device=generator.device)


def integers(generator: torch.Generator, *shape: int, low: int = 0, high: int) -> Tensor:
    """Draw integers from `low` to `high - 1` on the generator's device."""
    return torch.randint(low, high, shape, generator=generator, device=generator.device)


def weighted(generator: torch.Generator, weights: Tensor, count: int) -> Tensor:
    """Draw `count` indices, with replacement, for each row of weights.

    On a GPU `multinomial` sums a long row in no fixed order, so the CPU draws, with a seed from the generator.
    """
    if generator.device.type != "cpu":
        generator = torch.Generator().manual_seed(int(integers(generator, high=2**62)))
    return torch.multinomial(weights.cpu(), count, True, generator=generator).to(weights.device)


def fresh_seed() -> int:
    """Draw a seed from torch's global generator."""
    return int(torch.randint(2**62, ()))


def generator_states(device: torch.device) -> bytes:
    """Serialise the global generators' states, which change whenever Python, numpy or torch draws a number."""
    return host_states() + (torch.cuda.get_rng_state(device).numpy().tobytes() if device.type == "cuda" else b"")


def host_states() -> bytes:
    """Serialise the states of the global generators on the CPU alone."""
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()))
