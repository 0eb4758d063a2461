"""Seeding torch's global generators, from which dropout and the initialisation of weights draw."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_torch(device: torch.device, *numbers: int) -> None:
    """Make the next draws on the CPU and on `device` a function of `numbers`. The host does not wait for the GPU."""
    seed = int(np.random.SeedSequence(numbers).generate_state(1)[0])
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the CPU's generator for the block, and put its state back afterwards."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield
