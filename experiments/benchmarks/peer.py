"""The baseline: the official U-ViT scripts' way of doing each job, around the network and solver of a checkout.

The scripts themselves need CUDA and downloads, so their steps are restated here. Without a checkout, our network and
solver stand in. The autoencoder, CLIP and Inception are always ours, run plainly.
"""

import copy
import importlib
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import scipy.linalg
import torch
from PIL import Image
from torch import Tensor, nn
from torchvision.utils import save_image

from icfg.datasets.images import crop_image
from icfg.datasets.loader import batches
from icfg.datasets.manifest import Dataset
from icfg.datasets.sources import open_source
from icfg.diffusion import solve
from icfg.diffusion.process import TIMESTEPS, NoisePrediction
from icfg.diffusion.schedule import BETAS
from icfg.evaluation.extraction import load_extractors, on_device
from icfg.evaluation.metrics import MetricContext
from icfg.evaluation.reference import load_reference
from icfg.experiments.benchmarks.measure import timed
from icfg.experiments.benchmarks.workload import Workload
from icfg.models import UViT, clip
from icfg.models.autoencoder import Vae, draw_latents
from icfg.models.registry import InputShapes
from icfg.models.uvit_config import UViTConfig
from icfg.runtime.devices import default_device
from icfg.runtime.precision import training_dtype

SAMPLING_BATCH = 50


class Peer:
    """The baseline's network, text tower and sampler."""

    def __init__(self, workload: Workload, checkout: Path | None, tuned: bool) -> None:
        self.config, self.device, self._checkout = workload.config(), default_device(), checkout
        self.dataset = Dataset(workload.folder / "data")
        self.text = clip.ClipText(self.config.encoders.clip).to(self.device).requires_grad_(False)
        self.shape = channels, size, _ = self.dataset.manifest.latent_shape
        model, text_width = UViTConfig(**self.config.model.options), self.states([""]).shape[-1]
        self.network: nn.Module
        if checkout is None:
            self.network = UViT(model, InputShapes(channels, size, text_width=text_width))
        else:
            sys.path.append(str(checkout))
            official = importlib.import_module("libs.uvit_t2i")
            if tuned:  # Its xformers branch is the one that does not cast to float32.
                vars(official).update(ATTENTION_MODE="xformers", xformers=_Sdpa)
            sizes = {"embed_dim": model.width, "depth": model.depth, "num_heads": model.heads}
            self.network = official.UViT(size, model.patch_size, channels, clip_dim=text_width, **sizes)
        self.network.to(self.device)
        if tuned and workload.cuda and not workload.quick:
            self.network.compile()

    def autocast(self, dtype: torch.dtype = torch.float16) -> torch.autocast:
        return torch.autocast(self.device.type, dtype, enabled=self.device.type == "cuda")

    def states(self, captions: list[str]) -> Tensor:
        return self.text.tower(self.text.token_batch(captions, 77).to(self.device))

    def sampler(self) -> Callable[[Tensor], Tensor]:
        """Return a function from text states to images in [0, 1]. It calls the network twice for each prediction."""
        vae, empty = _plain_vae(self.config.encoders.autoencoder), self.states([""])
        latent_scale = self.config.encoders.latent_scale
        assert latent_scale is not None, "the benchmark's config must set encoders.latent_scale"

        @torch.no_grad()
        def sample(states: Tensor) -> Tensor:
            def predict(x: Tensor, t: Tensor) -> Tensor:
                with self.autocast():
                    c, c0 = (self.network(x, t, text).float() for text in (states, empty.expand_as(states)))
                return c + self.config.guidance.w * (c - c0)

            noise, steps = torch.randn(len(states), *self.shape, device=self.device), self.config.sampler.steps
            if self._checkout is None:
                latents = solve(predict, noise, steps)
            else:
                official = importlib.import_module("dpm_solver_pp")
                schedule = official.NoiseScheduleVP("discrete", betas=noise.new_tensor(BETAS))
                solver = official.DPM_Solver(lambda x, t: predict(x, t * TIMESTEPS), schedule, predict_x0=True)
                latents = solver.sample(noise, steps=steps, eps=1 / TIMESTEPS, T=1.0)
            with self.autocast():
                return (vae.decode(latents / latent_scale).sample / 2 + 0.5).clamp(0, 1)

        return sample


class _Sdpa:
    """Answers to `xformers.ops.memory_efficient_attention`."""

    class ops:
        """The namespace that the official code calls."""

        @staticmethod
        def memory_efficient_attention(*qkv: Tensor) -> Tensor:
            q, k, v = (part.transpose(1, 2) for part in qkv)
            return nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2)


def _plain_vae(name: str) -> Any:
    return Vae(name).vae.to(default_device(), memory_format=torch.contiguous_format).requires_grad_(False)


