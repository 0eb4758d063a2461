"""Prompts and seeds in, images out. Sampling, previews and evaluation all go through here."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from icfg.diffusion import Guidance, SamplerConfig
from icfg.diffusion.cone import cone
from icfg.diffusion.denoiser import Denoiser
from icfg.diffusion.guidance import FP16_AMPLIFICATION, Earlier, Point, Predict, amplification, guide
from icfg.diffusion.policy import advice_against
from icfg.diffusion.process import NoisePrediction
from icfg.interop.switch import use_icfg as use_icfg
from icfg.models.autoencoder import Autoencoder, autoencoder_batch_size, load_autoencoder, redo_overflowed, to_uint8
from icfg.models.backbone import Backbone
from icfg.models.decoder_exchange import AutoencoderIdentity, require_same_encoder
from icfg.models.images import to_pil
from icfg.models.nouns import noun_mask
from icfg.models.registry import InputShapes
from icfg.models.text_encoder import TextEncoder, load_text_encoder
from icfg.runtime.compilation import compiled_for, cuda_graphed
from icfg.runtime.devices import default_device
from icfg.runtime.errors import require, warn, warn_for_all
from icfg.runtime.nested import Settings
from icfg.runtime.precision import HalvedWeights, inference_precision, is_half, without_tf32
from icfg.runtime.sections import require_registered, require_used, updated
from icfg.runtime.seeding import seeded
from icfg.runtime.texts import tidy
from icfg.storage.checkpoint import Checkpoint, Tensors
from icfg.storage.locate import Loaded, load_weights, read_weights
from icfg.storage.metadata import CheckpointMetadata
from icfg.storage.search import check_weights, earlier_checkpoint
from icfg.storage.steps import select_weights

CUDA_GRAPH_ROWS = 12  # Batches of up to this many prompts times scales are replayed as CUDA graphs.
DECODE_BATCH = 10  # The decoder's activations are a hundred times the U-ViT's, so it takes smaller batches.

Observer = Callable[[Predict, Tensor, Tensor], None]


class Pipeline:
    """A backbone with its encoders. `metadata` holds its process, and the default guidance and sampler."""

    def __init__(
        self,
        network: Backbone,
        text_encoder: TextEncoder,
        autoencoder: Autoencoder,
        metadata: CheckpointMetadata,
        device: torch.device,
    ) -> None:
        frozen = [*network.frozen_matrices(), *text_encoder.frozen_matrices()]
        self.halved_weights = HalvedWeights(frozen if device.type == "cuda" else [])
        self.network, self.text_encoder = network.to(device).eval(), text_encoder.to(device)
        self.autoencoder, self.metadata, self.device = autoencoder.to(device), metadata, device
        self.process = metadata.model.process
        self.latent_offset, self.latent_gain = metadata.latent_normalization.create_offset_and_gain(device)
        self.network_evaluations = 0  # For each image of the last batch.
        self.checkpoint: Checkpoint | None = None  # Where the weights came from. Autoguidance looks beside it.
        self._has_advised = False
        self._cut_prompts: set[str] = set()  # Each gets one warning.
        self._forward: Callable[..., Tensor] = self.network
        self._accelerated: Callable[[Backbone], Callable[..., Tensor]] = lambda network: network
        # The network of autoguidance, after its cache key: the checkpoint directory, the step and the weights.
        self._earlier: tuple[object, Callable[..., Tensor]] | None = None
        self._decode: Callable[..., Tensor] = self.autoencoder.decode
        self._decode_batch = autoencoder_batch_size(DECODE_BATCH, metadata.resolution)

    @classmethod
    def from_pretrained(
        cls,
        path: str | Path,
        *,
        step: int | str = "last",
        weights: str | None = None,
        device: torch.device | str | None = None,
        autoencoder: str | None = None,
        clip: str | None = None,
        stable_diffusion: str | None = None,
        cuda_graphs: bool = True,
    ) -> "Pipeline":
        """Load a run or a checkpoint. An export or Stable Diffusion may be given by folder or by hub name.

        `step` is "last", "best" or a number. `weights` is "ema", "model" or, as in "ema-0.07", a post-hoc EMA.
        With "best", it defaults to the weights that were scored.
        `autoencoder`, `clip` and `stable_diffusion` say where those have moved. An `autoencoder` with the same
        encoder and another decoder is accepted too.
        """
        path, weights = select_weights(path, step, weights)
        check_weights(path, weights)
        loaded = load_weights(path, weights).warn_of_early_ema()
        encoders = {role: name for role, name in (("autoencoder", autoencoder), ("clip", clip)) if name}
        places: Settings = {"encoders": encoders}
        if stable_diffusion:
            places["model"] = {"stable_diffusion": stable_diffusion}
        pipeline = cls.from_loaded(loaded, loaded.checkpoint.metadata.moved(places), device)
        return pipeline.use_cuda_graphs() if cuda_graphs else pipeline

    @classmethod
    def from_loaded(
        cls, loaded: Loaded, metadata: CheckpointMetadata, device: torch.device | str | None = None
    ) -> "Pipeline":
        """Make a pipeline that knows the checkpoint which its weights came from."""
        pipeline = cls.from_weights(loaded.tensors, metadata, device, loaded.checkpoint.metadata.autoencoder_identity)
        if isinstance(loaded.checkpoint, Checkpoint):
            pipeline.checkpoint = loaded.checkpoint
        return pipeline

    @classmethod
    def from_weights(
        cls,
        tensors: Tensors,
        metadata: CheckpointMetadata,
        device: torch.device | str | None = None,
        training_autoencoder: AutoencoderIdentity | None = None,
    ) -> "Pipeline":
        """Load the encoders that `metadata` names, and refuse them unless they are those of training.

        The decoder may differ from that of `training_autoencoder`. The pipeline's metadata has the fingerprint of the
        autoencoder that it uses, so that scores with another decoder get another protocol.
        """
        require_registered(metadata.model, metadata.encoders, metadata.sampler)
        metadata.warn_of_edited_plugins(metadata.model, metadata.encoders)
        backbone, encoders = metadata.model.backbone_config, metadata.encoders
        autoencoder, text_encoder = load_autoencoder(encoders.autoencoder), load_text_encoder(backbone, encoders)
        require_same_encoder(
            autoencoder,
            training_autoencoder or metadata.autoencoder_identity,
            f"{encoders.autoencoder} has other weights than in training",
        )
        metadata = metadata.with_autoencoder(autoencoder)
        require(
            text_encoder.fingerprint == metadata.fingerprints["clip"],
            "the text encoder, or the pretrained model that it belongs to, has other weights than in training",
        )
        with seeded(0):  # Building a network draws weights, which must not disturb the caller's random numbers.
            network = backbone.load(input_shapes(metadata, autoencoder, text_encoder), tensors)
        return cls(network, text_encoder, autoencoder, metadata, torch.device(device or default_device()))

    def use_cuda_graphs(self) -> "Pipeline":
        """On CUDA, run batches of a few prompts as graphs. This pays off within the first image."""
        self._accelerate(lambda network: cuda_graphed(network, CUDA_GRAPH_ROWS))
        return self

    def compile(self, batch_size: int) -> None:
        """Compile for batches of this size. This pays off from a few thousand images on."""
        self._accelerate(lambda network: compiled_for(network, batch_size))
        self._decode = compiled_for(self.autoencoder.decode, self._decode_batch)

    def _accelerate(self, accelerated: Callable[[Backbone], Callable[..., Tensor]]) -> None:
        self._accelerated, self._forward, self._earlier = accelerated, accelerated(self.network), None

    def _earlier_forward(self, step: int, weights_name: str | None) -> Callable[..., Tensor]:
        """Return the network of autoguidance, from `step` of the same run. None selects its preferred weights."""
        key = self.checkpoint and self.checkpoint.folder, step, weights_name
        if self._earlier is None or self._earlier[0] != key:
            earlier = earlier_checkpoint(self.checkpoint, step)
            weights_name = weights_name or earlier.metadata.preferred
            earlier.warn_of_early_ema(weights_name)
            weights = read_weights(earlier, weights_name)
            with seeded(0):
                network = self.metadata.model.backbone_config.load(self.network.shapes, weights)
            self._earlier = key, self._accelerated(network.to(self.device).eval())
        return self._earlier[1]

    def __call__(
        self,
        prompts: str | Sequence[str],
        seed: int | Sequence[int] = 0,
        steps: int | None = None,
        guidance: Guidance | None = None,
        *,
        solver: str | None = None,
        solver_settings: Settings | None = None,
        noise: Tensor | None = None,
        batch_size: int = 50,
    ) -> list[Image.Image]:
        """Generate one image for each prompt. Prompt i takes seed + i, or `seed[i]`, or row i of `noise`."""
        prompts = [tidy(prompt, "a prompt") for prompt in ([prompts] if isinstance(prompts, str) else prompts)]
        seeds = seed if isinstance(seed, Sequence) else range(seed, seed + len(prompts))
        require(len(seeds) == len(prompts), f"there are {len(prompts)} prompts but {len(seeds)} seeds")
        require(batch_size > 0, f"batch_size must be at least 1, not {batch_size}")
        shape = (len(prompts), *self.network.shapes.latent)
        require(noise is None or noise.shape == shape, f"noise must have the shape {shape}")
        limit = self.network.shapes.text_tokens
        for prompt in dict.fromkeys([*prompts, (guidance or self.metadata.guidance).negative]):
            if prompt not in self._cut_prompts and len(self.text_encoder.tokenize(prompt)) > limit:
                self._cut_prompts.add(prompt)
                readable = limit - len(self.text_encoder.tokenize(""))  # The start and end tokens take places too.
                warn(f"only the first {readable} tokens of this prompt are read: {prompt[:60]!r}")
        given = {name: value for name, value in (("solver", solver), ("steps", steps)) if value is not None}
        sampler = updated(self.metadata.sampler, given | (solver_settings or {}))
        require_used(solver_settings or {}, sampler)

        images: list[Image.Image] = []
        for start in range(0, len(prompts), batch_size):
            rows = slice(start, start + batch_size)
            z = self.noise(seeds[rows]) if noise is None else noise[rows]
            images += to_pil(self.generate(prompts[rows], z, guidance, sampler))
        return images

    def noise(self, seeds: Sequence[int]) -> Tensor:
        """Return each seed's noise, which is the same on every device and in any batch."""
        require(min(seeds) >= 0, "a seed must not be negative")
        shape = self.network.shapes.latent
        return torch.from_numpy(
            np.stack([np.random.default_rng(seed).standard_normal(shape, np.float32) for seed in seeds])
        )

    def precision(
        self, guidance: Guidance | None = None, sampler: SamplerConfig | None = None
    ) -> Literal["fp16", "fp32"]:
        """Return what the networks run in. `auto` avoids fp16 if the stencil would amplify its rounding too much."""
        guidance, sampler = self._resolve_guidance(guidance), sampler or self.metadata.sampler
        stencils = (guidance.stencil(step / sampler.steps) for step in range(sampler.steps))
        if sampler.precision == "auto" and max(map(amplification, stencils)) > FP16_AMPLIFICATION:
            return "fp32"
        return "fp16" if is_half(self.device, sampler.precision) else "fp32"

    @torch.no_grad()
    def generate(
        self,
        prompts: Sequence[str],
        noise: Tensor,
        guidance: Guidance | None = None,
        sampler: SamplerConfig | None = None,
        observe: Observer | None = None,
    ) -> Tensor:
        """Run Algorithm 3 on one batch. Returns uint8 images, (batch, 3, side, side), on the device.

        `observe(predict, z, t)` is called at each point of the trajectory, with the function that `guide` takes.
        """
        guidance, sampler = self._resolve_guidance(guidance), sampler or self.metadata.sampler
        precision = self.precision(guidance, sampler)
        if precision == "fp32":
            self.halved_weights.restore()
        self.network_evaluations = 0
        if not self._has_advised and (advice := advice_against(guidance, self.metadata.policy_name)):
            self._has_advised = True
            warn_for_all(advice)

        with without_tf32():  # TF32 would round the output layers as fp16 does.
            predict = self._noise_predictor(prompts, guidance, precision)

            def guided_noise(z: Tensor, t: Tensor, progress: float) -> Tensor:
                if observe:
                    observe(predict, z, t)
                stencil = guidance.stencil(progress)
                self.network_evaluations += len(stencil)
                return guide(predict, stencil, z, t)

            noise = noise.to(self.device, torch.float32)
            z = Denoiser(guided_noise, self.process, noise, self.network.scheduler_options()).sample(sampler)
        return self._to_images(z, precision)

    def _resolve_guidance(self, guidance: Guidance | None) -> Guidance:
        return (guidance or self.metadata.guidance).resolve(self.metadata.default_v)

    def _noise_predictor(self, prompts: Sequence[str], guidance: Guidance, precision: str) -> Predict:
        """Encode the prompts. Returns a function that predicts ε at several scales of their conditions."""
        length, encoder = self.network.shapes.text_tokens, self.text_encoder
        tokens = encoder.token_batch([guidance.negative, *prompts], length).to(self.device)
        nouns = None
        if guidance.space == "nouns":
            nouns = noun_mask(prompts, encoder, length, guidance.words).to(self.device)
        with inference_precision(self.device, precision):
            c0, c = encoder(tokens).split([1, len(prompts)])
        conditions: dict[tuple[Point, ...], Tensor] = {}
        earlier_step = guidance.earlier_step
        earlier_forward = self._earlier_forward(earlier_step, guidance.earlier_weights) if earlier_step else None

        def predict(z: Tensor, t: Tensor, points: tuple[Point, ...]) -> Tensor:
            if points not in conditions:
                scales = [point.scale if isinstance(point, Earlier) else point for point in points]
                conditions[points] = torch.cat([cone(c, c0, beta, nouns) for beta in scales])
            inputs = z, t, conditions[points]
            with inference_precision(self.device, precision):
                if earlier_forward and isinstance(points[-1], Earlier):
                    output = earlier_forward(*(each[-len(prompts) :] for each in inputs))
                    if len(points) > 1:
                        output = torch.cat([self._forward(*(each[: -len(prompts)] for each in inputs)), output])
                else:
                    output = self._forward(*inputs)
            if type(self.process) is NoisePrediction:  # Looking up α and σ would launch a dozen kernels for nothing.
                return output
            return self.process.to_noise(output, z, self.process.noise_level(t))

        return predict

    def _to_images(self, z: Tensor, precision: str) -> Tensor:
        latents = z / self.latent_gain + self.latent_offset
        with inference_precision(self.device, precision):
            pixels = torch.cat([self._decode(chunk) for chunk in latents.split(self._decode_batch)])
        pixels = redo_overflowed(pixels, latents, self.autoencoder.decode)
        fp16_remedy = "if fp16 overflowed, set sampler.precision to fp32"
        remedy = fp16_remedy if precision == "fp16" else "check that the solver does not divide by σ = 0 or by α = 0"
        require(pixels.isfinite().all(), f"the images are not finite; {remedy}")
        return to_uint8(pixels)


def input_shapes(metadata: CheckpointMetadata, autoencoder: Autoencoder, text_encoder: TextEncoder) -> InputShapes:
    """Return the sizes of what these encoders hand to the backbone."""
    size = metadata.resolution // autoencoder.stride
    return InputShapes(autoencoder.channels, size, metadata.model.text_tokens, text_encoder.width)


def __getattr__(name: str) -> type:
    """Export `ICFGGuider` on first use, because its base class takes seconds to import."""
    if name != "ICFGGuider":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from icfg.interop.guider import ICFGGuider

    return ICFGGuider
