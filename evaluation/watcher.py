"""The periodic job: scoring runs from outside their trainers."""

import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from icfg.datasets.manifest import Dataset
from icfg.evaluation.config import ScoringConfig
from icfg.evaluation.curves import save_score_curves
from icfg.evaluation.evaluator import Evaluator
from icfg.evaluation.overlap import OverlapCheck
from icfg.evaluation.scoring import find_missing_sample_counts, find_unscored_steps, score_steps, scores
from icfg.pipeline import Pipeline
from icfg.runtime import processes
from icfg.runtime.compilation import compiles
from icfg.runtime.errors import SharedError, require
from icfg.runtime.nested import differences, merged
from icfg.runtime.sections import settings_that_count, updated
from icfg.storage.checkpoint import Checkpoint
from icfg.storage.lineage import read_lineage
from icfg.storage.locate import Loaded, load_weights
from icfg.storage.records import Row
from icfg.storage.run import Run
from icfg.storage.scores import add_own_protocol, find_final_score, format_final_score, is_own_score, summary_line
from icfg.storage.steps import format_score_table

ReadConfig = Callable[[Run], ScoringConfig]
RETRY_SECONDS = 1.0


def score_runs(
    runs: list[Run], read_config: ReadConfig, poll_seconds: float | None, only_steps: Mapping[Run, int]
) -> None:
    """Score what the runs hold or, with `poll_seconds`, follow each to its end. Every rank must call this.

    Of a run in `only_steps`, that one checkpoint is scored.
    """
    # While a run trains, each process may have found another step to be its last or its best.
    chosen = processes.all_ranks_wait_for_main(lambda: [only_steps.get(run) for run in runs])
    waiting, failures = [WatchedRun(run, read_config, step) for run, step in zip(runs, chosen, strict=True)], 0
    with ExitStack() as held:
        while waiting:
            begun = [
                watched for watched in waiting if processes.all_ranks_wait_for_main(partial(watched.has_begun, held))
            ]
            for watched in waiting:
                if poll_seconds is None and watched not in begun:
                    raise SharedError(f"{watched.run.folder} has no checkpoint yet; --watch waits for them")
            for watched in begun:
                # This is asked first, so that the scoring after it sees the last step.
                finished = processes.all_ranks_wait_for_main(watched.is_finished)
                watched.adopt_own_precision()
                if watched.score() and (finished or poll_seconds is None):
                    processes.all_ranks_wait_for_main(watched.summarise)
                    failures += len(watched.failed)
                    waiting.remove(watched)
            if waiting:
                time.sleep(poll_seconds or RETRY_SECONDS)
    if failures:
        raise SharedError(f"{failures} of the checkpoints could not be scored")


