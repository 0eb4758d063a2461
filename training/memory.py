"""Fitting training into memory. The step's needs on a GPU are measured on one example and on two."""

import math
import os
from collections.abc import Callable

import torch

from icfg.datasets.loader import Batch
from icfg.runtime import processes
from icfg.runtime.errors import require
from icfg.training.step import TrainStep

USABLE_SHARE = 0.9  # The rest is for fragmentation, and for what CUDA allocates outside torch.
# These copies come after the measurement: Adam's two moments, a gradient, the step's sum of them, and temporaries.
WEIGHT_COPIES = 5


def require_host_memory(parameters: int) -> None:
    """Refuse a network whose state cannot fit this machine. The kernel would end the job without a word, and late."""
    # Host memory holds at least three copies of the weights while a checkpoint is written, and five more on a CPU.
    copies = 3 if processes.join().device.type == "cuda" else 8
    needed, present = 4 * copies * parameters, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    require(
        needed <= present,
        f"training {parameters / 1e6:,.0f} million parameters takes over {needed / 2**30:,.0f} GiB of host memory, "
        f"and this machine has {present / 2**30:,.0f} GiB; lower model.width or model.depth",
    )


def reserved_by(work: Callable[[], object], device: torch.device) -> int:
    """Measure the bytes that `work` takes from the GPU at its peak, and gives back afterwards."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    work()
    torch.cuda.empty_cache()
    return torch.cuda.max_memory_reserved(device) - torch.cuda.memory_reserved(device)


def micro_batches_that_fit(train_step: TrainStep, two_examples: Batch, examples: int, room: int) -> int:
    """Return the number of micro-batches that a step of `examples` needs, so that `room` bytes stay free.

    The room must stay free between steps too, because CUDA graphs never give their memory back. The uncompiled network
    is measured: that takes no compilation, and it needs more memory than the compiled one.
    """
    if examples == 1:
        return 1
    device = train_step.device

    def peak(count: int) -> int:
        before = torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        train_step.add_plain_gradient(1, two_examples.rows(range(count)))
        return torch.cuda.max_memory_allocated(device) - before

    peak(1)  # The first call allocates the gradients and the libraries' workspaces.
    one, two = peak(1), peak(2)
    train_step.objective.zero_grad()
    torch.cuda.empty_cache()

    weights = sum(weight.nbytes for weight in train_step.weights)
    spare = USABLE_SHARE * _free_bytes(device) - room - WEIGHT_COPIES * weights - one
    return even_micro_batches(examples, largest=1 + int(max(0, spare) // max(1, two - one)))


def even_micro_batches(examples: int, largest: int) -> int:
    """Count micro-batches of at most `largest` examples. Equal ones are preferred, as each size is compiled anew."""
    fewest = math.ceil(examples / largest)
    return next((count for count in range(fewest, 2 * fewest) if examples % count == 0), fewest)


def _free_bytes(device: torch.device) -> float:
    """Return what other programs have left of the GPU, within the share that this process may take."""
    free, total = torch.cuda.mem_get_info(device)
    allowed = total * torch.cuda.get_per_process_memory_fraction(device.index)
    return min(free, allowed - torch.cuda.memory_reserved(device))
