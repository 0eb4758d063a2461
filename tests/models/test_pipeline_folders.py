"""Stable Diffusion's folders, as diffusers and transformers write them."""

import hashlib
import json
import shutil

import diffusers
import numpy as np
import pytest
import torch
from huggingface_hub import constants, hf_hub_download
from safetensors.torch import load_file, save_file

from icfg.diffusion import Guidance
from icfg.experiments.benchmarks.stable_diffusion import save_random_pipeline
from icfg.models.autoencoder import load_autoencoder, vae_fingerprint
from icfg.models.stable_diffusion_config import StableDiffusionConfig
from icfg.pipeline import Pipeline
from icfg.runtime.errors import UserError

NOISE = torch.randn(1, 4, 8, 8, generator=torch.Generator().manual_seed(0))
PARTS = ("unet", "vae", "text_encoder")


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    torch.manual_seed(0)
    save_random_pipeline(folder := tmp_path_factory.mktemp("sd") / "plain", 8, 8)
    return folder


def resaved(plain, folder, dtype=torch.float32, **options):
    diffusers.StableDiffusionPipeline.from_pretrained(plain, dtype=dtype).save_pretrained(folder, **options)
    return folder


@pytest.fixture(scope="module")
def sharded(plain):
    folder = resaved(plain, plain.with_name("v1.5"), torch.float16, variant="fp16", max_shard_size="20KB")
    assert all(len(list((folder / part).glob("*.safetensors"))) > 1 for part in PARTS)
    return folder


def edit(folder, file, **settings):
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | settings))


def fingerprints(name):
    return Pipeline.from_pretrained(name).metadata.fingerprints


def assert_gives_diffusers_image(name, reference, **options):
    theirs = diffusers.StableDiffusionPipeline.from_pretrained(reference, dtype=torch.float32, **options)
    expected = theirs("a bus", latents=NOISE, num_inference_steps=2, guidance_scale=3).images
    ours = Pipeline.from_pretrained(name)
    images = ours("a bus", steps=2, guidance=Guidance(w=2), noise=NOISE)
    assert np.abs(np.asarray(images, int) - np.asarray(expected, int)).max() <= 1
    for part, network in zip(PARTS, (ours.network.unet, ours.autoencoder.vae, ours.text_encoder.tower), strict=True):
        for a, b in zip(network.parameters(), getattr(theirs, part).parameters(), strict=True):
            assert a.dtype == torch.float32 and a.equal(b)


@pytest.mark.parametrize(
    ("variant", "dtype"), [("fp16", torch.float16), ("bf16", torch.bfloat16), ("non_ema", torch.float32)]
)
def test_a_variant_gives_diffusers_image(plain, tmp_path, capsys, variant, dtype):
    folder = resaved(plain, tmp_path / "sd", dtype, variant=variant)
    assert_gives_diffusers_image(folder, folder, variant=variant)
    assert ("lacks its usual weights" in capsys.readouterr().err) == (variant == "non_ema")


def test_sharded_variants_give_diffusers_image_under_the_present_and_the_earlier_names(sharded, tmp_path):
    assert_gives_diffusers_image(sharded, sharded, variant="fp16")
    folder = shutil.copytree(sharded, tmp_path / "v1.5")
    for index in list(folder.glob("*/*.index.fp16.json")):
        content = json.loads(index.read_text())
        names = {
            name: name.replace(".fp16", "").replace(".safe", ".fp16.safe") for name in content["weight_map"].values()
        }
        for old, new in names.items():
            index.with_name(old).rename(index.with_name(new))
        content["weight_map"] = {key: names[name] for key, name in content["weight_map"].items()}
        index.with_name(index.name.replace("index.fp16", "fp16.index")).write_text(json.dumps(content))
        index.unlink()
    assert_gives_diffusers_image(folder, sharded, variant="fp16")


def test_the_fingerprint_is_the_stored_one_however_the_weights_are_split(plain, tmp_path):
    tensors = load_file(plain / "vae/diffusion_pytorch_model.safetensors")
    starts = b"".join(name.encode() + tensors[name].flatten()[:256].numpy().tobytes() for name in sorted(tensors))
    assert vae_fingerprint(str(plain / "vae")) == hashlib.sha256(starts).hexdigest()[:16]
    folder = resaved(plain, tmp_path / "sd", max_shard_size="20KB")
    assert_gives_diffusers_image(folder, plain)
    assert fingerprints(folder) == fingerprints(plain)
    last = max((folder / "vae").glob("*.safetensors"))
    save_file({name: value + 1 for name, value in load_file(last).items()}, last)
    assert vae_fingerprint(str(folder / "vae")) != vae_fingerprint(str(plain / "vae"))
    shutil.copy(plain / "vae/diffusion_pytorch_model.safetensors", folder / "vae")
    with pytest.raises(UserError, match="hold different weights"):
        load_autoencoder(str(folder / "vae"))


def test_each_part_takes_its_plain_weights_before_a_variant(plain, sharded, tmp_path):
    folder = shutil.copytree(plain, shutil.copytree(sharded, tmp_path / "sd"), dirs_exist_ok=True)
    assert fingerprints(folder) == fingerprints(plain)
    (folder / "vae/diffusion_pytorch_model.safetensors").unlink()
    assert fingerprints(folder) == fingerprints(plain) | {"autoencoder": vae_fingerprint(str(sharded / "vae"))}


