"""One call of an ordinary pipeline of diffusers, with our guidance.

The pipeline's own loop runs with CFG on, so its inputs and callbacks have their usual form. It is given an overlay as
`self`, whose networks turn CFG's two copies of the batch into one copy for each point of the stencil. The U-Net answers
with the guided prediction in both halves, so CFG's formula returns that prediction at any scale. The real pipeline
keeps its real networks throughout, so nothing has to be put back, and other users of those networks notice nothing.
"""

from collections.abc import Callable
from functools import cached_property
from inspect import signature
from typing import Any

import torch
from torch import Tensor

from icfg.diffusion.guidance import Guidance, Stencil
from icfg.interop.limits import require_no_autoguidance, require_precision, require_undistilled
from icfg.interop.progress import has_intervals, progress_of_evaluations
from icfg.interop.stencils import combine, input_at, stencil_for
from icfg.models.nouns import noun_mask
from icfg.models.text_encoder import TextEncoder
from icfg.runtime.errors import require, warn

_NEGATIVES = ("negative_prompt", "negative_prompt_2", "negative_prompt_embeds", "negative_pooled_prompt_embeds")
_PAIRED = {"encoder_hidden_states", "controlnet_cond", "added_cond_kwargs"}  # These hold CFG's two copies.
_ATTENTION_OPTIONS = {"scale", "ip_adapter_masks"}  # These hold for every row of a batch, however many there are.


def require_guidable(pipeline: Any, guidance: Guidance) -> None:
    """Refuse what is known to fail before the arguments of a call are known."""
    name = type(pipeline).__name__
    require_undistilled(name, pipeline.unet)
    require_no_autoguidance(name, guidance)
    require(
        guidance.space == "all" or "XL" not in name,
        f"{name} cannot use the guidance.space nouns, because SDXL's pooled embedding has no tokens",
    )


class _Overlay:
    """Stands for an object, with some of its attributes replaced. The object's methods still see the object itself."""

    def __init__(self, target: Any, **replaced: Any) -> None:
        vars(self).update(replaced, _target=target)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._target, name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # The pipelines tell the kinds of ControlNet apart with isinstance.
        return type(self._target)


