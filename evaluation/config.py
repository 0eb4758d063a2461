"""The `evaluation` section of the config, and the other parts of a config that scoring reads."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from icfg.diffusion import Guidance, SamplerConfig
from icfg.evaluation.lineage_config import LineageConfig
from icfg.evaluation.metrics import METRICS, Kid, Precision, Recall
from icfg.models.config import EncodersConfig
from icfg.runtime.errors import require
from icfg.runtime.nested import Settings
from icfg.runtime.sections import LocalPath, ModelName, Section, choice
from icfg.storage.model_config import ModelConfig
from icfg.storage.own_protocol import is_statistics_path
from icfg.storage.weight_names import posthoc_width

# A score stands under its metric's name, beside these other keys of rows, protocols and trackers.
_RESERVED = (
    "step",
    "protocol",
    "jackknife",
    "too_few_samples",
    "metric_info",
    "loss",
    "seconds",
    "encoders",
    "network_evaluations",
    "weights_checksum",
)


@dataclass(frozen=True)
class EvaluationConfig(Section):
    """How checkpoints are scored.

    Guidance and the solver come from their own sections.

    Args:
        metrics: The scores to take. The first one decides which checkpoint is the best.
        every: Steps between scores during training. With 0, scoring is left to tools/evaluate.py.
        samples: Number of images that are generated for each score.
        final_samples: Number of images of a second, larger score of the checkpoint at train.steps, or null for none.
            A config file or flag that changes evaluation.samples resets it to null, unless it sets both.
        seed: Random seed of the prompts and the noise. It is not the run's seed, so all runs get the same draws.
            With --images, it selects the subset of evaluation.samples images.
        weights: The weights that are scored: ema, model, or a post-hoc EMA such as ema-0.07.
        batch_size: Number of prompts that each process generates at a time.
        fid_mode: clean-fid's mode. legacy_pytorch gives U-ViT's FID, and clean gives another number.
        dinov2: The model behind fd_dinov2: a timm DINOv2 by hub name or folder.
        reference: Replaces the validation images as the reference: a directory or an .npz file of images, which need no
            captions. A .safetensors file from `tools/convert.py statistics` replaces only FID's statistics.
    """

    NAME = "evaluation"

    metrics: tuple[str, ...] = choice(METRICS, ("fid", "kid", "fd_dinov2", "clip_score"))
    every: int = 50_000
    samples: int = 10_000
    seed: int = 0
    weights: str = "ema"
    batch_size: int = 100
    fid_mode: Literal["legacy_pytorch", "clean"] = "legacy_pytorch"
    dinov2: ModelName = "timm/vit_base_patch14_dinov2.lvd142m"
    reference: LocalPath | None = None
    final_samples: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        posthoc_width(self.weights)
        for name in self.metrics:
            require(name not in _RESERVED, f"a metric may not be named {name}; register it under another name")
        require(self.every >= 0 and self.seed >= 0, "evaluation.every and evaluation.seed must not be negative")
        require(2 <= self.samples <= 10**6, f"evaluation.samples must lie between 2 and 1,000,000, not {self.samples}")
        require(
            self.final_samples is None or self.samples < self.final_samples <= 10**6,
            f"evaluation.final_samples must be null, or above evaluation.samples={self.samples} and at most 1,000,000, "
            f"not {self.final_samples}",
        )
        require(0 < self.batch_size <= 10**6, "evaluation.batch_size must lie between 1 and 1,000,000")
        for name in self.metrics if self.get_statistics_path() else ():
            require(
                METRICS.entries.get(name) not in (Kid, Precision, Recall),
                f"evaluation.reference holds no features for {name}; leave {name} out of evaluation.metrics",
            )

    def get_statistics_path(self) -> Path | None:
        """Return `reference` if it is a file of imported statistics."""
        return Path(self.reference) if self.reference and is_statistics_path(Path(self.reference)) else None

    def get_reference_images_path(self) -> Path | None:
        """Return `reference` if it is a directory or an .npz file of images."""
        return Path(self.reference) if self.reference and not self.get_statistics_path() else None

    @classmethod
    def overlay(cls, lower: Mapping[str, Any], upper: Mapping[str, Any], reset: bool = False) -> Settings:
        """Merge as any section does, except that a layer which changes `samples` does not inherit `final_samples`."""
        inherited_samples = lower.get("samples", cls.samples)
        if "final_samples" in lower and upper.get("samples", inherited_samples) != inherited_samples:
            lower = {**lower, "final_samples": None}
        return super().overlay(lower, upper, reset)


@dataclass(frozen=True)
class ScoringConfig:
    """The parts of a run's config that scoring it from outside needs."""

    evaluation: EvaluationConfig
    guidance: Guidance
    sampler: SamplerConfig
    model: ModelConfig
    encoders: EncodersConfig
    data_path: str | None
    compile: bool | None
    last_step: int
    lineage: LineageConfig
