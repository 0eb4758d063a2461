"""A few real steps and a scoring batch, to tell what a config will cost on this machine. No run is written."""

import math
import resource
import shutil
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

import torch
from torch import Tensor

from icfg.runtime import processes
from icfg.runtime.errors import require, warn
from icfg.storage.run import Run
from icfg.storage.weight_names import posthoc_width
from icfg.training.accelerator import make_accelerator
from icfg.training.branching import all_ranks_open_branch
from icfg.training.config import Config
from icfg.training.job import SETTLING_STEPS, Job, settle
from icfg.training.latent_scale import all_ranks_resolve_latent_scale
from icfg.training.monitor import MAX_SKIPPED_IN_A_ROW
from icfg.training.preparation import open_data
from icfg.training.progress import Reports
from icfg.training.recipe import Recipes

TIMED_SECONDS = 3.0
# The largest relative difference from the plain step. Rounding stays well below; a wrong kernel gives errors near 1.
TOLERANCES = {torch.float32: 0.01, torch.float16: 0.05, torch.bfloat16: 0.1}


def dry_run(config: Config) -> None:
    """Print the speed, total time, peak memory and disk of `config`. Every rank must call this."""
    config = settle(config)
    with ExitStack() as held:
        # Without data.path the data is prepared inside the run, so a temporary folder stands in for it.
        scratch = Run(
            Path(processes.all_ranks_wait_for_main(lambda: held.enter_context(tempfile.TemporaryDirectory())))
        )
        accelerator, data = make_accelerator(config.train, None), open_data(config, scratch)
        config = all_ranks_resolve_latent_scale(config, data.dataset)
        first_step = 0
        if config.branch_from is not None:
            first_step = held.enter_context(all_ranks_open_branch(config, Recipes(config, data))).metadata.step
        job = Job(config, accelerator, data)
        job.announce(f"dry run of {config.run_dir}")
        job.rehearse()
        stepper = _Stepper(job)
        seconds_a_step = stepper.time_steps()
        job.score_trial_batch()  # Score again, now that scoring is warm and the step has taken its memory.
        images_a_second = config.train.batch_size / seconds_a_step
        _show("speed", f"{1000 * seconds_a_step:,.1f} ms a step, {images_a_second:,.1f} images/s")
        _show("total time", _total_time(job, first_step, seconds_a_step))
        _show("peak memory", _peak_memory(job))
        _show("disk", processes.all_ranks_wait_for_main(lambda: _disk(job, first_step)))
        _show("compiled step", stepper.compare_with_plain())


def _show(name: str, text: str) -> None:
    processes.say(f"{name + ':':<15}{text}")


class _Stepper:
    """Takes the steps of a dry run, as the training loop does."""

    def __init__(self, job: Job) -> None:
        self._job, self._reports, self._step = job, Reports(job.train_step.device), 0

    def time_steps(self) -> float:
        """Measure the seconds of a step, once compiling is done and fp16 has found its loss scale."""
        self._take(SETTLING_STEPS if self._job.on_gpu else 1)
        seconds, skipped = self._take(1)
        while skipped:
            require(self._step < MAX_SKIPPED_IN_A_ROW, f"the gradient was not finite in the first {self._step} steps")
            seconds, skipped = self._take(1)
        count = processes.all_ranks_wait_for_main(lambda: min(100, max(2, round(TIMED_SECONDS / seconds))))
        return self._take(count)[0] / count

    def _take(self, count: int) -> tuple[float, bool]:
        """Measure the seconds of `count` steps, and whether the last one's update was skipped."""
        train_step = self._job.train_step
        reports: list[dict[str, float]] = []
        with closing(self._job.batches(range(self._step + 1, self._step + count + 1))) as stream:
            for index, batch in enumerate(stream):
                if index == 0:
                    began = time.perf_counter()  # In a long run, the loader is always this one batch ahead.
                self._step += 1
                self._reports.send(train_step(self._step, batch.to(train_step.device)))
                reports += self._reports.receive()
        reports += self._reports.receive(everything=True)
        return time.perf_counter() - began, bool(reports[-1]["skipped"])

    def compare_with_plain(self) -> str:
        """Compare the compiled loss and gradient of one more batch with those of the uncompiled step."""
        train_step = self._job.train_step
        if not train_step.compiled:
            return "none; the step runs as it is written"
        (batch,) = self._job.batches(range(self._step + 1, self._step + 2))
        if processes.all_ranks_run(lambda: train_step.draws_random_numbers(batch.to(train_step.device))):
            return "not compared with the plain step, because the two would draw other random numbers, as in dropout"

        def differences() -> list[float]:
            pairs = zip(*train_step.compiled_and_plain(self._step + 1, batch.to(train_step.device)), strict=True)
            return [_relative_difference(compiled, plain) for compiled, plain in pairs]

        loss, gradient = torch.tensor(processes.all_ranks_gather(differences)).amax(dim=0).tolist()
        found = f"its loss differs from the plain step's by {loss:.3%}, and its gradient by {gradient:.3%}"
        limit = TOLERANCES[train_step.dtype]
        processes.all_ranks_wait_for_main(
            lambda: require(
                loss <= limit and gradient <= limit,
                f"the compiled step is wrong on this machine: {found}, where rounding explains {limit:.0%}; "
                "train with --compile false, or try another version of torch",
            )
        )
        return f"{found} (limit {limit:.0%})"


