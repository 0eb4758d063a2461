"""Measures the loader's start-up time, memory and rate on synthetic shards of any size."""

import math
import resource
import shutil
import time
from pathlib import Path

import numpy as np

from icfg.datasets.loader import Examples, batches
from icfg.datasets.manifest import verify_prepared
from icfg.datasets.prefetch import prefetch
from icfg.datasets.shards import Record, Split, index_name, write_shard
from icfg.experiments.benchmarks.measure import timed
from icfg.training.job import LOADER_THREADS

SHARD_IMAGES = 2048
MOMENTS_SHAPE = (8, 32, 32)
BATCH_SIZE = 256
CONTEXT_LENGTH = 77
TIMED_IMAGES = 51_200


def time_loader(folder: Path, images: int) -> str:
    """Measure the loader on at least `images` images, and describe the result. Writes 19 KB per image to `folder`."""
    shards, checksums = _write_synthetic_shards(folder, images)

    peak_kib_before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    start = time.perf_counter()
    verify_prepared(folder, checksums)
    examples = Examples(Split(shards, MOMENTS_SHAPE), seed=0)
    examples.batch(range(BATCH_SIZE), CONTEXT_LENGTH)
    start_up = time.perf_counter() - start

    index_batches = batches(TIMED_IMAGES, BATCH_SIZE)
    stream = prefetch(lambda indices: examples.batch(indices, CONTEXT_LENGTH), index_batches, LOADER_THREADS, ahead=4)
    rate = TIMED_IMAGES / timed(lambda: sum(1 for _ in stream))
    extra_mib = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak_kib_before) / 1024
    return (
        f"{len(examples.split):,} images: start-up {start_up:.1f} s, {extra_mib:.0f} MiB more memory, "
        f"{rate:,.0f} images/s"
    )


def _write_synthetic_shards(folder: Path, images: int) -> tuple[list[Path], dict[str, str]]:
    """Write copies of one shard of COCO-like records. Return their paths, and the checksums by file name."""
    record = Record(
        name="train2014/000000.jpg",
        captions=["a man riding a red bicycle down a wide city street"] * 5,
        tokens=[list(range(1000, 1014))] * 5,
        r=[0.2561234] * 5,
        moments=np.random.default_rng(0).standard_normal(MOMENTS_SHAPE),
    )
    original_checksums = write_shard(folder / "first.tar", [record] * SHARD_IMAGES)
    shards = [folder / f"{number}.tar" for number in range(math.ceil(images / SHARD_IMAGES))]
    checksums = {}
    for shard in shards:
        for original, copy in zip(original_checksums, (shard.name, index_name(shard.name)), strict=True):
            shutil.copy(folder / original, folder / copy)
            checksums[copy] = original_checksums[original]
    return shards, checksums
