"""What our guidance cannot do in diffusers. In each check, `name` says which pipeline the message is about."""

from typing import Any

import torch

from icfg.diffusion.guidance import FP16_AMPLIFICATION, Guidance, amplification
from icfg.runtime.errors import UserError, require

# The tests run each of these. A subclass may have another loop, so it is not served.
PIPELINES = tuple(
    f"StableDiffusion{model}{control}{task}Pipeline"
    for model in ("", "XL")
    for control in ("", "ControlNet")
    for task in ("", "Img2Img", "Inpaint")
)


def require_served_class(pipeline_class: type) -> None:
    """Refuse any class but those of `PIPELINES`."""
    name = pipeline_class.__name__
    require(
        name != "StableDiffusionXLModularPipeline",
        f"use_icfg cannot serve {name}; call its update_components(guider=ICFGGuider(guidance))",
    )
    require(
        name in PIPELINES and pipeline_class.__module__.startswith("diffusers."),
        f"use_icfg cannot serve {name}; it serves diffusers' own Stable Diffusion and SDXL pipelines for "
        "text-to-image, img2img and inpainting, with or without ControlNet",
    )


def require_undistilled(name: str, unet: Any) -> None:
    """Refuse a U-Net with guidance of its own."""
    require(
        unet.config.time_cond_proj_dim is None,
        f"icfg cannot guide this {name}: its U-Net has guidance distilled into it (time_cond_proj_dim), as in LCM",
    )


def require_no_autoguidance(name: str, guidance: Guidance) -> None:
    """Refuse guidance that needs a second network."""
    require(
        guidance.earlier_step is None,
        f"guidance.earlier_step needs the checkpoints of a run, which {name} lacks; use icfg's own Pipeline",
    )


def require_precision(name: str, guidance: Guidance, dtypes: set[torch.dtype]) -> None:
    """Refuse orders above the first if the rounding of the U-Net's inputs or outputs would drown them."""
    if not any(guidance.strengths()):
        return
    if torch.bfloat16 in dtypes:
        raise UserError(f"this {name} runs in bf16, which is too coarse for the second-order term; use fp16 or fp32")
    factor = amplification(guidance.stencil())
    require(
        torch.float16 not in dtypes or factor <= FP16_AMPLIFICATION,
        f"this {name} runs in fp16, and this guidance amplifies rounding {factor:.0f} times, where "
        f"{FP16_AMPLIFICATION} is the limit; use fp32 with TF32 off, a smaller v, or an m further from 1",
    )
