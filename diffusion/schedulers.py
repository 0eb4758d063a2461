"""Running a scheduler of diffusers on our denoiser."""

from inspect import signature

import diffusers
import numpy as np
from torch import Tensor

from icfg.diffusion import schedule
from icfg.diffusion.denoiser import Denoiser
from icfg.runtime.errors import require

_STABLE_DIFFUSION = {
    "trained_betas": schedule.BETAS,
    "steps_offset": 1,
    "set_alpha_to_one": False,
    "skip_prk_steps": True,
    "clip_sample": False,
}


def solve_with_scheduler(class_name: str, denoiser: Denoiser, x: Tensor, steps: int) -> Tensor:
    """Carry `x` to a sample with the diffusers scheduler of this name."""
    every_time = np.arange(len(schedule.BETAS) + 1)
    require(
        np.allclose(denoiser.alpha_sigma(every_time), schedule.alpha_sigma(every_time)),
        f"{class_name} needs Stable Diffusion's noise schedule; for this process, set sampler.solver to dpmpp_2m",
    )
    scheduler_class = getattr(diffusers, class_name)
    settings = {**_STABLE_DIFFUSION, **denoiser.scheduler_options}
    accepted = signature(scheduler_class).parameters
    scheduler = scheduler_class(**{key: value for key, value in settings.items() if key in accepted})
    scheduler.set_timesteps(steps)
    if hasattr(scheduler, "set_begin_index"):
        scheduler.set_begin_index(0)

    timesteps = scheduler.timesteps.tolist()  # With Python's ints, the host does not wait for the GPU.
    repeats = len(timesteps) - steps  # PNDM evaluates its second step twice.
    for call, t in enumerate(timesteps):
        step = call if call < 2 else call - repeats
        output = denoiser.predict_noise(x, t + 1, step / steps)  # diffusers counts time from 0.
        if settings.get("prediction_type") == "v_prediction":  # PNDM extrapolates what the network predicts.
            alpha, sigma = map(float, denoiser.alpha_sigma(t + 1))
            output = (output - sigma * x) / alpha
        x = scheduler.step(output, t, x).prev_sample
    return x
