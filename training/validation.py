"""Looking at the weights during training: the held-out loss, and preview images."""

import math

import torch
from PIL import Image
from torch import Tensor

from icfg.datasets.loader import Batch, Examples, batches
from icfg.diffusion.process import noise_error, uniform_times
from icfg.models.images import to_pil
from icfg.pipeline import Pipeline
from icfg.runtime import processes
from icfg.runtime.seeding import seed_torch
from icfg.storage.records import Row
from icfg.training.sections import TrainConfig
from icfg.training.step import TrainStep

LARGEST_BATCH = 32


class Validator:
    """Runs the weights of a `TrainStep` on validation examples, which are the same every time."""

    def __init__(self, config: TrainConfig, examples: Examples, train_step: TrainStep, pipeline: Pipeline) -> None:
        self._config, self._examples, self._train_step, self._pipeline = config, examples, train_step, pipeline

    def held_out_losses(self) -> Row:
        """Return the error in ε of the raw and the EMA weights, at β = 1. Every rank must call this."""
        count, device = self._config.validation_examples, self._train_step.device
        text_tokens = self._pipeline.network.shapes.text_tokens

        def own_share() -> Tensor:
            totals = torch.zeros(2, dtype=torch.float64, device=device)
            self._train_step.network.eval()
            try:
                for numbers in processes.share(batches(count, min(LARGEST_BATCH, self._config.batch_size))):
                    seed_torch(device, self._examples.seed, numbers.start)
                    totals += self._summed_errors(self._examples.batch(numbers, text_tokens).to(device))
            finally:
                self._train_step.network.train()
            return totals.cpu()

        raw, ema = (torch.stack(processes.all_ranks_gather(own_share)).sum(dim=0) / count).tolist()
        return {"val_loss": raw if math.isfinite(raw) else None, "val_loss_ema": ema if math.isfinite(ema) else None}

    @torch.no_grad()
    def _summed_errors(self, batch: Batch) -> Tensor:
        train_step, process = self._train_step, self._pipeline.process
        x0, text_states = train_step.maker.encode(batch, beta=1.0)
        noise, level = batch.noise[:, 1], process.noise_level(uniform_times(batch.time))
        x_t, target = process.add_noise(x0, noise, level), process.target(x0, noise, level)
        errors = []
        for network in (train_step.network, train_step.ema.network):
            with train_step.autocast():
                output = network(x_t, level.t, text_states)
            errors.append(noise_error(process, output, target, level).sum())
        return torch.stack(errors)

    def previews(self, step: int) -> tuple[list[Image.Image], list[str]]:
        """Generate the preview images with the weights that sampling would choose. Returns them with their prompts."""
        train_step, pipeline = self._train_step, self._pipeline
        network = train_step.ema.network if train_step.ema.config.preferred(step) == "ema" else train_step.network
        pipeline.network.load_state_dict(network.state_dict())
        prompts = [self._examples.caption(number) for number in range(self._config.preview_images)]
        seed_torch(pipeline.device, self._examples.seed)
        return to_pil(pipeline.generate(prompts, pipeline.noise(range(len(prompts))))), prompts
