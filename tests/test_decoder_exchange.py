"""An autoencoder with the same encoder and another decoder, in every command that takes one."""

import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKL
from jobs import command, rows, smoke, tensor_bytes
from released import downgrade_run

from icfg.diffusion import Guidance
from icfg.experiments.report import paper
from icfg.experiments.report.runs import read_groups
from icfg.models.autoencoder import to_uint8, vae_fingerprint
from icfg.pipeline import Pipeline
from icfg.runtime.errors import UserError
from icfg.runtime.sections import stored_form
from icfg.storage.run import Run
from icfg.storage.scores import deciding_scores
from icfg.training import load_config

FLAG = "--encoders.autoencoder"


@pytest.fixture(scope="module")
def inputs(tiny_encoders, tmp_path_factory):
    """A run with its data and its `original` VAE, and copies of that VAE with another `decoder` and `encoder`."""
    root, original = tmp_path_factory.mktemp("decoder_exchange"), tiny_encoders["autoencoder"]
    for name, layer in (("decoder", "post_quant_conv"), ("encoder", "quant_conv")):
        vae = AutoencoderKL.from_pretrained(original)
        getattr(vae, layer).weight.data.neg_()
        vae.save_pretrained(root / name)
    command("prepare", "--config", "smoke", "--source", "scenes", "--out", root / "data", "--limit", 8, FLAG, original)
    command(*smoke(root / "run", root / "data", FLAG, original, "--train.steps", 10))
    return SimpleNamespace(original=original, **{path.name: str(path) for path in root.iterdir()})


@pytest.fixture(params=["current", "released"])
def run(request, inputs, tmp_path):
    run = shutil.copytree(inputs.run, tmp_path / "run")
    if request.param == "released":
        downgrade_run(run)
    return run


def test_pipeline_decodes_same_latents_with_new_decoder(run, inputs):
    original, latents = Pipeline.from_pretrained(run), []
    original.autoencoder.vae.post_quant_conv.register_forward_pre_hook(lambda _, arguments: latents.extend(arguments))
    original_images = original("a circle")
    with torch.no_grad():
        expected = to_uint8(AutoencoderKL.from_pretrained(inputs.decoder).decode(latents[0]).sample)
    actual = np.asarray(Pipeline.from_pretrained(run, autoencoder=inputs.decoder)("a circle"), dtype=int)
    assert np.abs(actual - expected.permute(0, 2, 3, 1).numpy()).max() <= 1 < np.abs(actual - original_images).max()


def test_other_encoder_is_refused(run, inputs, tmp_path):
    for arguments in (
        ("sample", "--checkpoint", run, "--prompt", "a", "--out", tmp_path / "samples"),
        ("evaluate", run),
        ("train", "--branch_from", run, "--run_dir", tmp_path / "branch", "--train.steps", 11),
        smoke(tmp_path / "new", inputs.data),
    ):
        with pytest.raises(UserError, match="Only the decoder may differ"):
            command(*arguments, FLAG, inputs.encoder)


def test_scores_get_separate_protocol(run, inputs):
    command("evaluate", run, FLAG, inputs.decoder)
    own, exchanged = rows(run / "evaluations.jsonl")
    assert exchanged["protocol"]["encoders"]["autoencoder"] == vae_fingerprint(inputs.decoder)
    assert exchanged["fd_pixels"] != own["fd_pixels"]
    assert deciding_scores(Run(run), Run(run).stored_settings()) == [own]


def test_sampling_rerun_distinguishes_decoders(run, inputs, tmp_path):
    for flags in ([], [FLAG, inputs.decoder]) * 2:
        command("sample", "--checkpoint", run, "--prompt", "a", "--out", tmp_path / "samples", *flags)
    decoders = [row.get("decoder") for row in rows(tmp_path / "samples/samples.jsonl")]
    assert decoders == [None, vae_fingerprint(inputs.decoder)]


def test_export_with_new_decoder_loads(run, inputs, tmp_path):
    command("convert", "export", run, "--out", tmp_path / "export", FLAG, inputs.decoder)
    expected = Pipeline.from_pretrained(run, autoencoder=inputs.decoder)("a circle")
    np.testing.assert_array_equal(Pipeline.from_pretrained(tmp_path / "export")("a circle"), expected)


def test_sweep_does_not_store_exchanged_decoder(inputs, tmp_path):
    command("convert", "export", inputs.run, "--out", tmp_path / "export")
    (tmp_path / "plan.yaml").write_text("grids: [{guidance.w: [1]}]")
    sweep = ["sweep", tmp_path / "plan.yaml", "--checkpoint", tmp_path / "export", "--out", tmp_path / "sweep"]
    sweep += ["--data.path", inputs.data, "--evaluation.metrics", "[fd_pixels]", "--evaluation.samples", 4]
    command(*sweep, FLAG, inputs.decoder)
    command(*sweep)
    actual = [row["protocol"]["encoders"]["autoencoder"] for row in rows(tmp_path / "sweep/sweep.jsonl")]
    assert actual == [vae_fingerprint(inputs.decoder), vae_fingerprint(inputs.original)]


def test_training_accepts_new_decoder_except_on_resume(run, inputs, tmp_path):
    command(*smoke(tmp_path / "new", inputs.data, FLAG, inputs.decoder, "--train.steps", 10))
    assert tensor_bytes(tmp_path / "new", 10) == tensor_bytes(run, 10)
    command(*smoke(tmp_path / "tuned", inputs.data, FLAG, inputs.decoder, "--init_from", run, "--train.steps", 1))
    command("train", "--branch_from", run, "--run_dir", tmp_path / "branch", FLAG, inputs.decoder, "--train.steps", 11)
    command("train", "--resume", tmp_path / "branch", "--train.steps", 12)
    for name in ("new", "tuned", "branch"):
        actual = {row["protocol"]["encoders"]["autoencoder"] for row in rows(tmp_path / name / "evaluations.jsonl")}
        assert actual == {vae_fingerprint(inputs.decoder)}
    with pytest.raises(UserError, match="a resumed run keeps"):
        command("train", "--resume", run, FLAG, inputs.decoder, "--train.steps", 11)


def test_only_released_run_needs_original_autoencoder(inputs, tmp_path):
    run, original = tmp_path / "run", shutil.copytree(inputs.original, tmp_path / "vae")
    command(*smoke(run, inputs.data, FLAG, original, "--train.steps", 1))
    shutil.rmtree(original)
    assert Pipeline.from_pretrained(run, autoencoder=inputs.decoder)("a")[0].size == (16, 16)
    downgrade_run(run)
    with pytest.raises(UserError, match="the original autoencoder is needed"):
        Pipeline.from_pretrained(run, autoencoder=inputs.decoder)


def test_exchanged_decoder_is_not_the_table_4_protocol(inputs):
    (group,) = read_groups([Path(inputs.run)])
    entry = replace(group.entries[0], config=load_config("coco256_icfg"))
    protocol = entry.scores[0]["protocol"]
    protocol |= {"samples": 10_000, "guidance": stored_form(Guidance()), "sampler": {"solver": "uvit", "steps": 50}}
    protocol["references"] = {
        "inception": {"extractor": "inception-legacy_pytorch", "resolution": 256, "count": 40_504}
    }
    dataset_departure = "run, training images: 82,783 → 8"
    assert paper.departures(protocol, [entry]) == [dataset_departure]
    protocol["encoders"]["autoencoder"] = vae_fingerprint(inputs.decoder)
    expected = {dataset_departure, "run, it was scored with an exchanged decoder"}
    assert set(paper.departures(protocol, [entry])) == expected
