"""What training and a dry run share: the networks, the step, its batches, and a rehearsal of scoring."""

import math
from collections.abc import Generator
from contextlib import nullcontext

import torch
from accelerate import Accelerator

from icfg.datasets.arrays import ArrayFolder
from icfg.datasets.loader import Batch, Examples, part
from icfg.datasets.prefetch import prefetch
from icfg.evaluation.evaluator import Evaluator
from icfg.evaluation.overlap import OverlapCheck
from icfg.models.backbone import clone_trainable
from icfg.runtime import processes
from icfg.runtime.compilation import compiles
from icfg.runtime.errors import UserError, require
from icfg.runtime.plugin_code import code_digests
from icfg.runtime.sections import require_registered
from icfg.storage.lineage import Lineage, add_dataset, embed_signatures, read_lineage
from icfg.storage.locate import Loaded, all_ranks_load_weights
from icfg.storage.metadata import CheckpointMetadata
from icfg.training import memory
from icfg.training.config import Config
from icfg.training.examples import ExampleMaker
from icfg.training.initial import initial_pipeline, verify_lineage
from icfg.training.objective import Objective
from icfg.training.preparation import TrainingData
from icfg.training.recipe import Recipe, Recipes, examples_before, origin_of
from icfg.training.step import TrainStep
from icfg.training.validation import Validator

LOADER_THREADS = 2
SETTLING_STEPS = 3  # These first steps compile, capture CUDA graphs and allocate the optimizer's state.
COUNTED_CAPTIONS = 1000  # From so many, the share of cut captions is estimated for a tokenizer that is not CLIP's.


def settle(config: Config) -> Config:
    """Complete the config from a pretrained backbone, and refuse one that cannot train. Every rank must call this."""

    def check() -> Config:
        require_registered(*vars(config).values())
        require(
            config.guidance.earlier_step is None,
            "guidance.earlier_step is for a finished run; give it to sample.py, tools/evaluate.py or tools/sweep.py",
        )
        config.require_averages()
        require(
            config.optimizer.decay_steps <= config.train.steps,
            f"optimizer.decay_steps is {config.optimizer.decay_steps:,}, which is more than train.steps; lower it too",
        )
        memory.require_host_memory(config.model.backbone_config.estimated_parameters())
        return config.with_implied_settings()

    return processes.all_ranks_run(check)


