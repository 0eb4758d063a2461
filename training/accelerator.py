"""Setting up Accelerate for training."""

import importlib.util

from accelerate import Accelerator, DistributedDataParallelKwargs

from icfg.runtime import launcher, processes
from icfg.runtime.errors import require
from icfg.storage.run import Run
from icfg.training.sections import TrainConfig


def make_accelerator(config: TrainConfig, run: Run | None) -> Accelerator:
    """Make the job's accelerator. Without a run, as in a dry run, it has no tracker."""
    launcher.require_plain_data_parallelism()
    state = processes.join()
    parts = state.num_processes * (config.accumulate or 1)
    require(config.batch_size >= parts, f"train.batch_size must be at least processes × train.accumulate, {parts}")
    for tracker in config.trackers:  # Accelerate would drop a missing one in silence.
        installed = importlib.util.find_spec(tracker)
        require(installed, f"train.trackers names {tracker}, which needs: pip install {tracker}")
    return Accelerator(
        cpu=state.device.type == "cpu",
        mixed_precision="no",  # train.precision and compile decide these two, and not the launcher.
        dynamo_backend="no",
        log_with=list(config.trackers) if run and config.trackers else None,
        project_dir=run.folder / "tensorboard" if run else None,
        kwargs_handlers=[DistributedDataParallelKwargs(gradient_as_bucket_view=True)],
    )