def _relative_difference(value: Tensor, reference: Tensor) -> float:
    return float((value - reference).norm() / reference.norm().clamp(min=1e-30))


def _steps_at(period: int, first: int, last: int) -> int:
    """Count the multiples of `period` from `first` to before `last`. Step 0 is not counted."""
    return (last - 1) // period - max(0, first - 1) // period if period else 0


def _total_time(job: Job, first_step: int, seconds_a_step: float) -> str:
    steps, evaluation = job.config.train.steps - first_step, job.config.evaluation
    training = steps * seconds_a_step
    if job.evaluator is None:
        return f"{_duration(training)} for {steps:,} steps, with no scoring"
    scores = _steps_at(evaluation.every, first_step, job.config.train.steps) + 1
    # The final score reuses the images of the last periodic score.
    additional_samples = evaluation.final_samples - evaluation.samples if evaluation.final_samples else 0
    process_count = job.accelerator.num_processes
    images_per_process = scores * math.ceil(evaluation.samples / process_count)
    images_per_process += math.ceil(additional_samples / process_count)
    scoring = images_per_process * job.scoring_seconds
    final_note = f" and {additional_samples:,} more for the final score" if additional_samples else ""
    return (
        f"{_duration(training + scoring)}: {_duration(training)} for {steps:,} steps, and "
        f"{_duration(scoring)} for {scores:,} × {evaluation.samples:,} scored samples{final_note}"
    )


def _peak_memory(job: Job) -> str:
    host = max(processes.all_ranks_gather(lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)) / 2**20
    if not job.on_gpu:
        return f"{host:.1f} GiB in each process"
    device = job.train_step.device
    gpu = max(processes.all_ranks_gather(lambda: torch.cuda.max_memory_reserved(device))) / 2**30
    total = torch.cuda.mem_get_info(device)[1] / 2**30
    return f"{gpu:.1f} of {total:.1f} GiB on each GPU, and {host:.1f} GiB on the host for each process"


def _disk(job: Job, first_step: int) -> str:
    """Say how much the checkpoints take at most, and what is free where the run would lie."""
    settings, every = job.config.train, job.config.evaluation.every if job.evaluator else 0
    periods = settings.save_every, every
    both = _steps_at(math.lcm(*periods), first_step, settings.steps)
    permanent = sum(_steps_at(period, first_step, settings.steps) for period in periods) - both + 1
    kept = min(permanent, settings.keep + 1) if settings.keep else permanent  # The best one is kept too.
    kept += bool(job.config.optimizer.decay_steps)  # So is the one before the decay.
    sizes = {name: sum(each.nbytes for each in tensors.values()) for name, tensors in job.train_step.tensors().items()}
    size = sum(sizes.values())
    needed = (kept + 3) * size  # Two more are saved by the clock, and one is being written.
    summary = f"{kept:,} + 3 temporary checkpoints of {_bytes(size)}"
    weights_name = job.config.evaluation.weights
    if kept < permanent and posthoc_width(weights_name) not in (None, *job.config.ema.widths):
        needed += kept * sizes["ema"]  # Pruning stores these weights before it deletes their sources.
        summary += f", and {kept:,} × {_bytes(sizes['ema'])} of {weights_name} weights"
    folder = Path(job.config.run_dir).absolute()
    free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free
    if needed > free:
        warn(f"the checkpoints would fill the disk of {folder}; set train.keep, or choose another run_dir")
    return f"up to {_bytes(needed)} of the {_bytes(free)} free: {summary}"


def _duration(seconds: float) -> str:
    units = (("days", 86_400), ("hours", 3600), ("minutes", 60))
    unit, length = next(((unit, length) for unit, length in units if seconds >= 2 * length), ("seconds", 1))
    return f"{seconds / length:.1f} {unit}"


def _bytes(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"
