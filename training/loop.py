"""The training loop: load, step, log, save, score."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import asdict, replace

from icfg.evaluation.scoring import score_due_steps, scores
from icfg.runtime import processes
from icfg.runtime.errors import require, warn
from icfg.runtime.nested import Settings
from icfg.runtime.sections import stored_form
from icfg.storage.run import Run
from icfg.storage.scores import rank_checkpoints, record_protocol
from icfg.storage.steps import format_best
from icfg.training.accelerator import make_accelerator
from icfg.training.branching import all_ranks_open_branch
from icfg.training.config import Config
from icfg.training.job import SETTLING_STEPS, Job
from icfg.training.latent_scale import all_ranks_resolve_latent_scale
from icfg.training.monitor import Monitor
from icfg.training.preparation import open_data
from icfg.training.progress import Progress
from icfg.training.recipe import Recipes
from icfg.training.resuming import resume_point, take_over
from icfg.training.saving import Saver


class Trainer:
    """A run at its newest checkpoint, checked and ready to go on. Every rank must call each of its methods."""

    def __init__(self, config: Config, run: Run, flags: Settings) -> None:
        accelerator = make_accelerator(config.train, run)
        data = open_data(config, run)
        config = all_ranks_resolve_latent_scale(config, data.dataset)
        self.config, self.run = config, run
        settings = stored_form(config)
        recipes = Recipes(config, data)
        resumed = processes.all_ranks_wait_for_main(lambda: resume_point(run, settings, recipes, flags))
        with ExitStack() as held:
            branch, begun = None, None
            if resumed is not None:
                begun = resumed.metadata
            elif config.branch_from is not None:
                branch = held.enter_context(all_ranks_open_branch(config, recipes))
                branch.announce()
                begun = branch.metadata
            self.job = job = Job(config, accelerator, data, begun)
            self.step, progress = (begun.step, Progress(**begun.progress)) if begun else (0, Progress())
            require(
                begun is None or begun.fingerprints == job.pipeline.metadata.fingerprints,
                "the text encoder, or the pretrained model, has other weights than when "
                f"{config.branch_from if branch else run.folder} began",
            )
            if self.step < config.train.steps:
                job.rehearse()
                if branch is not None:
                    processes.all_ranks_run(lambda: job.train_step.restore(branch.checkpoint, is_branch=True))
                    progress = Progress(seconds=progress.seconds, device_seconds=progress.device_seconds)
                elif resumed is not None:
                    processes.all_ranks_run(lambda: job.train_step.restore(resumed))

        self.saver = Saver(run, settings)
        self.monitor = Monitor(
            config.train, accelerator, run, job.validator, progress, job.train_step.dtype, config.loss.terms[0]
        )
        processes.all_ranks_wait_for_main(
            lambda: self._take_over(settings, flags, resumed.metadata.step if resumed else 0)
        )
        if branch is not None:  # From here on the run does without its parent, and resumes as any other.
            self._save(permanent=True)
            self.saver.wait()

    def loop(self, stop_requested: Callable[[], bool]) -> None:
        """Train to the last step, or until any process is asked to stop."""
        train, job, monitor = self.config.train, self.job, self.monitor
        self._score(stop_requested)  # A kill may have cut the last score short.
        if self.step < train.steps:
            opening = (
                f"resuming from {self.run.checkpoint_folder(self.step)}" if self.step else f"starting {self.run.folder}"
            )
            job.announce(opening)
        settled_at = self.step + SETTLING_STEPS if job.on_gpu else None  # By then the step has taken all its memory.

        with closing(job.batches(range(self.step + 1, train.steps + 1))) as batches, monitor.showing(self.step):
            for batch in batches:
                self.step += 1
                statistics = job.train_step(self.step, batch.to(job.device))
                requests = monitor.add_step(self.step, statistics, stop=stop_requested(), save=self.saver.is_due())

                due = self._due()
                if not (due or requests or self.step == settled_at):
                    continue
                with monitor.pausing(self.step) as late_requests:
                    requests |= late_requests
                    if "log" in due:
                        monitor.log(self.step, job.train_step.lr_at(self.step), validate="validate" in due)
                    if "save" in due or requests:
                        self._save(permanent="save" in due)
                    if "stop" in requests:
                        break
                    if self.step == settled_at:
                        job.score_trial_batch()
                    if "preview" in due:
                        monitor.preview(self.step)
                    if "score" in due:
                        self._score(stop_requested)
        self.saver.wait()
        if self.step == train.steps and job.evaluator:
            processes.all_ranks_wait_for_main(self._log_best_checkpoint)

    def close(self) -> None:
        """Finish the last save and the trackers. This may be called twice."""
        self.saver.close()
        self.monitor.close()

    def _due(self) -> set[str]:
        """Return the tasks that are due after this step. At the last step, all that are not turned off are due."""
        train = self.config.train
        periods = {
            "log": train.log_every,
            "save": train.save_every,
            "validate": train.validate_every,
            "preview": train.preview_every,
            "score": self.config.evaluation.every if self.job.evaluator else 0,
        }
        is_last = self.step == train.steps
        due = {task for task, period in periods.items() if period and (self.step % period == 0 or is_last)}
        if is_last or "validate" in due:
            due.add("log")
        before_decay = self.step == train.steps - self.config.optimizer.decay_steps  # Longer runs branch from here.
        if is_last or before_decay or "score" in due:
            due.add("save")
        return due

    def _save(self, permanent: bool) -> None:
        metadata = replace(
            self.job.pipeline.metadata,
            step=self.step,
            preferred=self.config.ema.preferred(self.step),
            permanent=permanent,
            progress=asdict(self.monitor.progress),
        )
        self.saver.save(metadata, self.job.train_step.tensors)

    def _score(self, stop_requested: Callable[[], bool]) -> None:
        """Score every checkpoint that is due, and prune. A score that fails is reported, and tried again next time."""
        if self.job.evaluator is not None:
            self.saver.wait()
            for row in score_due_steps(self.run, self.job.evaluator, self.config.train.steps, stop_requested):
                if self.job.evaluator.is_final_score(row):  # Its own keys keep it out of the trackers' curves.
                    row = {key if key in ("step", "protocol") else f"final_{key}": row[key] for key in row}
                self.monitor.track(row)
        self.saver.prune()

    def _log_best_checkpoint(self) -> None:
        ranking = rank_checkpoints(self.run, stored_form(self.config))
        if ranking.is_own_protocol:
            processes.say(format_best(self.run, ranking))

    def _take_over(self, settings: Settings, flags: Settings, saved_step: int) -> None:
        """Make the first change to the run's files. By now every check has passed."""
        take_over(self.run, saved_step, settings, flags)
        evaluator = self.job.evaluator
        if evaluator and self.run.evaluations.read() and not scores(self.run, evaluator.protocol):
            warn("no score of this run has the present protocol, so its checkpoints are scored again; old rows stay")
        if evaluator:
            record_protocol(self.run, settings, evaluator.protocol, is_trainer=True)
        self.monitor.open_trackers(self.step, settings)