class Job:
    """A config at step 0, ready to take steps. It writes nothing. Every rank must call each of its methods."""

    def __init__(
        self, config: Config, accelerator: Accelerator, data: TrainingData, begun: CheckpointMetadata | None = None
    ) -> None:
        """`begun` describes the newest checkpoint of a run that has begun. Such a run does without `init_from`."""
        self.config, self.accelerator, self._data = config, accelerator, data
        self.device, self.on_gpu = accelerator.device, accelerator.device.type == "cuda"
        self.scoring_seconds = 0.0  # For each image of the last trial batch.
        needs_weights = config.init_from is not None and begun is None
        with all_ranks_load_weights(str(config.init_from)) if needs_weights else nullcontext() as given:
            processes.all_ranks_run(lambda: self._build(given, begun))
        self._first_step = begun.step + 1 if begun else 1
        example = self._load(self._numbers(self._first_step)[:2]).to(self.device)
        self.train_step.prepare(compiles(config.compile, self.device), example)

    def _build(self, given: Loaded | None, begun: CheckpointMetadata | None) -> None:
        """Make everything that needs no other process."""
        config, dataset = self.config, self._data.dataset
        overlap_check = OverlapCheck(dataset, config.lineage)
        origins: Recipe = {}
        if begun is not None:
            origins = begun.recipe
        elif given is not None:
            origins = {"init_from": origin_of(str(config.init_from), given)}
        metadata = CheckpointMetadata(
            model=config.model,
            encoders=config.encoders,
            resolution=config.data.resolution,
            guidance=config.guidance,
            default_v=begun.default_v if begun else config.policy.rule.default_v,
            sampler=config.sampler,
            recipe=Recipes(config, self._data).current(origins),
            plugin_code=code_digests(config.model, config.encoders, config.policy, config.loss),
            training_sets=self._build_lineage(overlap_check, given, begun),
        )
        if begun is not None:
            begun.warn_of_edited_plugins(config.model, config.encoders, config.policy, config.loss)
        self.pipeline = pipeline = initial_pipeline(metadata, dataset, config.seed, given, begun)
        if config.train.precision == "fp32":
            pipeline.halved_weights.restore()

        self.evaluator = None
        if config.evaluation.every and config.evaluation.metrics:
            if compiles(config.compile, self.device):
                pipeline.compile(config.evaluation.batch_size)
            self.evaluator = Evaluator(config.evaluation, pipeline, dataset, overlap_check)

        backbone = clone_trainable(pipeline.network)  # Previews and scores load their weights into the pipeline's.
        feature_shapes = {name: arrays.shape for name, arrays in self._data.features.items()}
        objective = Objective(backbone, pipeline.process, config.loss, feature_shapes, config.seed)
        maker = ExampleMaker(pipeline, config.policy, dataset.manifest.r_mean)
        self.train_step = TrainStep(
            objective, maker, self.accelerator, config.train, config.optimizer, config.ema, config.seed
        )
        self._open_examples()

    def _build_lineage(self, check: OverlapCheck, given: Loaded | None, begun: CheckpointMetadata | None) -> Lineage:
        """Verify the training sets that the run inherits, and return them with its own."""
        config, lineage = self.config, Lineage()
        if given is not None:
            name = str(config.init_from)
            lineage = verify_lineage(config, check, read_lineage(given.checkpoint, name), name)
        elif begun is not None:
            lineage = verify_lineage(config, check, begun.training_sets or (), config.run_dir)
        check.report_exemptions(lineage)
        lineage = add_dataset(lineage, self._data.dataset)
        # Only the main process writes checkpoints.
        return embed_signatures(lineage, config.lineage.data_paths) if self.accelerator.is_main_process else lineage

    def _open_examples(self) -> None:
        config, dataset, encoder = self.config, self._data.dataset, self.pipeline.text_encoder
        self._reads_shards_tokens = encoder.states_key == dataset.manifest.fingerprints["clip"]
        token_ids = None if self._reads_shards_tokens else encoder.token_ids
        cache = ArrayFolder.of_text_states(dataset, config.model.text_tokens, encoder.states_key).open()
        if cache is not None:
            if self.accelerator.is_local_main_process:
                cache.verify()
            processes.say(f"reading text states from {cache.folder}")
        features, mirrored = self._data.features, self._data.mirrored
        self._examples = Examples(dataset.split("train"), config.seed, cache, token_ids, features, mirrored)
        held_out = Examples(dataset.split("val"), config.evaluation.seed, token_ids=token_ids)
        self.validator = Validator(config.train, held_out, self.train_step, self.pipeline)

    def announce(self, opening: str) -> None:
        """Say what is trained and where, and how many captions are too long."""
        step, tokens = self.train_step, self.config.model.text_tokens
        device = torch.cuda.get_device_name(self.device) if self.on_gpu else "cpu"
        size, dtype = sum(weight.numel() for weight in step.weights), str(step.dtype).removeprefix("torch.")
        where = f"{self.accelerator.num_processes} × {device}, {dtype}{', compiled' if step.compiled else ''}"
        model, terms = self.config.model, " + ".join(self.config.loss.terms)
        processes.say(f"{opening}: policy {self.config.policy.name}, {size:,} parameters, {where}")
        processes.say(f"backbone {model.backbone}, prediction {model.prediction}, loss {terms}")
        if self._reads_shards_tokens:
            if cut := self._data.dataset.manifest.splits["train"].longer_than(tokens):
                processes.say(f"{cut:,} training captions are cut to {tokens} tokens")
            return
        captions = (self._examples.caption(number) for number in range(COUNTED_CAPTIONS))
        if cut := sum(len(self.pipeline.text_encoder.tokenize(caption)) > tokens for caption in captions):
            processes.say(f"about {cut / COUNTED_CAPTIONS:.1%} of the training captions are cut to {tokens} tokens")

    def batches(self, steps: range) -> Generator[Batch, None, None]:
        """Yield this process's part of each step's batch, loaded ahead of its use. Close the stream when done."""
        return prefetch(lambda step: self._load(self._numbers(step)), steps, LOADER_THREADS, ahead=4)

    def rehearse(self) -> None:
        """Score a trial batch. On a GPU, then cut the step into as many micro-batches as leave room for scoring."""
        if self.evaluator is not None:
            processes.say("scoring a trial batch")
        if not (self.on_gpu and self.config.train.accumulate is None):
            self.score_trial_batch()
            return
        step, numbers = self.train_step, self._numbers(self._first_step)
        room = memory.reserved_by(self.score_trial_batch, self.device) if self.evaluator else self._preview_bytes()
        step.micro_batches = processes.all_ranks_run(
            lambda: memory.micro_batches_that_fit(step, self._load(numbers[:2]).to(self.device), len(numbers), room)
        )
        if step.micro_batches > 1:
            size = math.ceil(len(numbers) / step.micro_batches)
            processes.say(
                f"to fit this GPU, each step is cut into {step.micro_batches} micro-batches of {size} examples"
            )

    def score_trial_batch(self) -> None:
        """Fail now if scoring would fail at the first checkpoint. The score itself means nothing, and is dropped."""
        if (evaluator := self.evaluator) is None:
            return

        def score() -> float:
            try:
                return evaluator.score_trial_batch()
            except torch.OutOfMemoryError:
                raise UserError(
                    "the GPU ran out of memory for scoring. Lower evaluation.batch_size, or set train.accumulate above "
                    f"{self.train_step.micro_batches}, or leave scoring to tools/evaluate.py with --evaluation.every 0"
                ) from None

        self.scoring_seconds = processes.all_ranks_run(score)

    def _preview_bytes(self) -> int:
        """Measure the GPU memory of a preview. One that fails gets none, because it only warns during the run."""
        if not self.config.train.preview_every:
            return 0
        try:
            return memory.reserved_by(lambda: self.validator.previews(step=0), self.device)
        except (torch.OutOfMemoryError, UserError):
            return 0

    def _numbers(self, step: int) -> range:
        """Return the numbers of this process's examples in a step."""
        first, accelerator = examples_before(self.pipeline.metadata.recipe, step), self.accelerator
        return part(
            range(first, first + self.config.train.batch_size), accelerator.process_index, accelerator.num_processes
        )

    def _load(self, numbers: range) -> Batch:
        with torch.cuda.device(self.device if self.on_gpu else -1):  # A new thread would pin its memory on GPU 0.
            return self._examples.batch(numbers, self.config.model.text_tokens, pin=self.on_gpu)
