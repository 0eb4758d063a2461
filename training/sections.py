"""The `optimizer`, `ema` and `train` sections of the config."""

import math
from dataclasses import dataclass
from typing import ClassVar, Literal

from icfg.runtime.errors import require
from icfg.runtime.type_checks import check_types
from icfg.storage.weight_names import NARROWEST, WIDEST

_LARGEST = {"steps": 10**9 - 1, "batch_size": 65_536, "validation_examples": 10**6, "preview_images": 1024}


@dataclass(frozen=True)
class OptimizerConfig:
    """The optimizer.

    Its learning rate rises linearly, stays constant, and may fall linearly at the end.

    Args:
        name: With muon, Muon trains the matrices that the backbone names, and AdamW trains the rest.
        lr: Learning rate after the warm-up.
        betas: Decay rates of Adam's two moments.
        weight_decay: Weight decay of all parameters.
        warmup_steps: Number of steps over which the learning rate rises.
        decay_steps: Number of steps at the end of the run over which the learning rate falls to zero.
        clip_norm: Largest norm of the gradient, or null for no clipping.
    """

    name: Literal["adamw", "muon"] = "adamw"
    lr: float = 2e-4
    betas: tuple[float, float] = (0.9, 0.9)
    weight_decay: float = 0.03
    warmup_steps: int = 5000
    clip_norm: float | None = None
    decay_steps: int = 0

    HARMLESS: ClassVar = ("decay_steps",)  # It may change until the decay begins, which `Recipes` checks.

    def __post_init__(self) -> None:
        check_types(self, "optimizer")
        require(0 < self.lr < math.inf, f"optimizer.lr must be a positive number, not {self.lr}")
        require(all(0 <= beta < 1 for beta in self.betas), "optimizer.betas must lie in [0, 1)")
        require(0 <= self.weight_decay < math.inf, "optimizer.weight_decay must not be negative")
        require(self.warmup_steps >= 0, "optimizer.warmup_steps must not be negative")
        require(self.decay_steps >= 0, "optimizer.decay_steps must not be negative")
        require(self.clip_norm is None or self.clip_norm > 0, "optimizer.clip_norm must be positive or null")

    def lr_at(self, step: int, last_step: int) -> float:
        warmup = min(1.0, step / max(1, self.warmup_steps))
        decay = min(1.0, max(0, last_step - step) / self.decay_steps) if self.decay_steps else 1.0
        return self.lr * warmup * decay


@dataclass(frozen=True)
class EmaConfig:
    """The moving average of the weights.

    Args:
        rate: Decay rate: the share of the average that each step keeps.
        warmup: Hold the rate below (1 + step) / (10 + step), so that early averages are of use.
        widths: The widths of further averages, from which an EMA of another width can be made after training.
            [0.05, 0.1] serves well. Each takes one more copy of the weights, in memory and in every checkpoint.
    """

    rate: float = 0.9999
    warmup: bool = True
    widths: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        check_types(self, "ema")
        require(0 <= self.rate < 1, f"ema.rate must lie in [0, 1), not {self.rate}")
        require(
            all(NARROWEST <= width <= WIDEST for width in self.widths) and len({*self.widths}) == len(self.widths),
            f"ema.widths must differ from each other, and lie between {NARROWEST} and {WIDEST}",
        )

    def rate_at(self, step: int) -> float:
        return min(self.rate, (1 + step) / (10 + step)) if self.warmup else self.rate

    def preferred(self, step: int) -> str:
        """Return the weights to sample from: the raw ones while over 1% of the average is its initial value."""
        return "ema" if self.warmup or self.rate**step <= 0.01 else "model"


@dataclass(frozen=True)
class TrainConfig:
    """The training loop.

    A period of 0 steps means never, except that the last step is always logged and saved.

    Args:
        steps: Number of steps in the run.
        batch_size: Number of examples in a step, over all processes.
        accumulate: Number of micro-batches into which each process cuts its part of a step, to save memory. With null,
            it is as many as it takes to fit the GPU beside scoring, and one on a CPU.
        activation_checkpointing: Recompute each block in the backward pass, to save memory.
        precision: auto is bf16 on CUDA, fp16 on GPUs without bf16, and fp32 on the CPU. The weights are always fp32.
        log_every: Steps between rows of metrics.jsonl.
        validate_every: Steps between held-out losses.
        validation_examples: Number of fixed draws from the validation split behind each held-out loss.
        preview_every: Steps between preview grids.
        preview_images: Number of validation prompts in a preview grid.
        save_every: Steps between permanent checkpoints, which are kept and scored.
        save_minutes: Longest time between two checkpoints of any kind.
        keep: Number of permanent checkpoints to keep besides the best and the unscored ones, or null for all.
        trackers: Experiment trackers that get the metrics too.
    """

    steps: int = 800_000
    batch_size: int = 256
    accumulate: int | None = None
    activation_checkpointing: bool = False
    precision: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    log_every: int = 100
    validate_every: int = 5000
    validation_examples: int = 2048
    preview_every: int = 5000
    preview_images: int = 12
    save_every: int = 50_000
    save_minutes: float = 9.0
    keep: int | None = None
    trackers: tuple[Literal["tensorboard", "wandb"], ...] = ("tensorboard",)

    HARMLESS: ClassVar = (
        *("steps", "accumulate", "activation_checkpointing", "precision", "log_every", "validate_every"),
        *("validation_examples", "preview_every", "preview_images", "save_every", "save_minutes", "keep", "trackers"),
    )

    def __post_init__(self) -> None:
        check_types(self, "train")
        for name, largest in _LARGEST.items():
            require(0 < getattr(self, name) <= largest, f"train.{name} must lie between 1 and {largest:,}")
        require(0 < self.save_minutes < 10**9, "train.save_minutes must be above 0 and below a billion")
        for name in ("log_every", "validate_every", "preview_every", "save_every"):
            require(getattr(self, name) >= 0, f"train.{name} must not be negative")
        for name in ("accumulate", "keep"):
            require(getattr(self, name) is None or getattr(self, name) > 0, f"train.{name} must be at least 1, or null")
