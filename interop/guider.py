"""Our guidance as a guider for the modular pipelines of diffusers."""

from dataclasses import asdict
from typing import Any

import torch
from diffusers.guiders.guider_utils import BaseGuidance, GuiderOutput
from diffusers.modular_pipelines.modular_pipeline import BlockState

from icfg.diffusion.guidance import Guidance, Stencil
from icfg.interop.limits import require_no_autoguidance, require_precision, require_undistilled
from icfg.interop.progress import has_intervals
from icfg.interop.stencils import combine, input_at, stencil_for
from icfg.runtime.errors import require

_NAME = "StableDiffusionXLModularPipeline"
_INPUTS = {"prompt_embeds", "text_embeds", "time_ids", "image_embeds"}  # What the loop of that pipeline hands over.


class ICFGGuider(BaseGuidance):
    """A guider for SDXL's modular pipeline: `pipeline.update_components(guider=ICFGGuider(Guidance(w=2, v=0.25)))`.

    Args:
        guidance: The guidance, or a dict of its fields as in a saved config.
        guidance_rescale: As in diffusers' own guiders.
    """

    _input_predictions: list[str] = []  # noqa: RUF012  The predictions go by scale, and have no fixed names.

    def __init__(self, guidance: Guidance | dict[str, Any], guidance_rescale: float = 0.0) -> None:
        if isinstance(guidance, dict):  # JSON has turned the tuples into lists.
            fields: dict[str, Any] = {key: tuple(x) if isinstance(x, list) else x for key, x in guidance.items()}
            guidance = Guidance(**fields)
        require(isinstance(guidance, Guidance), f"ICFGGuider takes a Guidance, not {type(guidance).__name__}")
        require(
            not guidance.negative and guidance.space == "all",
            f"a guider of {_NAME} never sees the text, so it cannot use guidance.negative or the guidance.space nouns; "
            "give a negative prompt to the call as negative_prompt",
        )
        require_no_autoguidance(_NAME, guidance)
        super().__init__()
        self.register_to_config(guidance=asdict(guidance), guidance_rescale=guidance_rescale)
        self.guidance, self.guidance_rescale = guidance, guidance_rescale
        self._stencil: Stencil = {}  # That of the current step. It is empty if the pipeline is not SDXL's.

    @property
    def guidance_scale(self) -> float:
        """The first-order strength, as diffusers counts it."""
        return 1 + self.guidance.w

    @property
    def num_conditions(self) -> int:
        """At least 2, whatever the last step took, because the pipeline encodes the negative prompt only then."""
        return max(2, len(self.guidance.stencil()))

    @property
    def is_conditional(self) -> bool:
        """Whether the current evaluation is at a scale above 0. In guess mode, ControlNet acts only on those."""
        return list(self._stencil)[self._count_prepared - 1] != 0

    def prepare_inputs(self, data: dict[str, Any]) -> list[BlockState]:
        """Return the network's inputs at each point of this step's stencil. `data` has (positive, negative) pairs."""
        if data.keys() != _INPUTS:  # It is refused in `prepare_models`, which learns the name of the network.
            self._stencil = {}
            return [self._prepare_batch(data, 0, "pred_cond")]
        require(
            all(positive is None or negative is not None for positive, negative in data.values()),
            f"{_NAME} lacks the negative embeddings; encode the prompts with this guider in place",
        )
        stencil = stencil_for(self.guidance, self._progress(), self.guidance_rescale) if self._enabled else {1.0: 1.0}
        # In guess mode, the pipeline needs a conditional evaluation before the one at scale 0.
        self._stencil = dict(sorted(stencil.items(), key=lambda item: item[0] == 0))
        return [
            BlockState(**{name: input_at(scale, name, *pair) for name, pair in data.items()}) for scale in self._stencil
        ]

    def prepare_inputs_from_block_state(self, data: BlockState, input_fields: dict[str, Any]) -> list[BlockState]:
        """Only the pipelines of other models call this, and `prepare_models` refuses them."""
        self._stencil = {}
        return [self._prepare_batch_from_block_state(input_fields, data, 0, "pred_cond")]

    def prepare_models(self, denoiser: torch.nn.Module) -> None:
        network = type(getattr(denoiser, "_orig_mod", denoiser)).__name__  # torch.compile wraps it.
        require(self._stencil, f"ICFGGuider cannot serve the pipeline of {network}; it serves {_NAME}")
        require_undistilled(_NAME, denoiser)
        super().prepare_models(denoiser)

    def __call__(self, data: list[BlockState]) -> GuiderOutput:
        """Return the guided prediction, once the pipeline has put a `noise_pred` into each of the inputs."""
        require(self._stencil, f"ICFGGuider cannot serve this pipeline; it serves {_NAME}")
        predictions = {scale: batch.noise_pred for scale, batch in zip(self._stencil, data, strict=True)}
        require_precision(_NAME, self.guidance, {data[0].prompt_embeds.dtype, data[0].noise_pred.dtype})
        guided = combine(self.guidance, self._stencil, torch.cat(list(predictions.values())), self.guidance_rescale)
        return GuiderOutput(pred=guided, pred_cond=predictions.get(1.0), pred_uncond=predictions.get(0.0))

    def _progress(self) -> float | None:
        if not has_intervals(self.guidance):
            return None
        require(
            self._step < self._num_inference_steps,
            f"the scheduler of this {_NAME} makes more evaluations than steps, so a guider cannot place "
            "guidance.interval or guidance.second_order_interval; use another scheduler, or use_icfg",
        )
        return self._step / self._num_inference_steps