class _Tokenizer(TextEncoder):
    """A pipeline's tokenizer, in the form that `noun_mask` takes."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__()
        self._tokenizer, self.end_token = tokenizer, tokenizer.eos_token_id

    def tokenize(self, text: str) -> list[int]:
        return self._tokenizer(text, verbose=False).input_ids


class GuidedCall:
    """The state of one call. `loop` is the `__call__` of the pipeline's original class."""

    def __init__(self, pipeline: Any, guidance: Guidance, loop: Callable[..., Any]) -> None:
        require_guidable(pipeline, guidance)
        self._pipeline, self._guidance, self._loop = pipeline, guidance, loop
        self._name = type(pipeline).__name__
        self._cfg_scale = 1 + guidance.w if 1 + guidance.w > 1 else 2.0  # Any scale above 1 keeps CFG on.
        self._nouns: Tensor | None = None
        self._first_states: Tensor | None = None
        self._given_rescale = 0.0
        self._evaluations = 0

    def run(self, *args: Any, **kwargs: Any) -> Any:
        """Call the pipeline with these arguments."""
        pipeline = self._pipeline
        replaced = {"unet": _Overlay(pipeline.unet, forward=self._unet)}
        if hasattr(pipeline, "controlnet"):
            replaced["controlnet"] = _Overlay(pipeline.controlnet, forward=self._controlnet)
        call = signature(self._loop).bind(_Overlay(pipeline, **replaced), *args, **kwargs)
        self._check(call.arguments)
        self._set_scale(call.arguments)
        self._set_negative(call.arguments)
        self._set_callback(call.arguments)
        self._given_rescale = call.arguments.get("guidance_rescale", 0.0)
        if self._guidance.space == "nouns":
            self._nouns = self._noun_mask(call.arguments)
        result = self._loop(*call.args, **call.kwargs)
        require(
            self._evaluations or pipeline.interrupt,
            f"{self._name} made no guided step; it had no steps, or icfg does not know this version of diffusers",
        )
        return result

    def _check(self, arguments: dict[str, Any]) -> None:
        unknown = set(arguments.get("cross_attention_kwargs") or {}) - _ATTENTION_OPTIONS
        require(not unknown, f"icfg cannot guide {self._name} with {sorted(unknown)} in cross_attention_kwargs")
        is_split = any(arguments.get(name) is not None for name in ("denoising_start", "denoising_end"))
        require(
            not (is_split and has_intervals(self._guidance)),
            f"with denoising_start or denoising_end, {self._name} runs only a part of the steps; leave out "
            "guidance.interval and guidance.second_order_interval, and give each part its own guidance",
        )

    def _set_scale(self, arguments: dict[str, Any]) -> None:
        given, w = arguments.get("guidance_scale"), self._guidance.w
        if given is not None and abs(given - (1 + w)) > 1e-6:
            warn(f"{self._name} ignores guidance_scale={given}, because use_icfg has set w={w}")
        arguments["guidance_scale"] = self._cfg_scale

    def _set_negative(self, arguments: dict[str, Any]) -> None:
        negative = self._guidance.negative
        if not negative:
            return
        for name in _NEGATIVES:
            given = arguments.get(name)
            require(
                given is None or (isinstance(given, str) and given == negative),
                f"{self._name} was given both {name} and guidance.negative; leave out one of them",
            )
        prompts = arguments.get("prompt")
        prompts = arguments.get("prompt_embeds") if prompts is None else prompts
        arguments["negative_prompt"] = [negative] * len(prompts) if isinstance(prompts, list | Tensor) else negative

    def _set_callback(self, arguments: dict[str, Any]) -> None:
        """Give the callback the real pipeline, and not the overlay."""
        callback = arguments.get("callback_on_step_end")
        if callback is None:
            return
        from diffusers.callbacks import MultiPipelineCallbacks, PipelineCallback

        if isinstance(callback, PipelineCallback | MultiPipelineCallbacks):
            arguments["callback_on_step_end_tensor_inputs"] = callback.tensor_inputs
        arguments["callback_on_step_end"] = lambda overlay, *others: callback(self._pipeline, *others)

    def _noun_mask(self, arguments: dict[str, Any]) -> Tensor:
        prompt, tokenizer = arguments.get("prompt"), self._pipeline.tokenizer
        require(prompt is not None, f"for the guidance.space nouns, {self._name} needs prompt, and not prompt_embeds")
        # Textual inversion may turn one token into several.
        prompts = self._pipeline.maybe_convert_prompt([prompt] if isinstance(prompt, str) else prompt, tokenizer)
        mask = noun_mask(prompts, _Tokenizer(tokenizer), tokenizer.model_max_length, self._guidance.words)
        return mask.repeat_interleave(arguments.get("num_images_per_prompt", 1), 0).to(self._pipeline._execution_device)

    @cached_property
    def _progress(self) -> list[float]:
        return progress_of_evaluations(self._name, self._pipeline.scheduler, self._pipeline.num_timesteps)

    @property
    def _rescale(self) -> float:
        """The strength of rescaling, which a callback may change. The loop's own has no effect on equal halves."""
        return getattr(self._pipeline, "guidance_rescale", self._given_rescale)

    def _stencil(self) -> Stencil | None:
        """Return the stencil of this evaluation, or None if a callback has turned guidance off."""
        if not self._pipeline.do_classifier_free_guidance:
            return None
        require(
            self._pipeline.guidance_scale == self._cfg_scale,
            f"a callback changed the guidance scale of {self._name}, which use_icfg would ignore; a callback may only "
            "turn guidance off",
        )
        progress = self._progress[self._evaluations] if has_intervals(self._guidance) else None
        return stencil_for(self._guidance, progress, self._rescale)

    def _spread(self, stencil: Stencil, name: str, pair: Any) -> Any:
        """Turn an input with CFG's two copies of the batch into one with a copy for each point of the stencil."""
        if pair is None:
            return None
        if isinstance(pair, dict):
            return {key: self._spread(stencil, key, value) for key, value in pair.items()}
        if isinstance(pair, list):
            return [self._spread(stencil, name, each) for each in pair]
        negative, positive = pair.chunk(2)
        nouns = self._nouns if name == "encoder_hidden_states" else None
        return torch.cat([input_at(scale, name, positive, negative, nouns) for scale in stencil])

    def _evaluate(self, network: Any, stencil: Stencil | None, latents: Tensor, t: Any, inputs: dict[str, Any]) -> Any:
        if stencil is None:
            return network(latents, t, **inputs)
        require(
            len(inputs["encoder_hidden_states"]) == len(latents),
            f"{self._name} needs a negative and a positive row of prompt_embeds for each image",
        )
        if self._nouns is not None:
            self._check_same_prompts(inputs["encoder_hidden_states"])
        spread = {name: self._spread(stencil, name, inputs[name]) for name in _PAIRED & inputs.keys()}
        return network(self._spread(stencil, "latents", latents), t, **inputs | spread)

    def _controlnet(self, latents: Tensor, t: Any, **inputs: Any) -> Any:
        """Return residuals with a copy for each point of the stencil. The loop hands them to the U-Net unchanged."""
        require(
            not inputs["guess_mode"],
            f"icfg cannot guide {self._name} with guess_mode, or with a ControlNet that has global_pool_conditions",
        )
        return self._evaluate(self._pipeline.controlnet, self._stencil(), latents, t, inputs)

    def _unet(self, latents: Tensor, t: Any, **inputs: Any) -> tuple[Tensor]:
        if not self._evaluations:
            self._check_sizes((inputs.get("added_cond_kwargs") or {}).get("time_ids"))
        stencil = self._stencil()
        (predictions,) = self._evaluate(self._pipeline.unet, stencil, latents, t, inputs)
        self._evaluations += 1
        if stencil is None:
            return (predictions,)
        require_precision(self._name, self._guidance, {inputs["encoder_hidden_states"].dtype, predictions.dtype})
        return (torch.cat([combine(self._guidance, stencil, predictions, self._rescale)] * 2),)

    def _check_same_prompts(self, states: Tensor) -> None:
        if self._first_states is None:
            self._first_states = states.clone()
        require(
            torch.equal(states, self._first_states),
            f"a callback changed the prompt_embeds of {self._name}, so the guidance.space nouns has lost its nouns",
        )

    def _check_sizes(self, time_ids: Tensor | None) -> None:
        """Some SDXL pipelines alternate the negative and positive sizes, where all else has the negative half first."""
        require(
            time_ids is None or all((half == half[0]).all() for half in time_ids.chunk(2)),
            f"in a batch, {self._name} gives the negative sizes or scores to the wrong images; leave them out, or make "
            "one image in each call",
        )
