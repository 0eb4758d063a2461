"""Our entry points, as the commands call them. Each function gives seconds, unless it says otherwise."""

import shutil
import statistics
from dataclasses import replace
from pathlib import Path

from icfg.datasets.manifest import Dataset
from icfg.diffusion import Guidance
from icfg.evaluation.evaluator import Evaluator
from icfg.evaluation.watcher import make_evaluator
from icfg.experiments.benchmarks.measure import timed
from icfg.experiments.benchmarks.workload import Workload
from icfg.models import clip
from icfg.models.text_encoder import load_text_encoder
from icfg.pipeline import Pipeline
from icfg.runtime.sections import updated
from icfg.storage.locate import load_weights
from icfg.storage.run import Run
from icfg.training.launch import train
from icfg.training.preparation import prepare, write_text_cache


def preparation(workload: Workload) -> float:
    """Time one image, with loading and compiling. The data and its statistics stay for the other measurements."""
    config = workload.config()

    photos, out = workload.folder / "photos", workload.folder / "data"
    seconds = timed(lambda: prepare(updated(config, {"evaluation": {"metrics": []}}), photos, out))
    prepare(config, photos, out)
    return seconds / workload.photos


def training(workload: Workload, name: str, batch_size: int, text_cache: bool) -> float:
    """Time a step of train.py, with data and text, by its own log. Leaves the run for the others."""
    clip.CACHED_CAPTIONS = 0  # So few captions would all be cached, and COCO's are not.
    run, dataset = Run(workload.folder / f"run-{name}"), Dataset(workload.folder / "data")
    shutil.rmtree(run.folder, ignore_errors=True)
    sizes = {"batch_size": batch_size, "steps": 4 * workload.steps, "log_every": workload.steps}
    config = workload.config(name, run_dir=str(run.folder), train=sizes)
    if config.data.features:
        prepare(config, workload.folder / "photos", dataset.folder)
    if text_cache:
        encoder = load_text_encoder(config.model.backbone_config, config.encoders)
        write_text_cache(dataset, encoder, config.model.text_tokens)
    train(config)
    for cache in dataset.folder.glob("text-states-*"):
        shutil.rmtree(cache)
    return statistics.median(batch_size / row["images_per_second"] for row in run.metrics.read()[1:])


def trained_run(workload: Workload) -> Path:
    return workload.folder / "run-coco256_icfg"


def _evaluator(workload: Workload, guidance: Guidance) -> tuple[Evaluator, Path]:
    run = Run(trained_run(workload))
    loaded = load_weights(run.folder)
    return make_evaluator(
        replace(workload.config(), guidance=guidance).scoring(), run, loaded
    ), loaded.checkpoint.folder


def evaluation(workload: Workload, guidance: Guidance) -> float:
    """Time one score, with its compiling."""
    evaluator, checkpoint = _evaluator(workload, guidance)
    return timed(lambda: evaluator.score(checkpoint))


def evaluation_from_part(workload: Workload, samples: int) -> float:
    """Estimate one score with CFG, without compiling. `samples` are scored, and the rest count at a batch's rate."""
    evaluator, checkpoint = _evaluator(replace(workload, samples=samples), Guidance())
    each = _warm_batch(evaluator)
    return timed(lambda: evaluator.score(checkpoint)) + (workload.samples - samples) * each


def cost_over_cfg(workload: Workload, guidance: Guidance) -> float:
    """Return the time of a scoring batch with `guidance`, divided by that with CFG."""
    evaluator, _ = _evaluator(workload, guidance)
    seconds = _warm_batch(evaluator)
    evaluator.pipeline.metadata = replace(evaluator.pipeline.metadata, guidance=Guidance())
    return seconds / _warm_batch(evaluator)


def _warm_batch(evaluator: Evaluator) -> float:
    """Time one image of a scoring batch, after another batch has done the compiling."""
    evaluator.score_trial_batch()
    return evaluator.score_trial_batch()


def one_prompt(workload: Workload) -> float:
    pipeline = Pipeline.from_pretrained(trained_run(workload))
    return timed(lambda: pipeline(["a red bus"]), repeats=5 if workload.cuda or workload.quick else 1, warm_up=True)
