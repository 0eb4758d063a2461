"""A VAE whose activations pass fp16's largest number, as those of SDXL's do."""

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKL
from jobs import command, smoke

from icfg.datasets.manifest import Dataset
from icfg.diffusion import SamplerConfig
from icfg.models import shard_encoder
from icfg.models.autoencoder import load_autoencoder
from icfg.pipeline import Pipeline
from icfg.runtime.precision import inference_precision


@pytest.fixture(scope="module")
def vae(tiny_encoders, tmp_path_factory):
    vae, folder = AutoencoderKL.from_pretrained(tiny_encoders["autoencoder"]), tmp_path_factory.mktemp("vae")
    with torch.no_grad():
        for side in (vae.encoder, vae.decoder):
            side.conv_in.weight *= 2e5
    vae.save_pretrained(folder)
    return str(folder)


def prepare(vae, out):
    command(
        "prepare", "--config", "smoke", "--source", "scenes", "--out", out, "--limit", 8, "--encoders.autoencoder", vae
    )
    split = Dataset(out).split("train")
    return np.stack([split[position].moments for position in range(len(split))])


def test_preparation_redoes_in_fp32_what_overflows_in_fp16(vae, tmp_path, monkeypatch):
    with inference_precision(torch.device("cpu"), "fp16"):
        assert not load_autoencoder(vae).encode(torch.zeros(1, 3, 16, 16, dtype=torch.uint8)).isfinite().all()
    exact = prepare(vae, tmp_path / "fp32")
    monkeypatch.setattr(shard_encoder, "inference_precision", lambda device: inference_precision(device, "fp16"))
    np.testing.assert_allclose(prepare(vae, tmp_path / "fp16"), exact, atol=2e-3)


def test_so_does_sampling(vae, tmp_path):
    prepare(vae, tmp_path / "data")
    command(*smoke(tmp_path / "run", tmp_path / "data", "--encoders.autoencoder", vae, "--train.steps", 1))
    pipeline = Pipeline.from_pretrained(tmp_path / "run")
    half, exact = (
        pipeline.generate(["a", "b"], pipeline.noise([0, 1]), sampler=SamplerConfig(steps=2, precision=precision)).int()
        for precision in ("fp16", "fp32")
    )
    assert (half - exact).abs().max() <= 2
