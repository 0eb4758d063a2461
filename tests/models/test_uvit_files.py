"""U-ViT files as training scripts write them, and the files that are mistaken for them."""

import argparse
import fractions
import json
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import yaml
from jobs import checkpoint, command
from official import official_inputs, official_weights
from safetensors.torch import save_file

from icfg.models import UViT
from icfg.pipeline import Pipeline
from icfg.runtime.errors import UserError

WEIGHTS = official_weights()
OTHER = {name: value + 1 for name, value in WEIGHTS.items()}


def prefixed(prefix, weights=WEIGHTS):
    return {prefix + name: value for name, value in weights.items()}


def saved(path, content):
    (save_file if path.suffix == ".safetensors" else torch.save)(content, path)
    return path


@pytest.fixture
def imported(tmp_path, encoder_flags):
    def run(source, *flags):
        command("convert", "import", source, "--out", tmp_path / "run", *encoder_flags, *flags)
        return Pipeline.from_pretrained(tmp_path / "run")

    return run


LAYOUTS = {
    "plain.safetensors": WEIGHTS,
    "model.safetensors": WEIGHTS,
    "ema.safetensors": prefixed("module."),
    "both.safetensors": prefixed("ema.") | prefixed("model.", OTHER),
    "unprefixed_and_ema.safetensors": OTHER | prefixed("model_ema."),
    "ddp_compiled.pth": prefixed("module._orig_mod."),
    "compiled_ddp.pth": prefixed("_orig_mod.module."),
    "compiled_blocks.pth": {name.replace(".attn.", "._orig_mod.attn."): value for name, value in WEIGHTS.items()},
    "model.pt": {"model": WEIGHTS, "step": 3, "optimizer": {"state": {0: {"exp_avg": torch.ones(2)}}}},
    "both.pt": {"model": OTHER, "ema": prefixed("_orig_mod.module."), "args": argparse.Namespace(lr=1e-4)},
    "official_names.pt": {"nnet": OTHER, "nnet_ema": WEIGHTS},
    "non_ema.pt": {"non_ema": OTHER, "ema": WEIGHTS},
    "without_ema.pt": {"model_without_ema": OTHER, "no_ema": OTHER, "ema": WEIGHTS},
    "ema_pytorch.pt": {"ema": prefixed("ema_model.") | prefixed("online_model.", OTHER)},
    "counter.pt": WEIGHTS | {"step": torch.tensor(5)},
    "no_ema.pt": {"model": WEIGHTS, "ema": None},
    "lightning.ckpt": {"state_dict": prefixed("model.", OTHER) | prefixed("ema_model."), "epoch": 1},
    "averaged.pt": prefixed("module.") | {"n_averaged": torch.tensor(5)},
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_gives_the_official_codes_output(tmp_path, reference_values, imported, capsys, name):
    network = imported(saved(tmp_path / name, LAYOUTS[name])).network
    assert network(*official_inputs()).flatten()[::37].tolist() == pytest.approx(reference_values["uvit"], abs=1e-4)
    if name.startswith("both"):
        assert "taking the weights under ema" in capsys.readouterr().out


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_weights_beside_another_librarys_config_become_float32(tmp_path, imported, dtype):
    (tmp_path / "config.json").write_text(json.dumps({"embed_dim": 128}))
    half = {name: value.to(dtype) for name, value in WEIGHTS.items()}
    state = imported(saved(tmp_path / "model.safetensors", half)).network.state_dict()
    torch.testing.assert_close(dict(state), {name: value.float() for name, value in half.items()}, atol=0, rtol=0)


def test_an_ema_without_names_is_not_passed_over_in_silence(tmp_path, capsys):
    UViT.from_official(saved(tmp_path / "x.pt", {"model": WEIGHTS, "ema": {"shadow_params": list(OTHER.values())}}))
    assert "the EMA in" in capsys.readouterr().err


def config_flags(tmp_path, configs):
    flags = []
    for number, config in enumerate(configs):
        if isinstance(config, dict):
            (tmp_path / f"{number}.yaml").write_text(yaml.safe_dump(config))
        flags += ["--config", tmp_path / f"{number}.yaml" if isinstance(config, dict) else config]
    return flags


@pytest.mark.parametrize(
    ("configs", "flags", "heads", "is_assumed"),
    [
        ([{"model": {"width": 128, "heads": 4}}], [], 4, False),
        ([{"model": {"heads": 8}}], [], 8, False),  # This is the default too, but here the user wrote it.
        ([{"extends": "smoke", "model": {"heads": 4}}], [], 4, False),
        (["smoke", {"model": {"heads": 1}}], [], 1, False),
        ([{"extends": "demo", "model": {"width": 128}}], [], 4, False),
        (["memorise"], [], 4, False),  # A shipped config of the file's width.
        ([{"model": {"width": 256, "heads": 8}}], ["--model.heads", 16], 16, False),
        ([], [], 2, True),
        (["demo"], [], 2, True),
        ([{"extends": "coco256_cfg", "seed": 1}], [], 2, True),
        ([{"model": {"width": 128}}], [], 2, True),  # Nobody chose the default's 8 heads for this width.
        ([{"extends": "coco256_cfg", "model": {"width": 128}}], [], 2, True),
        ([{"model": {"heads": 4}}, "coco256_cfg"], [], 2, True),
    ],
)
def test_the_head_count_is_the_users_or_is_announced(tmp_path, imported, capsys, configs, flags, heads, is_assumed):
    network = imported(saved(tmp_path / "nnet.pth", WEIGHTS), *config_flags(tmp_path, configs), *flags).network
    assert ("give --model.heads" in capsys.readouterr().err) == is_assumed
    x, attention = torch.randn(5, 1, 128), "mid_block.attn."
    inputs = WEIGHTS[attention + "qkv.weight"], None, None, None, False, 0.0
    output = WEIGHTS[attention + "proj.weight"], WEIGHTS[attention + "proj.bias"]
    expected, _ = F.multi_head_attention_forward(x, x, x, 128, heads, *inputs, *output)
    torch.testing.assert_close(network.mid_block.attn(x.transpose(0, 1), 0)[0], expected[:, 0], atol=1e-4, rtol=0)


def test_a_head_count_that_cannot_be_the_files_is_refused(tmp_path, imported, trained):
    path = saved(tmp_path / "nnet.pth", WEIGHTS)
    with pytest.raises(UserError, match=r"8 heads at width 512, but .* has width 128.*--model\.heads"):
        imported(path, *config_flags(tmp_path, [{"model": {"width": 512, "heads": 8}}]))
    for heads in (0, 3):
        with pytest.raises(UserError, match=f"{heads} heads do not divide"):
            imported(path, "--model.heads", heads)
    with pytest.raises(UserError, match="records its own number of heads"):
        imported(trained, "--model.heads", 4)
    narrow = saved(tmp_path / "narrow.pth", official_weights(width=96))
    with pytest.raises(UserError, match=r"width 96 .* --model\.heads"):
        imported(narrow)
    assert imported(narrow, "--model.heads", 3).network.config.heads == 3
    assert UViT.from_official(narrow, heads=6).config.heads == 6


@pytest.mark.parametrize(
    ("config", "prediction"),
    [({"model": {"prediction": "flow"}}, "flow"), ("coco256_fast", "noise"), ("demo", "noise")],
)
def test_a_prediction_counts_if_it_was_written_for_this_network(tmp_path, imported, capsys, config, prediction):
    pipeline = imported(saved(tmp_path / "nnet.pth", WEIGHTS), *config_flags(tmp_path, [config]))
    assert pipeline.metadata.model.prediction == prediction
    assert ("is for another network" in capsys.readouterr().err) == (prediction == "noise")


def named(*names):
    return {name: torch.zeros(1) for name in names}


UNCONDITIONAL = {name: value for name, value in WEIGHTS.items() if "context" not in name}
SINGLE_FILE = named("model.diffusion_model.input_blocks.0.0.weight", "first_stage_model.quant_conv.weight")
OTHER_KINDS = {
    "sd.safetensors": (SINGLE_FILE, "single-file Stable Diffusion.*from_single_file"),
    "model.safetensors": (SINGLE_FILE, "single-file Stable Diffusion"),
    "sd.ckpt": ({"state_dict": SINGLE_FILE, "callbacks": fractions.Fraction(1)}, "single-file Stable Diffusion"),
    "xl.safetensors": (SINGLE_FILE | named("conditioner.embedders.1.model.ln_final.bias"), "SDXL.*use_icfg"),
    "kohya.safetensors": (named("lora_unet_mid_block_attentions_0_proj_in.lora_down.weight"), "LoRA.*fuse_lora"),
    "peft.bin": (named("unet.down_blocks.0.attentions.0.to_q.lora_A.weight"), "LoRA"),
    "autoencoder_kl.pth": (named("encoder.conv_in.weight"), r"a VAE.*--encoders\.autoencoder"),
    "unet.safetensors": (named("down_blocks.0.resnets.0.conv1.weight"), "U-Net.*whole pipeline"),
    "imagenet.pth": (UNCONDITIONAL | named("label_emb.weight"), "class-conditional"),
    "cifar.pth": (UNCONDITIONAL, "not a text-to-image U-ViT"),
}


@pytest.mark.parametrize("name", OTHER_KINDS)
def test_other_kinds_are_named_by_every_command_as_a_file_and_in_a_folder(tmp_path, name):
    content, message = OTHER_KINDS[name]
    for source in (saved(tmp_path / name, content), tmp_path):
        for words in (["convert", "import"], ["convert", "export"], ["sample", "--prompt", "a", "--checkpoint"]):
            with pytest.raises(UserError, match=message) as refusal:
                command(*words, source, "--out", tmp_path / "out")
            assert "convert.py import" not in str(refusal.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"ema_0.999": WEIGHTS, "ema_0.9999": OTHER}, r"several U-ViTs, under ema_0\.999, ema_0\.9999"),
        ({"student": WEIGHTS, "teacher": OTHER}, "under student, teacher"),
        ({"model": WEIGHTS, "args": argparse.Namespace(a=fractions.Fraction(1))}, r"objects \(fractions\.Fraction\)"),
        ({"generator": named("a"), "critic": named("a")}, "tensors under generator, critic"),
        (torch.zeros(2), "no named tensors"),
        (WEIGHTS | {"pos_embed": torch.zeros(1, 33, 128)}, "33 positions"),
        (WEIGHTS | {"pos_embed": torch.zeros(94)}, "pos_embed with 3 dimensions"),
        (WEIGHTS | {"norm.weight": torch.zeros(128, dtype=torch.int8)}, "quantised"),
        (WEIGHTS | named("mid_block.attn.q_norm.weight"), "QK-norm"),
    ],
)
def test_a_file_that_cannot_be_read_rightly_is_refused_by_its_cause(tmp_path, imported, content, message):
    with pytest.raises(UserError, match=message):
        imported(saved(tmp_path / "x.pt", content))
    assert not (tmp_path / "run").exists()