class WatchedRun:
    """One run that this job scores: all of it, or `only_step`."""

    def __init__(self, run: Run, read_config: ReadConfig, only_step: int | None = None) -> None:
        self.run, self._read_config, self._only_step = run, read_config, only_step
        self.failed: set[int] = set()
        self._evaluator: Evaluator | None = None
        self._awaited: int | None = None
        self._known_to_trainer = False

    def has_begun(self, held: ExitStack) -> bool:
        """Tell whether there is a checkpoint. The trainer is told of this job, until `held` closes."""
        if not self._known_to_trainer and self.run.exists():
            held.enter_context(self.run.watching())
            self._known_to_trainer = True
        self.run.require_checkpoints_in_place()
        return self._known_to_trainer and bool(self.run.steps())

    def is_finished(self) -> bool:
        """Tell whether training has ended. A run that stopped before its last step may be waiting in a queue."""
        steps = self.run.steps()
        if not steps or self.run.is_live():
            return False
        return steps[-1] == 0 or steps[-1] >= self._read_config(self.run).last_step  # Imported weights have step 0.

    def evaluator(self) -> Evaluator:
        """Return the run's evaluator, which is made at the first call. Every rank must call this."""
        self._evaluator = self._evaluator or processes.all_ranks_run(self._make_evaluator)
        return self._evaluator

    def adopt_own_precision(self) -> None:
        """Resolve `sampler.precision: auto` as the run's own protocol did, if that is the only difference from it.

        `auto` depends on the device. Scores in the other precision would not compete for the best checkpoint, and
        pruning would keep their checkpoints. Every rank must call this.
        """
        evaluator = self.evaluator()
        metadata, protocol = evaluator.pipeline.metadata, evaluator.protocol
        if metadata.sampler.precision != "auto":
            return
        settings = processes.all_ranks_wait_for_main(lambda: add_own_protocol(self.run.stored_settings(), self.run))
        if settings["own_protocol"] is None:
            return
        precision = settings["own_protocol"]["sampler"]["precision"]
        changes = {"sampler": {"precision": precision}}
        if precision != protocol["sampler"]["precision"] and is_own_score(
            {"protocol": merged(protocol, changes)}, settings
        ):
            processes.say(f"scoring {self.run.folder} with sampler.precision={precision}, as its own protocol has it")
            evaluator.change_sampling(metadata.guidance, updated(metadata, changes).sampler, evaluator.settings.weights)

    def score(self, from_step: int = 0) -> bool:
        """Score what is there. Returns False if a score was left to another job, which may die; call again."""
        evaluator = self.evaluator()
        lacking = processes.all_ranks_wait_for_main(lambda: self._lacking(evaluator))
        steps = [step for step in lacking if step >= from_step and step not in self.failed]
        taken = dict(score_steps(self.run, evaluator, steps))
        self.failed |= {step for step, row in taken.items() if row is None}
        left = [step for step in steps if step not in taken]
        if left and not taken and left[0] != self._awaited:
            self._awaited = left[0]
            processes.say(f"waiting for another job's score of {self.run.checkpoint_folder(left[0])}")
        return not left

    def _lacking(self, evaluator: Evaluator) -> list[int]:
        if self._only_step is None:
            return find_unscored_steps(self.run, evaluator)
        require(self._only_step in self.run.steps(), f"{self.run.checkpoint_folder(self._only_step)} has been pruned")
        return list(find_missing_sample_counts(self.run, evaluator, [self._only_step]))

    def rows(self) -> list[Row]:
        """Return the scores under this job's protocol, whoever took them."""
        return scores(self.run, self._evaluator.protocol) if self._evaluator else []

    def summarise(self) -> None:
        self.run.warn_if_unfinished()
        rows = self.rows()
        if self._only_step is not None:  # One score must not replace the curves of all.
            for row in (row for row in rows if row["step"] == self._only_step):
                print(f"{self.run.folder}: {summary_line(row)}")
        elif rows:
            save_score_curves(rows, self.run.folder / "scores.png")
            print(f"{self.run.folder}, drawn in scores.png:")
            print(format_score_table(self.run, rows))
        final_row = find_final_score(self.run, rows[0]["protocol"]) if rows else None
        if final_row and self._only_step in (None, final_row["step"]):
            print(format_final_score(final_row))

    def _make_evaluator(self) -> Evaluator:
        config = self._read_config(self.run)
        source = self.run.folder if self._only_step is None else self.run.checkpoint_folder(self._only_step)
        return make_evaluator(config, self.run, load_weights(source, config.evaluation.weights))


def make_evaluator(config: ScoringConfig, run: Run, example: Loaded) -> Evaluator:
    """Make an evaluator with the config's settings, on the data of `run`, for checkpoints like `example`."""
    folder, device = run.data_folder(config.data_path), processes.join().device
    require(config.data_path or folder.exists(), f"{run.folder} names no data; give --data.path")
    dataset = Dataset(folder)
    dataset.verify("val")
    trained = example.checkpoint.metadata
    if config.encoders.latent_scale is None:
        config = replace(config, encoders=replace(config.encoders, latent_scale=trained.encoders.latent_scale))
    for name in ("model", "encoders"):  # The config may say where their weights have moved to, and no more.
        was, now = settings_that_count(getattr(trained, name)), settings_that_count(getattr(config, name))
        changes = differences(was, now, name)
        require(not changes, f"these settings are fixed by training (was → now): {'; '.join(changes)}")
    dataset.require_encoders(trained.resolution, {})
    overlap_check = OverlapCheck(dataset, config.lineage)
    if isinstance(example.checkpoint, Checkpoint):
        overlap_check.verify_checkpoint(example.checkpoint)
        overlap_check.report_exemptions(read_lineage(example.checkpoint))
    metadata = replace(
        trained, model=config.model, encoders=config.encoders, guidance=config.guidance, sampler=config.sampler
    )
    pipeline = Pipeline.from_loaded(example, metadata, device)
    if compiles(config.compile, device):
        pipeline.compile(config.evaluation.batch_size)
    return Evaluator(config.evaluation, pipeline, dataset, overlap_check)
