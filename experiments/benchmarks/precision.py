"""What fp16 does to the terms of guidance, on a trained checkpoint."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor

from icfg.diffusion import Guidance
from icfg.diffusion.guidance import Predict, divided_difference, guide
from icfg.experiments.plans import markdown
from icfg.pipeline import Pipeline

GUIDANCE = Guidance(w=2, v=0.25, m=1.1)  # This is the paper's setting.
TERMS = {
    "first order": divided_difference(GUIDANCE.scales()[:2]),
    "second order": divided_difference(GUIDANCE.scales()),
    "guided prediction": GUIDANCE.stencil(),
}


def precision_table(pipeline: Pipeline, prompts: Sequence[str]) -> str:
    """Tabulate the errors relative to fp32, at the points of the fp32 trajectory."""
    points: list[tuple[Tensor, Tensor]] = []

    def terms(precision: Literal["fp16", "fp32"]) -> list[Tensor]:
        found: list[Tensor] = []

        def observe(epsilon: Predict, z: Tensor, t: Tensor) -> None:
            if precision == "fp32":
                points.append((z, t))
            found.append(torch.stack([guide(epsilon, term, *points[len(found)]).flatten() for term in TERMS.values()]))

        sampler = replace(pipeline.metadata.sampler, precision=precision)
        pipeline.generate(prompts, pipeline.noise(range(len(prompts))), GUIDANCE, sampler, observe)
        return found

    rows = [
        [f"{float(t[0]):.0f}", *(f"{error:.2%}" for error in (half - exact).norm(dim=1) / exact.norm(dim=1))]
        for exact, half, (_, t) in zip(terms("fp32"), terms("fp16"), points, strict=True)
    ]
    return markdown(["t", *TERMS], rows)