def test_only_other_commands_point_to_import(tmp_path, imported):
    path = saved(tmp_path / "x.safetensors", WEIGHTS)
    with pytest.raises(UserError, match=r"text-to-image U-ViT.*convert\.py import"):
        Pipeline.from_pretrained(path)
    with pytest.raises(UserError, match="leave out --step"):
        imported(path, "--step", 3)
    with pytest.raises(UserError, match=r"give the file .*x\.safetensors"):
        imported(tmp_path)
    for content in (path.read_bytes()[:5000], b"", b"version https://git-lfs.github.com/spec/v1"):
        path.write_bytes(content)
        with pytest.raises(UserError, match="damaged") as refusal:
            imported(path)
        assert "convert.py import" not in str(refusal.value)
    np.savez(tmp_path / "fid.npz", mu=np.zeros(2), sigma=np.eye(2))
    with pytest.raises(UserError, match=r"convert\.py statistics"):
        imported(tmp_path / "fid.npz")


def test_icfgs_own_files_are_not_taken_for_official_ones(trained, tmp_path, imported):
    folder = shutil.copytree(checkpoint(trained, 20), tmp_path / "copy")
    with pytest.raises(UserError, match="give its folder"):
        imported(folder / "optimizer.safetensors")
    (folder / "config.json").write_text((folder / "config.json").read_text()[:100])
    with pytest.raises(UserError, match=r"config\.json is damaged"):
        imported(folder / "ema.safetensors")