def test_shards_come_from_the_hub_once(sharded, hub):
    hub.models["someone/sd"] = sharded
    assert_gives_diffusers_image("someone/sd", sharded, variant="fp16")
    hub.requests.clear()
    assert fingerprints("someone/sd") == fingerprints(sharded) and not hub.requests


def test_cached_variant_does_not_replace_full_weights(plain, tmp_path, hub, monkeypatch):
    folder = shutil.copytree(plain / "vae", tmp_path / "vae")
    diffusers.AutoencoderKL.from_pretrained(folder).half().save_pretrained(folder, variant="fp16")
    hub.models["someone/vae"] = folder
    with pytest.raises(UserError, match="another library's, as for a VAE"):
        Pipeline.from_pretrained("someone/vae")
    for file in ("config.json", "diffusion_pytorch_model.fp16.safetensors"):
        hf_hub_download("someone/vae", file)
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        with pytest.raises(UserError, match=r"cached .*fp16.* has other weights") as refusal:
            load_autoencoder("someone/vae")
        snapshot_directory = str(refusal.value).rpartition("give ")[2]
        assert load_autoencoder(snapshot_directory).fingerprint != vae_fingerprint(str(plain / "vae"))
    assert load_autoencoder("someone/vae").fingerprint == vae_fingerprint(str(plain / "vae"))


@pytest.mark.parametrize("part", PARTS)
def test_incomplete_shards_are_refused_by_name(sharded, tmp_path, part):
    folder = shutil.copytree(sharded, tmp_path / "sd")
    shard, (index,) = max((folder / part).glob("*.safetensors")), (folder / part).glob("*.index.*")
    save_file(dict(list(load_file(shard).items())[1:]), shard, {"format": "pt"})
    with pytest.raises(UserError, match=f"{part} lacks"):
        Pipeline.from_pretrained(folder)
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(UserError, match=f"{shard.name} is damaged"):
        Pipeline.from_pretrained(folder)
    shard.unlink()
    with pytest.raises(UserError, match=f"lacks the shard .*{shard.name}"):
        Pipeline.from_pretrained(folder)
    index.write_text("{}")
    with pytest.raises(UserError, match=f"{index.name} is damaged"):
        Pipeline.from_pretrained(folder)
    index.unlink()
    with pytest.raises(UserError, match=r"nor an index of its shards.*but only .*00001-of"):
        Pipeline.from_pretrained(folder)


def test_bin_files_are_named_with_the_way_to_convert_them(plain, tmp_path):
    folder = shutil.copytree(plain / "vae", tmp_path / "vae", ignore=shutil.ignore_patterns("*.safetensors"))
    diffusers.AutoencoderKL.from_pretrained(plain / "vae").save_pretrained(folder, safe_serialization=False)
    with pytest.raises(UserError, match=r"only diffusion_pytorch_model\.bin.*save_pretrained"):
        load_autoencoder(str(folder))


@pytest.mark.parametrize("kind", ["Img2Img", "Inpaint", "ControlNet"])
def test_another_pipeline_with_the_same_parts_and_a_pair_of_sides_gives_the_same_image(plain, tmp_path, capsys, kind):
    parts = diffusers.StableDiffusionPipeline.from_pretrained(plain).components
    if kind == "ControlNet":
        parts["controlnet"] = diffusers.ControlNetModel.from_unet(parts["unet"])
    getattr(diffusers, f"StableDiffusion{kind}Pipeline")(**parts, requires_safety_checker=False).save_pretrained(
        tmp_path
    )
    edit(tmp_path, "unet/config.json", sample_size=[8, 8])
    assert_gives_diffusers_image(tmp_path, plain)
    assert ("without its controlnet" in capsys.readouterr().err) == (kind == "ControlNet")


@pytest.mark.parametrize(
    ("file", "settings", "message"),
    [
        ("unet/config.json", {"in_channels": 9}, "inpainting: it takes 9 channels"),
        ("unet/config.json", {"in_channels": 5}, "depth"),
        ("unet/config.json", {"in_channels": 7, "num_class_embeds": 1000}, "upscaling"),
        ("unet/config.json", {"class_embed_type": "projection"}, "unCLIP"),
        ("unet/config.json", {"addition_embed_type": "text_time"}, "SDXL"),
        ("unet/config.json", {"time_cond_proj_dim": 256}, "distilled"),
        ("unet/config.json", {"sample_size": [8, 16]}, r"\[8, 16\], but icfg makes only square"),
        ("unet/config.json", {"sample_size": None}, "sample_size .* is null"),
        ("vae/config.json", {"out_channels": 6}, "not RGB"),
        ("model_index.json", {"_class_name": "FluxPipeline", "unet": [None, None]}, "FluxPipeline with no unet"),
        ("scheduler/scheduler_config.json", {"_class_name": "EDMEulerScheduler"}, "another noise schedule"),
        ("model_index.json", {"text_encoder": ["transformers", "T5EncoderModel"]}, "text_encoder is a T5EncoderModel"),
    ],
)
def test_other_models_are_refused_by_their_cause(plain, tmp_path, file, settings, message):
    folder = shutil.copytree(plain, tmp_path / "sd", ignore=shutil.ignore_patterns("*.safetensors", "tokenizer"))
    edit(folder, file, **settings)
    with pytest.raises(UserError, match=message):
        StableDiffusionConfig(str(folder)).implied_settings()