def training(workload: Workload, checkout: Path | None, batch_size: int, tuned: bool) -> float:
    """Time one step. It is fed moments and stored text states from host memory: its file reading is not counted."""
    peer = Peer(workload, checkout, tuned)
    network, device, settings = peer.network, peer.device, peer.config.optimizer
    ema, process = copy.deepcopy(network).requires_grad_(False), NoisePrediction()
    optimizer = torch.optim.AdamW(network.parameters(), settings.lr, settings.betas, fused=tuned or None)
    dtype = training_dtype("auto", device) if tuned and workload.cuda else torch.float16
    scaler = torch.amp.GradScaler(enabled=workload.cuda and dtype == torch.float16)
    channels, *sides = peer.shape
    host = [torch.randn(batch_size, 2 * channels, *sides), torch.randn(batch_size, *peer.states([""]).shape[1:])]
    host = [tensor.pin_memory() if workload.cuda else tensor for tensor in host]
    del peer.text

    def step() -> None:
        moments, states = (tensor.to(device) for tensor in host)
        optimizer.zero_grad()
        x0 = draw_latents(moments, torch.randn_like(moments[:, :channels]))
        t = torch.tensor(np.random.randint(1, TIMESTEPS + 1, batch_size), device=device)
        noise, level = torch.randn_like(x0), process.noise_level(t.float())
        with peer.autocast(dtype):
            loss = (network(process.add_noise(x0, noise, level), level.t, states) - noise).square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        averages, weights = ([weight.data for weight in module.parameters()] for module in (ema, network))
        if tuned:
            torch._foreach_lerp_(averages, weights, 1e-4)
        else:
            for average, weight in zip(averages, weights, strict=True):
                average.mul_(0.9999).add_(1e-4 * weight)

    return timed(lambda: [step() for _ in range(workload.steps)], repeats=3, warm_up=True) / workload.steps  # type: ignore[func-returns-value]


def evaluation(workload: Workload, checkout: Path | None, sample_count: int, tuned: bool) -> float:
    """Time one score: sample to PNG files, read them back, and take SciPy's matrix root.

    The time of `sample_count` images is scaled to `workload.samples`. The matrix root counts once.
    """
    peer = Peer(workload, checkout, tuned)
    (extractor,) = load_extractors(MetricContext(peer.config.evaluation, peer.config.encoders)).values()
    real = {key: value.numpy() for key, value in load_reference(peer.dataset, extractor).tensors.items()}
    sample, states = peer.sampler(), peer.states(["a red bus"])
    features: list[Tensor] = []

    @torch.no_grad()
    def extract_features(directory: Path, image_count: int) -> None:
        features.clear()
        for indices in batches(image_count, SAMPLING_BATCH):
            for index, image in zip(indices, sample(states.repeat(len(indices), 1, 1)), strict=True):
                save_image(image, directory / f"{index}.png")
        for indices in batches(image_count, SAMPLING_BATCH):
            images = torch.from_numpy(np.array([Image.open(directory / f"{index}.png") for index in indices]))
            features.append(extractor(images.to(peer.device).permute(0, 3, 1, 2), ()).cpu())

    with tempfile.TemporaryDirectory(dir=workload.folder) as directory, on_device([extractor], peer.device):
        if sample_count < workload.samples:  # The one-time cost of the first batch must not be scaled.
            extract_features(Path(directory), SAMPLING_BATCH)
        seconds = timed(lambda: extract_features(Path(directory), sample_count))
    covariance = np.cov(torch.cat(features).double().numpy(), rowvar=False)
    return seconds * workload.samples / sample_count + timed(
        lambda: scipy.linalg.sqrtm(covariance @ real["covariance"])
    )


def one_prompt(workload: Workload, checkout: Path | None, tuned: bool) -> float:
    peer = Peer(workload, checkout, tuned)
    sample, repeats = peer.sampler(), 5 if workload.cuda or workload.quick else 1
    return timed(lambda: sample(peer.states(["a red bus"])).cpu(), repeats, warm_up=True)


def preparation(workload: Workload, with_r: bool) -> float:
    """Time one image. Images go one at a time, in float32, to a file for the moments and for each caption.

    Loading the networks is spread over as many images as we prepare.
    """
    config, device = workload.config(), default_device()
    items = [item for split in open_source(workload.folder / "photos").splits.values() for item in split]
    began = time.perf_counter()
    vae, text = _plain_vae(config.encoders.autoencoder), clip.ClipText(config.encoders.clip).to(device)
    image_tower = clip.ClipImage(config.encoders.clip).to(device) if with_r else None
    loading = time.perf_counter() - began

    @torch.no_grad()
    def extract(folder: Path) -> None:
        for number, item in enumerate(items[: workload.peer_photos]):
            image = torch.tensor(crop_image(item.read(), config.data.resolution), device=device).permute(2, 0, 1)[None]
            np.save(
                folder / f"{number}.npy",
                vae.encode(image.contiguous() / 127.5 - 1).latent_dist.parameters.cpu().numpy(),
            )
            tokens = text.token_batch(item.captions, 77).to(device)
            states = text.tower(tokens)
            embeddings = text.tower.pool(states, tokens)
            for index, caption in enumerate(states):
                np.save(folder / f"{number}_{index}.npy", caption.cpu().numpy())
            if image_tower is not None:
                np.save(
                    folder / f"{number}_r.npy",
                    torch.cosine_similarity(embeddings, image_tower.embed(image)).cpu().numpy(),
                )

    with tempfile.TemporaryDirectory(dir=workload.folder) as folder:
        return timed(lambda: extract(Path(folder))) / workload.peer_photos + loading / workload.photos
