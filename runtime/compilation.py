"""torch.compile and CUDA graphs."""

import os
import shutil
import sysconfig
import threading
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

from icfg.runtime.errors import require


def compiles(setting: bool | None, device: torch.device) -> bool:
    """Decide whether to compile. If the setting is None, compile on the GPUs that Triton supports."""
    if setting is None:
        setting = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (7, 5)
    if setting and device.type == "cuda":
        compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")  # Triton looks in these places.
        require(
            compiler and Path(sysconfig.get_path("include"), "Python.h").is_file(),
            "compiling needs gcc or clang and Python's headers; install them, or run slower with --compile false",
        )
    elif setting:
        compiler = shutil.which(os.environ.get("CXX", "g++"))  # Inductor looks in these places.
        require(compiler, "compiling for the CPU needs g++; install it, or run with --compile false")
    return setting


def cuda_graphed(network: nn.Module, rows: int) -> Callable[..., Tensor]:
    """Wrap `network`, so that batches of up to `rows` are replayed as a CUDA graph.

    Launching kernels takes most of the time of such small batches. A capture costs two evaluations and needs no
    compiler. The graph reads the weights from their own memory, so they may change in place.
    """
    graphs: dict[object, tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor]] = {}
    in_use = threading.Lock()  # Callers share a graph's inputs and output.

    def capture(inputs: list[Tensor]) -> tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor]:
        graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            network(*inputs)  # Libraries set themselves up at the first call, which cannot be captured.
        with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
            return graph, inputs, network(*inputs)

    def call(*inputs: Tensor) -> Tensor:
        if not inputs[0].is_cuda or len(inputs[0]) > rows:
            return network(*inputs)
        modes = torch.is_autocast_enabled("cuda"), torch.is_inference_mode_enabled()
        key = (*modes, *(tensor.shape for tensor in inputs), *(weight.data_ptr() for weight in network.parameters()))
        with in_use, torch.cuda.device(inputs[0].device):
            if key not in graphs:
                graphs[key] = capture([tensor.clone() for tensor in inputs])
            graph, slots, output = graphs[key]
            for slot, tensor in zip(slots, inputs, strict=True):
                slot.copy_(tensor)
            graph.replay()
            return output.clone()

    return call


def compiled_for(function: Callable[..., Tensor], batch_size: int) -> Callable[..., Tensor]:
    """Compile `function` for whole batches. A short last batch runs uncompiled, which is quicker than recompiling."""
    compiled = torch.compile(function, dynamic=False)

    def call(batch: Tensor, *others: Tensor) -> Tensor:
        is_whole = len(batch) % batch_size == 0
        return compiled(batch, *others) if is_whole else function(batch, *others)

    return call
