"""A study: variants of one config, each trained with the same seeds and scored with the same ways of sampling."""

import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from icfg.datasets.manifest import Dataset
from icfg.diffusion.process import TIMESTEPS
from icfg.evaluation.config import ScoringConfig
from icfg.evaluation.watcher import RETRY_SECONDS, WatchedRun
from icfg.experiments.metric_protocols import get_metric_protocol
from icfg.experiments.operations import feature_operations, step_operations
from icfg.experiments.plans import require_own_files
from icfg.experiments.run_identity import RunIdentity, find_seed_mismatch, read_identity, read_newest_metadata
from icfg.experiments.study_plan import Study
from icfg.experiments.study_results import HELD_OUT_LOSS, Bases, write_results
from icfg.models.registry import InputShapes
from icfg.models.text_encoder import load_text_encoder
from icfg.runtime import processes
from icfg.runtime.errors import SharedError
from icfg.runtime.files import digest
from icfg.runtime.sections import stored_form, updated
from icfg.storage.locate import load_metadata
from icfg.storage.records import Row
from icfg.storage.run import Run
from icfg.training.config import Config
from icfg.training.job import settle
from icfg.training.launch import train
from icfg.training.preparation import open_features


class Cost(NamedTuple):
    """The floating-point operations of a run."""

    features: int  # Of its per-image features, such as a teacher's. They are paid once, before the first step.
    each_step: int


class RunResults(NamedTuple):
    """What one finished run contributes to the study's tables."""

    identity: RunIdentity
    rows: list[Row]
    bases: Bases
    too_few: set[str]


def run_study(study: Study, out: Path) -> None:
    """Train and score what is missing, and write the results if every run is finished. Every rank must call this.

    A run that another job holds is tried once more at the end, so that the job which ends last writes the results.
    """
    processes.all_ranks_wait_for_main(lambda: require_own_files(out / "study.jsonl", "study.md", "study.png"))
    results: dict[str, RunResults] = {}
    first_seeds: dict[str, str] = {}
    for variant, config in study.runs * 2:
        if config.run_dir in results:
            continue
        run = Run(Path(config.run_dir))
        with ExitStack() as held:
            if not processes.all_ranks_wait_for_main(partial(_claim, run, held)):
                processes.say(f"skipping {run.folder}, which another job holds")
                continue
            results[config.run_dir] = current = _complete_run(study, variant, config, run)
        first_seed = first_seeds.setdefault(variant, config.run_dir)
        if first_seed != config.run_dir and (
            reason := find_seed_mismatch(results[first_seed].identity, current.identity)
        ):
            raise SharedError(
                f"{first_seed} and {run.folder} of the variant {variant} cannot be pooled as seeds: {reason}. Remove "
                "one of them to train it again, or choose another --out"
            )

    if unfinished := [config.run_dir for _, config in study.runs if config.run_dir not in results]:
        raise SharedError(
            f"the study is unfinished: another job holds {len(unfinished)} of its {len(study.runs)} runs "
            f"({', '.join(unfinished)}). No result file in {out} was written; rerun when that job has ended"
        )
    ordered = [results[config.run_dir] for _, config in study.runs]
    rows = [row for result in ordered for row in result.rows]
    bases = {key: basis for result in ordered for key, basis in result.bases.items()}
    too_few = {name for result in ordered for name in result.too_few}
    processes.all_ranks_wait_for_main(lambda: write_results(rows, bases, too_few, out))


def _complete_run(study: Study, variant: str, config: Config, run: Run) -> RunResults:
    """Train the run to its last step, and score it with each of the variant's samplings. Every rank must call this."""
    torch.compiler.reset()  # After eight variants of a function, torch would stop compiling it.
    train(config, study.flags)
    config = settle(config)
    cost, loss_basis = processes.all_ranks_wait_for_main(partial(_measure, run, config))
    identity = processes.all_ranks_wait_for_main(lambda: read_identity(run, config, read_newest_metadata(run)))
    results = RunResults(identity, [], {(variant, HELD_OUT_LOSS): loss_basis}, set())
    watched = _watched(run, config.scoring())
    from_step = config.train.steps if study.scores_only_last else 0
    for sampling, settings in study.samplings[variant].items():
        labels = {"variant": variant, "sampling": sampling, "seed": config.seed}
        figures, scores = _figures(watched, updated(config, settings).scoring(), cost, from_step)
        results.rows.extend(labels | row for row in figures)
        for score in scores:
            results.too_few.update(score["too_few_samples"])
            for name in config.evaluation.metrics:
                results.bases[variant, name] = _score_basis(score["protocol"], name)
    return results


