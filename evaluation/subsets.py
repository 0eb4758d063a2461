"""Seeded subsets of images."""

import hashlib
import heapq
from collections.abc import Sequence
from typing import TypeVar

T = TypeVar("T")


def select_subset(population: Sequence[T], count: int, seed: int) -> list[T]:
    """Return a uniform sample of `count` elements without replacement, in the population's order.

    Indices are ranked by a hash, because the streams of random generators may change between library versions. With
    one seed, a smaller subset is contained in a larger one.
    """

    def hash_index(index: int) -> bytes:
        return hashlib.sha256(f"{seed} {index}".encode()).digest()

    return [population[index] for index in sorted(heapq.nsmallest(count, range(len(population)), key=hash_index))]
