"""Our pipeline beside diffusers' on one Stable Diffusion with random weights. Each timing is of one call."""

import json
from pathlib import Path

import torch

from icfg.diffusion import Guidance
from icfg.experiments.benchmarks.measure import timed
from icfg.experiments.benchmarks.workload import Workload
from icfg.models.stable_diffusion_config import require_extra
from icfg.models.tokenizer import clip_tokenizer
from icfg.pipeline import Pipeline
from icfg.runtime.devices import default_device


def save_random_pipeline(
    folder: Path, width: int, size: int, prediction: str = "epsilon", pad: str = "<|endoftext|>"
) -> None:
    """Version 1.5's layout, with `width` in place of its 320 channels and latents of `size` in place of 64."""
    require_extra()
    import diffusers
    from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

    full, names = width == 320, {"<start_of_text>": "<|startoftext|>", "<end_of_text>": "<|endoftext|>"}
    text_width, depth = (768, 12) if full else (32, 1)
    (files := folder / "tokenizer").mkdir(parents=True)
    (files / "vocab.json").write_text(json.dumps({names.get(key, key): n for key, n in clip_tokenizer.encoder.items()}))
    (files / "merges.txt").write_text("\n".join(["#version: 0.2", *map(" ".join, clip_tokenizer.bpe_ranks)]), "utf-8")
    text = CLIPTextConfig(
        hidden_size=text_width, intermediate_size=4 * text_width, num_hidden_layers=depth, num_attention_heads=depth
    )
    stages = {"block_out_channels": [width, 2 * width, 4 * width, 4 * width], "layers_per_block": 1 + full}
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    groups = {"norm_num_groups": 32 if full else 4}
    schedule = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "steps_offset": 1}
    diffusers.StableDiffusionPipeline(
        vae=diffusers.AutoencoderKL(
            **blocks, **groups, block_out_channels=[128, 256, 512, 512] if full else [8] * 4, layers_per_block=1 + full
        ),
        text_encoder=CLIPTextModel(text),
        tokenizer=CLIPTokenizer.from_pretrained(files, pad_token=pad, model_max_length=77),
        unet=diffusers.UNet2DConditionModel(sample_size=size, cross_attention_dim=text_width, **stages, **groups),
        scheduler=diffusers.PNDMScheduler(**schedule, skip_prk_steps=True, prediction_type=prediction),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    ).save_pretrained(folder)


def make_stand_in(workload: Workload) -> None:
    save_random_pipeline(
        workload.folder / "sd", *((16, 8) if workload.quick else (320, 64) if workload.cuda else (64, 32))
    )


def ours(workload: Workload, prompts: list[str], guidance: Guidance) -> float:
    pipeline = Pipeline.from_pretrained(workload.folder / "sd")
    return timed(lambda: pipeline(prompts, steps=workload.solver_steps, guidance=guidance), repeats=3, warm_up=True)


def theirs(workload: Workload, prompts: list[str]) -> float:
    from diffusers import StableDiffusionPipeline

    pipeline = StableDiffusionPipeline.from_pretrained(workload.folder / "sd")
    pipeline.to(default_device(), torch.float16 if workload.cuda else torch.float32).set_progress_bar_config(
        disable=True
    )
    options = {"num_inference_steps": workload.solver_steps, "guidance_scale": 3}
    return timed(lambda: pipeline(prompts, **options), repeats=3, warm_up=True)