def _claim(run: Run, held: ExitStack) -> bool:
    return held.enter_context(run.claim("study")) and not run.is_live()


def _watched(run: Run, config: ScoringConfig) -> WatchedRun:
    """A study compares scores over `evaluation.samples` images, so its samplings get no final score."""
    config = updated(config, {"evaluation": {"final_samples": None}})
    return WatchedRun(run, lambda _: config)


def _score_basis(protocol: Row, name: str) -> str:
    """Return a digest of what a metric was measured against. Guidance and the solver belong to the method."""
    shared = [protocol[key] for key in ("prompts", "samples", "seed")]
    return digest([shared, get_metric_protocol(protocol, name)])


def _measure(run: Run, config: Config) -> tuple[Cost, str]:
    """Return the operations of the run, and a digest of what the held-out loss was measured against."""
    dataset = Dataset(run.data_folder(config.data.path))
    text_width = load_text_encoder(config.model.backbone_config, config.encoders).width
    channels, size, _ = dataset.manifest.latent_shape
    shapes = InputShapes(channels, size, config.model.text_tokens, text_width)
    features = {name: arrays.shape for name, arrays in open_features(dataset, config.data).items()}
    operations = step_operations(config.model, config.loss, config.optimizer, config.train.batch_size, shapes, features)
    manifest = dataset.manifest
    images = manifest.splits["train"].images * (2 if config.data.flip else 1)
    each_image = sum(feature_operations(each, manifest.resolution) for each in config.data.entries("features").values())
    schedule = torch.stack(config.model.process.alpha_sigma(torch.linspace(1, TIMESTEPS, 20))).round(decimals=4)
    data = [manifest.splits["val"].content, manifest.resolution, manifest.fingerprints["autoencoder"]]
    draws = [config.evaluation.seed, config.train.validation_examples]
    normalization = stored_form(load_metadata(run.folder).latent_normalization)
    return Cost(images * each_image, operations), digest([data, normalization, schedule.tolist(), draws])


def _figures(watched: WatchedRun, config: ScoringConfig, cost: Cost, from_step: int) -> tuple[list[Row], list[Row]]:
    """Score the run. Returns its costs, held-out loss and scores by step, and its whole rows of scores."""
    run = watched.run
    if config.evaluation.metrics:
        watched.evaluator().change_sampling(config.guidance, config.sampler, config.evaluation.weights)
        while not watched.score(from_step):
            time.sleep(RETRY_SECONDS)
    if watched.failed:
        raise SharedError(f"{len(watched.failed)} of the checkpoints in {run.folder} could not be scored")

    def read() -> tuple[list[Row], list[Row]]:
        scored = {row["step"]: row for row in watched.rows() if row["step"] >= from_step}
        logged = {row["step"]: row for row in run.metrics.read()}
        validated = {step for step, row in logged.items() if "val_loss_ema" in row and step >= from_step}
        score_keys = [key for name in config.evaluation.metrics for key in (name, f"{name}_by_chance")]
        figures = []
        for step in sorted(scored.keys() | validated):
            row = {"step": step, "TFLOP": (cost.features + cost.each_step * step) / 1e12}
            for source, keys in ((logged, ["seconds", "val_loss_ema"]), (scored, ["network_evaluations", *score_keys])):
                found = source.get(step, {})
                row |= {key: found[key] for key in keys if found.get(key) is not None}
            figures.append(row)
        return figures, list(scored.values())

    return processes.all_ranks_wait_for_main(read)
