"""Tells how far a scheduler of diffusers has come. Intervals go by steps, and a step may take several evaluations."""

from typing import Any

from icfg.diffusion import Guidance
from icfg.runtime.errors import require


def has_intervals(guidance: Guidance) -> bool:
    """Tell whether the guidance may differ between steps."""
    return any(tuple(interval) != (0, 1) for interval in (guidance.interval, guidance.second_order_interval))


def progress_of_evaluations(name: str, scheduler: Any, evaluations: int) -> list[float]:
    """Return the share of the steps that are done at each evaluation of one call of the pipeline `name`."""
    if hasattr(scheduler, "prk_timesteps"):  # PNDM has a start of its own, and then one evaluation for each step.
        # With skip_prk_steps it evaluates its second step twice, and our own sampler counts in the same way.
        start = [0, 1, 1] if scheduler.config.skip_prk_steps else [0] * 4 + [1] * 4 + [2] * 4
        steps = [*start, *range(start[-1] + 1, evaluations)][:evaluations]
    else:
        require(
            scheduler.order > 1 or len(scheduler.timesteps) == scheduler.num_inference_steps,
            f"icfg cannot count the steps of {type(scheduler).__name__} in {name}; leave out guidance.interval and "
            "guidance.second_order_interval, or use another scheduler",
        )
        steps = [evaluation // scheduler.order for evaluation in range(evaluations)]
    return [step / (steps[-1] + 1) for step in steps]
