import json
import os
import sys
from pathlib import Path

if "ICFG_CUDA" not in os.environ:  # exact equality is promised on the CPU; test_cuda.py says how to run the rest
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
if "ICFG_COCO_SAMPLE" not in os.environ:
    os.environ["HF_HUB_OFFLINE"] = "1"
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 0)) > 86_400:  # httpcore2 2.19 cannot connect with a timeout over 24 days
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "86400"

import hypothesis
import numpy as np
import pytest
import torch
from jobs import Job, command, smoke
from PIL import Image
from servers import LocalHub, Server

from icfg.runtime.sections import registries_of
from icfg.training.config_files import SECTIONS

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
hypothesis.settings.load_profile("seeded")
torch.set_num_threads(1)  # as in the forked jobs, so that their results can be compared bit for bit


@pytest.fixture(scope="session")
def reference_values():
    """Outputs of the official U-ViT (solver, uvit), CLIP ViT-L/14 (text_states, similarity) and DINOv2 ViT-B/14."""
    return json.loads((Path(__file__).parent / "reference_values.json").read_text())


@pytest.fixture(autouse=True)
def _no_job_outlives_its_test():
    yield
    while Job.running:
        Job.running.pop().kill()


@pytest.fixture(autouse=True)
def _exports_leave_no_links_in_the_users_cache(tmp_path_factory, monkeypatch):
    folder = str(tmp_path_factory.getbasetemp() / "assets")
    monkeypatch.setenv("HF_ASSETS_CACHE", folder)
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", folder)


@pytest.fixture(autouse=True, scope="session")
def _isolate_compile_cache(tmp_path_factory):
    os.environ["ICFG_CACHE_DIR"] = str(tmp_path_factory.mktemp("icfg-cache"))


@pytest.fixture(autouse=True)
def _no_plugin_outlives_its_test():
    registries = {id(each): each for section in SECTIONS.values() for each in registries_of(section).values()}
    before = [(registry.entries, dict(registry.entries)) for registry in registries.values()]
    yield
    for entries, built_in in before:
        entries.clear()
        entries.update(built_in)
    for name in [name for name in sys.modules if name.startswith("icfg_plugin_")]:
        del sys.modules[name]


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Server() as server:
        yield server


@pytest.fixture
def hub(server, tmp_path, monkeypatch):
    """huggingface_hub talks to a local server, and has an empty cache."""
    from huggingface_hub import close_session, constants

    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    settings = {"ENDPOINT": server.url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
    for name, value in {**settings, "HF_HUB_CACHE": str(tmp_path / "hub-cache")}.items():
        monkeypatch.setattr(constants, name, value)
    close_session()  # it has read the proxy settings
    yield LocalHub(server)
    close_session()


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """64 scenes in two shards, and 8 held out. Tests must not change it."""
    out = tmp_path_factory.mktemp("data")
    command("prepare", "--config", "smoke", "--source", "scenes", "--out", out)
    return out


@pytest.fixture(scope="session")
def trained(tmp_path_factory, data):
    """An unbroken run of smoke.yaml, with checkpoints and scores at steps 10 and 20. Tests must not change it."""
    run = tmp_path_factory.mktemp("trained")
    command(*smoke(run, data))
    return run


@pytest.fixture
def photos(tmp_path):
    """A source of 70 + 6 noise images with .txt captions."""
    random = np.random.default_rng(0)
    for split, count in (("train", 70), ("val", 6)):
        folder = tmp_path / "photos" / split
        folder.mkdir(parents=True)
        for number in range(count):
            Image.fromarray(random.integers(256, size=(24, 30, 3), dtype=np.uint8)).save(folder / f"{number:02d}.jpg")
            (folder / f"{number:02d}.txt").write_text(f"photo {number} of {split}\na red café\n", encoding="utf-8")
    return tmp_path / "photos"


@pytest.fixture(scope="session")
def tiny_encoders(tmp_path_factory):
    """Folders with a small random VAE and CLIP, saved as their own libraries save them."""
    import open_clip
    from diffusers import AutoencoderKL
    from safetensors.torch import save_file

    root = tmp_path_factory.mktemp("encoders")
    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    vae = AutoencoderKL(**blocks, block_out_channels=(8, 8), norm_num_groups=4, scaling_factor=1.0)
    vae.save_pretrained(root / "vae")  # Its random encoder gives latents of about unit variance.
    config = {
        "embed_dim": 16,
        "quick_gelu": True,
        "vision_cfg": {"image_size": 14, "patch_size": 7, "width": 32, "head_width": 16, "layers": 1},
        "text_cfg": {"width": 24, "heads": 2, "layers": 2},
    }
    clip = open_clip.CLIP(**config)
    with torch.no_grad():  # a direction that both towers share makes r positive, as in a trained CLIP
        for norm, projection in ((clip.ln_final, clip.text_projection), (clip.visual.ln_post, clip.visual.proj)):
            norm.bias[0], projection[0] = 5, 1
    (root / "clip").mkdir()
    save_file(clip.state_dict(), root / "clip" / "open_clip_model.safetensors")
    (root / "clip" / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    return {"autoencoder": str(root / "vae"), "clip": str(root / "clip")}


@pytest.fixture(scope="session")
def encoder_flags(tiny_encoders):
    return [text for role, folder in tiny_encoders.items() for text in (f"--encoders.{role}", folder)]


@pytest.fixture(scope="session")
def dinov2(tmp_path_factory):
    """A narrow random DINOv2 with the published ones' 37 × 37 positions, in timm's format."""
    import timm
    from safetensors.torch import save_file

    folder, sizes = tmp_path_factory.mktemp("dinov2"), {"embed_dim": 12, "depth": 1, "num_heads": 1, "init_values": 1.0}
    torch.manual_seed(0)
    network = timm.create_model("vit_small_patch14_dinov2", **sizes)
    torch.nn.init.normal_(network.pos_embed)
    save_file(network.state_dict(), folder / "model.safetensors")
    config = {"architecture": "vit_small_patch14_dinov2", "model_args": sizes, "pretrained_cfg": network.pretrained_cfg}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)
