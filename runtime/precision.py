"""The precision in which the networks run."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn


def training_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Resolve `train.precision`. `auto` is bf16 on GPUs that have it, fp16 on the others, and fp32 on the CPU."""
    if precision == "auto" and device.type == "cuda":
        precision = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision, torch.float32)


def is_half(device: torch.device, precision: str = "auto") -> bool:
    """Tell whether frozen networks run in fp16 under this setting."""
    return precision == "fp16" or (precision == "auto" and device.type == "cuda")


def inference_precision(device: torch.device, precision: str = "auto") -> torch.autocast:
    return torch.autocast(device.type, torch.float16, enabled=is_half(device, precision), cache_enabled=False)


@contextmanager
def without_tf32() -> Iterator[None]:
    """Compute float32 products and convolutions in full precision, then put torch's settings back exactly.

    A specific setting inherits from the more general ones, and assigning to it ends that. So the general ones go first,
    and a specific one is assigned to only if it does not follow. `torch.backends.cudnn.flags` cannot be used: it raises
    once the caller has set `fp32_precision`.
    """
    backends: Any = torch.backends
    matmul, callers = backends.cuda.matmul, backends.cuda.matmul.fp32_precision
    try:
        with ExitStack() as restore:
            for setting in (backends, backends.cudnn, backends.cudnn.conv, matmul):
                if setting.fp32_precision != "ieee":
                    restore.callback(setattr, setting, "fp32_precision", setting.fp32_precision)
                    setting.fp32_precision = "ieee"
            yield
    finally:
        # torch.compile copies the inherited precision into the matmul setting. "none" makes it inherit again.
        if matmul.fp32_precision != callers:
            matmul.fp32_precision = "none"


class HalvedWeights:
    """Keeps frozen weights in fp16, so that autocast need not cast them at every call."""

    def __init__(self, weights: Iterable[nn.Parameter]) -> None:
        self._originals = [(weight, weight.data) for weight in weights]  # They stay in host memory.
        for weight, original in self._originals:
            weight.data = original.half()

    def restore(self) -> None:
        """Go back to the float32 values for good. Autocast to fp16 gives the same results from those."""
        while self._originals:
            weight, original = self._originals.pop()
            weight.data = original.to(weight.device)
