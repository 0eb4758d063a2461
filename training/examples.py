"""Lines 3 to 7 of Algorithm 1: from a stored batch to clean latents, scaled conditions, times and noise."""

import torch
from torch import Tensor

from icfg.datasets.loader import Batch
from icfg.diffusion.cone import cone
from icfg.diffusion.policy import PolicyConfig
from icfg.models.autoencoder import draw_latents
from icfg.pipeline import Pipeline
from icfg.runtime.precision import inference_precision
from icfg.training.objective import TrainingExamples


class ExampleMaker:
    """Prepares batches on the device, with the pipeline's text encoder, latent normalization and process."""

    def __init__(self, pipeline: Pipeline, policy: PolicyConfig, r_mean: float) -> None:
        self._policy, self._r_mean = policy, r_mean
        self._process, self._text_encoder, self._device = pipeline.process, pipeline.text_encoder, pipeline.device
        self._latent_offset, self._latent_gain = pipeline.latent_offset, pipeline.latent_gain
        empty_caption = self._text_encoder.token_batch([""], pipeline.network.shapes.text_tokens)
        with torch.no_grad(), inference_precision(self._device):
            self._c0 = self._text_encoder(empty_caption.to(self._device))
        self._compiled_encode = self.encode

    def compile(self) -> None:
        self._compiled_encode = torch.compile(self.encode, dynamic=False)

    def scales(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return each example's β, and whether a bound changed it."""
        return self._policy.scales(batch.r, self._r_mean, batch.drop)

    @torch.no_grad()
    def encode(self, batch: Batch, beta: Tensor | float) -> tuple[Tensor, Tensor]:
        """Return the clean latents, and the conditions at scale β."""
        x0 = (draw_latents(batch.moments, batch.noise[:, 0]) - self._latent_offset) * self._latent_gain
        with inference_precision(self._device):
            c = batch.text if batch.text.is_floating_point() else self._text_encoder(batch.text)
        return x0, cone(c, self._c0, beta)

    def for_training(self, step: int, batch: Batch, beta: Tensor, plain: bool = False) -> TrainingExamples:
        """Prepare a micro-batch. `plain` avoids the compiled code, which serves only the step's own shapes."""
        x0, text_states = self.encode(batch, beta) if plain else self._compiled_encode(batch, beta)
        return TrainingExamples(
            x0=x0,
            noise=batch.noise[:, 1],
            level=self._process.noise_level(self._process.sample_time(batch.time).float()),
            text_states=text_states,
            r=batch.r,
            beta=beta,
            features=batch.features,
            step=torch.full((), step, device=self._device),
        )
