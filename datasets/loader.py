"""Training batches. Example number n of a run is a function of the seed and n, and of nothing else."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from icfg.datasets.arrays import Arrays
from icfg.datasets.mirroring import survives_mirroring
from icfg.datasets.shards import Record, Split
from icfg.runtime.texts import fit_tokens

_ORDER, _EXAMPLE = 1, 2  # These label two independent random streams of one seed.

TokenIds = Callable[[str, int], list[int]]  # From a caption and a length to exactly that many token ids.


class Batch(NamedTuple):
    """Some examples, with all the random draws that their training step needs."""

    moments: Tensor  # (b, 2c, h, w), float16: the mean and the log-variance of each latent.
    text: Tensor  # (b, text tokens) token ids or, from the text cache, their (b, text tokens, width) states.
    r: Tensor  # (b,): the similarity of the image and the drawn caption.
    drop: Tensor  # (b,), uniform in [0, 1). The caption is dropped if this is below p_uncond.
    time: Tensor  # (b,), uniform in [0, 1). The process turns it into a time.
    noise: Tensor  # (b, 2, c, h, w): one draw for the latent, and one for the diffusion.
    features: dict[str, Tensor]  # The per-image features by name, each (b, ...) in float16.

    def to(self, device: torch.device) -> "Batch":
        return self._map(lambda tensor: tensor.to(device, non_blocking=True))

    def rows(self, rows: range) -> "Batch":
        return self._map(lambda tensor: tensor[rows.start : rows.stop])

    def _map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        features = {name: function(tensor) for name, tensor in self.features.items()}
        return Batch(*map(function, self[:-1]), features)  # type: ignore[call-arg, arg-type]


class Mirrored(NamedTuple):
    """The stored arrays of the mirrored images."""

    moments: Arrays
    features: Mapping[str, Arrays]


class Examples:
    """An endless sequence that holds every image of a split once an epoch, each time with a random caption.

    The text comes from `text_cache` if there is one, or else from `token_ids`, or else from the shards' own CLIP ids.
    With `mirrored`, half of the examples whose caption allows it show the mirrored image.
    """

    def __init__(
        self,
        split: Split,
        seed: int,
        text_cache: Arrays | None = None,
        token_ids: TokenIds | None = None,
        features: Mapping[str, Arrays] | None = None,
        mirrored: Mirrored | None = None,
    ) -> None:
        self.split, self.seed, self._mirrored = split, seed, mirrored
        self._text_cache, self._token_ids, self._features = text_cache, token_ids, features or {}
        size = len(split)
        self._order = lru_cache(2)(lambda epoch: np.random.default_rng([seed, _ORDER, epoch]).permutation(size))

    def _position(self, number: int) -> int:
        epoch, place = divmod(number, len(self.split))
        return self._order(epoch)[place]

    def draw(self, number: int) -> tuple[Record, int, np.random.Generator]:
        """Return an example's record, the index of its caption, and the generator of its other draws."""
        record = self.split[self._position(number)]
        rng = np.random.Generator(np.random.SFC64([self.seed, _EXAMPLE, number]))
        return record, int(rng.random() * len(record.captions)), rng

    def caption(self, number: int) -> str:
        record, index, _ = self.draw(number)
        return record.captions[index]

    def batch(self, numbers: range, text_tokens: int, pin: bool = False) -> Batch:
        draws = [self.draw(number) for number in numbers]
        first_record = draws[0][0]
        batch = self._empty_batch(len(draws), first_record.moments.shape, text_tokens, pin)
        moments, text, r, drop, time, noise = (tensor.numpy() for tensor in batch[:-1])
        for row, (record, index, rng) in enumerate(draws):
            position = self._position(numbers[row])
            moments[row], r[row] = record.moments, record.r[index]
            if self._text_cache:
                text[row] = self._text_cache.read(position, index)
            elif self._token_ids:
                text[row] = self._token_ids(record.captions[index], text_tokens)
            else:
                text[row] = fit_tokens(record.tokens[index], text_tokens)
            drop[row], time[row] = rng.random(2, dtype=np.float32)
            rng.standard_normal(dtype=np.float32, out=noise[row])
            features = self._features
            # This draw comes last, so that flips change none of the others.
            if self._mirrored and rng.random() < 0.5 and survives_mirroring(record.captions[index]):
                moments[row], features = self._mirrored.moments.read(position), self._mirrored.features
            for name, arrays in features.items():
                batch.features[name].numpy()[row] = arrays.read(position)
        return batch

    def _empty_batch(self, size: int, moments_shape: tuple[int, ...], text_tokens: int, pin: bool) -> Batch:
        def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.empty(size, *shape, dtype=dtype, pin_memory=pin)

        channels, *sides = moments_shape
        cache = self._text_cache
        return Batch(
            moments=empty(channels, *sides, dtype=torch.float16),
            text=empty(*cache.shape, dtype=torch.float16) if cache else empty(text_tokens, dtype=torch.int64),
            r=empty(),
            drop=empty(),
            time=empty(),
            noise=empty(2, channels // 2, *sides),
            features={name: empty(*arrays.shape, dtype=torch.float16) for name, arrays in self._features.items()},
        )


def part(numbers: range, index: int, parts: int) -> range:
    """Return one of `parts` consecutive pieces, whose sizes differ by one at most."""
    return numbers[len(numbers) * index // parts : len(numbers) * (index + 1) // parts]


def batches(count: int, size: int) -> list[range]:
    return [range(start, min(start + size, count)) for start in range(0, count, size)]
