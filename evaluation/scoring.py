"""Scoring a run's checkpoints, each once, however many jobs are at it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from itertools import chain

from icfg.evaluation.evaluator import Evaluator
from icfg.runtime import processes
from icfg.runtime.errors import DamagedError, describe, require, warn_for_all
from icfg.runtime.sections import stored_form
from icfg.storage.checkpoint import Checkpoint
from icfg.storage.posthoc_ema import pin_weights
from icfg.storage.records import Row
from icfg.storage.run import Run
from icfg.storage.scores import format_final_score, get_final_step, read_scores, record_protocol, summary_line


def scores(run: Run, protocol: Row) -> list[Row]:
    """Return the run's rows of one protocol, by step."""
    rows = read_scores(run.evaluations)
    return sorted((row for row in rows if row["protocol"] == protocol), key=lambda row: row["step"])


def find_missing_sample_counts(run: Run, evaluator: Evaluator, steps: Iterable[int]) -> dict[int, list[int]]:
    """Return the sample counts of the missing scores of each of `steps`. Fully scored steps are omitted."""
    settings = evaluator.settings
    required = {step: [settings.samples] for step in steps}
    if settings.final_samples and (final_step := get_final_step(run)) in required:
        required[final_step].append(settings.final_samples)
    scored_steps = {
        count: {row["step"] for row in scores(run, evaluator.get_protocol(count))}
        for count in set(chain.from_iterable(required.values()))
    }
    missing = {step: [count for count in required[step] if step not in scored_steps[count]] for step in required}
    return {step: counts for step, counts in missing.items() if counts}


def find_unscored_steps(run: Run, evaluator: Evaluator) -> list[int]:
    """Return the permanent checkpoints that lack a score, and the newest checkpoint if training has stopped there."""

    def is_permanent(step: int) -> bool:
        try:
            return run.checkpoint(step).metadata.permanent
        except (DamagedError, FileNotFoundError):
            return run.checkpoint_folder(step).exists()  # Scoring it will name the damage.

    stopped = not run.is_live()  # This is asked first, so that the newest step is the one that it stopped at.
    steps = run.steps()
    if earlier_step := evaluator.protocol["guidance"]["earlier_step"]:
        # Autoguidance needs a later checkpoint. If there is none, the newest stays, so that scoring it gives the error.
        steps = [step for step in steps if step > earlier_step] or steps[-1:]
    unscored_steps = find_missing_sample_counts(run, evaluator, steps)
    return [step for step in unscored_steps if is_permanent(step) or (stopped and step == steps[-1])]


def score_due_steps(
    run: Run, evaluator: Evaluator, last_step: int, stop_requested: Callable[[], bool]
) -> Iterator[Row]:
    """Take and yield the scores that a trainer owes, including any that failed before. Every rank must call this."""

    def interrupt() -> None:
        require(not stop_requested(), "asked to stop")

    lacking = processes.all_ranks_wait_for_main(lambda: find_unscored_steps(run, evaluator))
    due = [step for step in lacking if step % evaluator.settings.every == 0 or step == last_step]
    yield from (row for _, row in score_steps(run, evaluator, due, interrupt) if row is not None)


def score_steps(
    run: Run, evaluator: Evaluator, steps: Iterable[int], interrupt: Callable[[], None] = lambda: None
) -> Iterator[tuple[int, Row | None]]:
    """Yield each new row with its step, or the step with None after a failure. Every rank must call this.

    The last step may yield two rows, of which the second is the final score. A score that another job has locked is
    skipped.
    """

    def claim(step: int, held: ExitStack) -> tuple[Checkpoint, list[int]] | None:
        """Lock the scores and their checkpoint until `held` closes. Returns it and the sample counts to score."""

        def find_missing_counts() -> list[int]:
            return find_missing_sample_counts(run, evaluator, [step]).get(step, [])

        locked_counts = [
            count
            for count in find_missing_counts()
            if held.enter_context(run.scoring(step, evaluator.get_protocol(count)))
        ]
        # Another job may have written a score between the first read and the lock.
        sample_counts = [count for count in find_missing_counts() if count in locked_counts]
        if not sample_counts:
            return None
        with suppress(DamagedError, FileNotFoundError):  # It was pruned, or else the next line names the damage.
            held.enter_context(run.checkpoint(step).reading())
        return (run.checkpoint(step), sample_counts) if run.checkpoint_folder(step).exists() else None

    def append_row(checkpoint: Checkpoint, row: Row) -> None:
        is_unchanged = Checkpoint(checkpoint.folder).checksums == checkpoint.checksums
        require(is_unchanged, "the run was rewound and saved other weights at this step during scoring")
        run.evaluations.append(row)

    settings = stored_form({"evaluation": evaluator.settings, "sampler": evaluator.pipeline.metadata.sampler})
    processes.all_ranks_wait_for_main(lambda: record_protocol(run, settings, evaluator.protocol))
    for step in steps:
        try:
            with ExitStack() as held:
                claimed = processes.all_ranks_wait_for_main(partial(claim, step, held))
                if claimed is None:
                    continue
                checkpoint, sample_counts = claimed
                pin = partial(pin_weights, run, checkpoint, evaluator.settings.weights)
                weights_identity = processes.all_ranks_wait_for_main(pin)
                for row in evaluator.compute_scores(checkpoint.folder, sample_counts, interrupt):
                    row |= weights_identity
                    processes.all_ranks_wait_for_main(partial(append_row, checkpoint, row))
                    processes.say(format_final_score(row) if evaluator.is_final_score(row) else summary_line(row))
                    yield step, row
        except Exception as error:  # Every process gets here together.
            warn_for_all(f"{run.checkpoint_folder(step)} was not scored: {describe(error)}")
            yield step, None
