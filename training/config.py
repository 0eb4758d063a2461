"""The config that gathers every component's section. A component is handed its own section, and never the whole."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from icfg.datasets.config import DataConfig
from icfg.diffusion import Guidance, PolicyConfig, SamplerConfig
from icfg.evaluation.config import EvaluationConfig, ScoringConfig
from icfg.evaluation.lineage_config import LineageConfig
from icfg.models.config import EncodersConfig
from icfg.models.latent_normalization import UVIT_LATENT_SCALE
from icfg.models.registry import BACKBONES, TEXT_ENCODERS
from icfg.runtime.errors import is_first_process, require
from icfg.runtime.nested import differences, flattened, merged
from icfg.runtime.sections import LocalPath, ModelName, stored_form, updated
from icfg.runtime.type_checks import check_types
from icfg.storage.model_config import ModelConfig
from icfg.storage.run import Run
from icfg.storage.search import check_weights, find_weights
from icfg.storage.weight_names import posthoc_width, validate_earlier_weights
from icfg.training.loss_config import LossConfig
from icfg.training.sections import EmaConfig, OptimizerConfig, TrainConfig


@dataclass(frozen=True)
class Config:
    """All the settings of a training run.

    Args:
        run_dir: The folder of the run. If the run exists, training resumes.
        seed: Random seed of the initial weights and of every draw in training.
        init_from: A run, checkpoint or export whose weights a new run starts from.
        branch_from: A run or checkpoint whose weights, optimizer, EMA and data position a new run goes on from. As a
            flag, it also brings that run's settings, which --config and the other flags then change.
        compile: Use torch.compile, in training with CUDA graphs. With null, it is used on CUDA only.
    """

    run_dir: LocalPath = "runs/uvit"
    seed: int = 0
    init_from: ModelName | None = None
    branch_from: LocalPath | None = None
    compile: bool | None = None
    data: DataConfig = field(default_factory=DataConfig)
    encoders: EncodersConfig = field(default_factory=EncodersConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    policy: PolicyConfig = field(default_factory=PolicyConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    ema: EmaConfig = field(default_factory=EmaConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    evaluation: EvaluationConfig = field(default_factory=EvaluationConfig)
    guidance: Guidance = field(default_factory=Guidance)
    sampler: SamplerConfig = field(default_factory=SamplerConfig)
    lineage: LineageConfig = field(default_factory=LineageConfig)

    # These may change when a run resumes. Every other setting, in any section, is part of the run's recipe.
    HARMLESS: ClassVar = ("run_dir", "compile", "evaluation", "guidance", "sampler", "lineage")

    def __post_init__(self) -> None:
        check_types(self)
        require(0 <= self.seed < 2**32, f"seed must lie between 0 and 2³² − 1, not {self.seed}")
        validate_earlier_weights(self.guidance)
        require(self.run_dir, "run_dir must not be empty")
        require(self.init_from is None or self.branch_from is None, "give init_from or branch_from, and not both")
        if text_encoder := TEXT_ENCODERS.entries.get(self.encoders.text):
            limit = text_encoder.max_tokens
            require(self.model.text_tokens <= limit, f"model.text_tokens must lie between 3 and {limit}")

    def scoring(self) -> ScoringConfig:
        return ScoringConfig(
            evaluation=self.evaluation,
            guidance=self.guidance,
            sampler=self.sampler,
            model=self.model,
            encoders=self.encoders,
            data_path=self.data.path,
            compile=self.compile,
            last_step=self.train.steps,
            lineage=self.lineage,
        )

    def with_implied_settings(self) -> "Config":
        """Take over the settings that a pretrained backbone dictates, and refuse any that contradict them."""
        if self.model.backbone not in BACKBONES.entries:
            return self
        backbone = self.model.backbone_config
        implied = backbone.implied_settings()
        if backbone.own_autoencoder():
            implied = merged({"encoders": {"text": EncodersConfig.text}}, implied)
        settings = stored_form(self)
        given, defaults = flattened(settings), flattened(stored_form(Config()))
        for name, value in flattened(implied).items():
            has_moved = value == backbone.own_autoencoder() and Path(given[name]).name == Path(value).name
            # The Table 4 configs state this scale for their own autoencoder.
            is_uvit_scale = name == "encoders.latent_scale" and given[name] == UVIT_LATENT_SCALE
            require(
                given[name] in (value, defaults[name]) or has_moved or is_uvit_scale,
                f"{name} is {value} with this {self.model.backbone} backbone, not {given[name]}; "
                "leave it out of the config, and prepare the data with the same backbone",
            )
        changes = differences(settings, merged(settings, implied))
        if changes and is_first_process():
            print(f"the {self.model.backbone} backbone decides {'; '.join(changes)}")
        return updated(self, implied)

    def with_own_source(self) -> "Config":
        """Choose the source that a run without `data.path` prepares for itself."""
        source = self.data.source or self.encoders.clip_model.default_source
        require(source, "data.path is not set; give the folder that tools/prepare.py wrote")
        return updated(self, {"data": {"source": source}})

    def require_averages(self) -> None:
        """Refuse to score a post-hoc EMA of a run that will not store the averages for it."""
        names = {
            "evaluation.weights": self.evaluation.weights,
            "guidance.earlier_weights": self.guidance.earlier_weights,
        }
        for setting, weights in names.items():
            require(
                self.ema.widths or not (weights and posthoc_width(weights)), f"{setting} {weights} needs ema.widths"
            )

    def require_inputs(self) -> None:
        """Refuse a config whose data, checkpoints or initial weights are not there. This needs no torch."""
        from icfg.datasets.manifest import Dataset  # It imports NumPy, which --help does without.

        run = Run(Path(self.run_dir))
        run.require_checkpoints_in_place()
        if self.data.path is None:
            self.with_own_source()
        else:
            moved = run.steps() and not Path(self.data.path).exists()
            require(not moved, f"the data of {run.folder} is not at {self.data.path}; say where it is with --data.path")
            Dataset(Path(self.data.path)).require_training_images()
        if self.init_from is not None and not run.steps():  # A run that has begun does without them.
            check_weights(self.init_from)
        if self.branch_from is not None and not run.steps():
            find_weights(self.branch_from)
