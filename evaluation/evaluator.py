"""The one evaluator of checkpoints, for training, tools/evaluate.py, sweeps and studies."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from icfg.datasets.loader import Examples, batches
from icfg.datasets.manifest import Dataset
from icfg.diffusion.config import SamplerConfig
from icfg.diffusion.guidance import Guidance
from icfg.evaluation.config import EvaluationConfig
from icfg.evaluation.metric_set import Extracted, MetricSet
from icfg.evaluation.metrics import MetricContext
from icfg.evaluation.overlap import OverlapCheck
from icfg.models.config import EncodersConfig
from icfg.models.images import to_pil
from icfg.pipeline import Pipeline
from icfg.runtime import processes
from icfg.runtime.nested import merged
from icfg.runtime.plugin_code import code_digests
from icfg.runtime.sections import settings_that_count, stored_form
from icfg.runtime.seeding import seed_torch
from icfg.storage.checkpoint import Checkpoint
from icfg.storage.locate import read_weights
from icfg.storage.records import Row


class Evaluator:
    """Scores checkpoints with the pipeline's guidance and sampler. Making one checks all that scoring will need.

    Image i has a prompt and noise that depend on i and `settings.seed` alone.
    """

    def __init__(
        self, settings: EvaluationConfig, pipeline: Pipeline, dataset: Dataset, overlap_check: OverlapCheck
    ) -> None:
        dataset.require_encoders(pipeline.metadata.resolution, {})
        self.settings, self.pipeline, self._dataset = settings, pipeline, dataset
        self._overlap_check = overlap_check
        self._examples = Examples(dataset.split("val"), settings.seed)
        context = MetricContext(settings, pipeline.metadata.encoders, dataset, pipeline)
        self._metrics = MetricSet(context, pipeline.device)
        self._solver_code: dict[SamplerConfig, dict[str, str]] = {}
        self.seconds_an_image = 0.0  # For sampling alone, in the median batch of this process's last score.

    @property
    def protocol(self) -> Row:
        """All that decides a score, besides the checkpoint, as it reads back from evaluations.jsonl."""
        settings, metadata = self.settings, self.pipeline.metadata
        encoders = dict(metadata.fingerprints)
        # A plugin's text encoder belongs to the model under test, so it must not set the protocol apart.
        if metadata.encoders.text != EncodersConfig.text:
            encoders["clip"] = self._dataset.manifest.fingerprints["clip"]
        protocol = {
            "samples": settings.samples,
            "seed": settings.seed,
            "weights": settings.weights,
            "guidance": metadata.resolved_guidance,
            "sampler": settings_that_count(metadata.sampler) | {"precision": self.pipeline.precision()},
            "prompts": self._dataset.manifest.splits["val"].content,
            "encoders": encoders,
        }
        if metadata.sampler not in self._solver_code:  # It is read once, because the file may be edited meanwhile.
            self._solver_code[metadata.sampler] = code_digests(metadata.sampler)
        if solver_code := self._solver_code[metadata.sampler]:
            protocol["definitions"] = solver_code
        return stored_form(merged(protocol, self._metrics.protocol))

    def change_sampling(self, guidance: Guidance, sampler: SamplerConfig, weights: str) -> None:
        """Take the next scores in another way, with the extractors and encoders that are loaded."""
        self.pipeline.metadata = replace(self.pipeline.metadata, guidance=guidance, sampler=sampler)
        self.settings = replace(self.settings, weights=weights)

    def get_protocol(self, sample_count: int) -> Row:
        """Return the protocol of a score over `sample_count` images in place of `settings.samples`."""
        return self.protocol | {"samples": sample_count}

    def is_final_score(self, row: Row) -> bool:
        """Tell whether one of this evaluator's rows is over `settings.final_samples` images."""
        return row["protocol"]["samples"] == self.settings.final_samples

    def score(self, folder: Path) -> Row:
        """Return the row of a checkpoint. Every rank must call this."""
        (row,) = self.compute_scores(folder, [self.settings.samples])
        return row

    def compute_scores(
        self, checkpoint_directory: Path, sample_counts: Sequence[int], interrupt: Callable[[], None] = lambda: None
    ) -> Iterator[Row]:
        """Yield a row for each of the ascending `sample_counts`. Every rank must call this.

        Each score reuses the features of the previous one, so no image is generated twice. `interrupt` may raise
        between batches.
        """
        extract_share = partial(self._extract_share, checkpoint_directory, interrupt)
        extracted: Extracted = {}

        def build_row(sample_count: int) -> Row:
            return self._row(Checkpoint(checkpoint_directory).metadata.step, sample_count, extracted)

        for start, stop in pairwise([0, *sample_counts]):
            for key, features in self._metrics.all_ranks_extract(range(start, stop), extract_share).items():
                extracted[key] = torch.cat([extracted[key], features]) if start else features
            yield processes.all_ranks_wait_for_main(partial(build_row, stop))

    def score_trial_batch(self) -> float:
        """Go through all that a score takes, on one batch with the pipeline's weights. Returns the seconds an image."""
        numbers = range(max(2, min(self.settings.samples, self.settings.batch_size)))
        with self._metrics.on_device():
            began = time.perf_counter()
            extracted, _ = self._extract_batch(numbers)
            seconds = time.perf_counter() - began
        self._row(0, len(numbers), extracted, trial=True)
        return seconds / len(numbers)

    def first_prompts(self, count: int) -> list[str]:
        """Return the prompts of a score's first images."""
        return [self._examples.caption(number) for number in range(min(count, self.settings.samples))]

    def first_images(self, count: int) -> list[Image.Image]:
        """Generate a score's first images again, with the pipeline's weights."""
        parts = batches(min(count, self.settings.samples), self.settings.batch_size)
        return [image for numbers in parts for image in to_pil(self._generate(numbers)[0])]

    def _extract_share(
        self, folder: Path, interrupt: Callable[[], None], own_batches: Sequence[range]
    ) -> Iterator[Extracted]:
        """Generate this process's batches, and run the extractors on them."""
        settings, checkpoint = self.settings, Checkpoint(folder)
        self._overlap_check.verify_checkpoint(checkpoint)
        self.pipeline.network.load_state_dict(read_weights(checkpoint, settings.weights))
        self.pipeline.checkpoint = checkpoint
        checkpoint.warn_of_early_ema(settings.weights)
        seconds = []
        for numbers in own_batches:
            interrupt()
            extracted, sampling_seconds = self._extract_batch(numbers)
            seconds.append(sampling_seconds / len(numbers))
            yield extracted
        self.seconds_an_image = statistics.median(seconds or [0.0])

    def _extract_batch(self, numbers: range) -> tuple[Extracted, float]:
        """Generate these images and run the extractors. Also returns the seconds that generating took."""
        began = time.perf_counter()
        images, prompts = self._generate(numbers)
        seconds = time.perf_counter() - began
        return self._metrics.extract(images, prompts), seconds

    def _generate(self, numbers: range) -> tuple[Tensor, list[str]]:
        pipeline, seed = self.pipeline, self.settings.seed
        prompts = [self._examples.caption(number) for number in numbers]
        seed_torch(pipeline.device, seed, numbers.start)  # A plugin may draw from torch's global generator.
        return pipeline.generate(prompts, pipeline.noise([(seed << 32) + number for number in numbers])), prompts

    def _row(self, step: int, sample_count: int, extracted: Extracted, trial: bool = False) -> Row:
        return {
            "step": step,
            **self._metrics.reduce(extracted, trial),
            "network_evaluations": self.pipeline.network_evaluations,
            "protocol": self.get_protocol(sample_count),
        }
