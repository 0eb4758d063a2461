import importlib.util
import json
import shutil

import diffusers
import numpy as np
import pytest
import torch
import yaml
from jobs import Job, checkpoint, command, rows, tensor_bytes
from safetensors.torch import load_file, save_file

from icfg.diffusion import Guidance, SamplerConfig
from icfg.experiments.benchmarks.stable_diffusion import save_random_pipeline
from icfg.models.nouns import noun_mask
from icfg.models.stable_diffusion import StableText
from icfg.models.text_encoder import TextEncoder
from icfg.models.tokenizer import tokenize
from icfg.models.uvit_config import UViTConfig
from icfg.pipeline import Pipeline
from icfg.runtime.errors import UserError
from icfg.runtime.files import Format
from icfg.runtime.precision import HalvedWeights
from icfg.runtime.sections import stored_form, updated
from icfg.storage.metadata import FORMAT
from icfg.training.config_files import load_config

PROMPTS = ["a red bus in the snow!", "two giraffes"]
NOISE = torch.randn(2, 4, 8, 8, generator=torch.Generator().manual_seed(0))
SCHEDULERS = {"pndm": "PNDMScheduler", "ddim": "DDIMScheduler", "unipc": "UniPCMultistepScheduler"}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Version 1 predicts the noise and pads with the end token; version 2, the velocity and "!"."""
    root = tmp_path_factory.mktemp("sd")
    torch.manual_seed(0)
    save_random_pipeline(root / "1", 8, 8)
    save_random_pipeline(root / "2", 8, 8, "v_prediction", pad="!")
    return root


def load_diffusers(folder):
    pipeline = diffusers.StableDiffusionPipeline.from_pretrained(folder)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def difference(ours, theirs):
    return np.abs(np.asarray(ours, int) - np.asarray(theirs, int)).max()


@pytest.mark.parametrize("version", "12")
def test_cfg_gives_diffusers_images(models, version):
    ours, theirs = Pipeline.from_pretrained(models / version), load_diffusers(models / version)
    assert (ours.metadata.resolved_guidance, ours.metadata.sampler.solver) == (Guidance(w=2, v=0.25, m=1.1), "pndm")
    assert updated(ours.metadata, {"guidance": {"w": 0}}).resolved_guidance.stencil() == {1: 1}
    original = theirs.scheduler.config
    for (solver, scheduler), negative in zip(SCHEDULERS.items(), ["", "", "blurry"], strict=True):
        theirs.scheduler = getattr(diffusers, scheduler).from_config(
            original, **({"clip_sample": False} if solver == "ddim" else {})
        )
        expected = theirs(
            PROMPTS, negative_prompt=[negative] * 2, latents=NOISE, num_inference_steps=6, guidance_scale=3
        ).images
        options = {"steps": 6, "solver": solver, "noise": NOISE}
        assert difference(ours(PROMPTS, guidance=Guidance(w=2, negative=negative), **options), expected) <= 1, solver
    assert difference(ours(PROMPTS, guidance=Guidance(w=2), **options), expected) > 2


@pytest.mark.parametrize(("version", "space"), [("1", "all"), ("2", "nouns")])
@torch.no_grad()
def test_the_second_order_is_algorithm_3_in_three_calls(models, version, space):
    theirs, (w, v, m) = load_diffusers(models / version), (2, 15, 1.3)
    c, c0 = theirs.encode_prompt(PROMPTS, "cpu", 1, True)
    scaled = torch.ones(2, 77, 1, dtype=torch.bool)
    if space == "nouns":
        scaled[:] = False
        scaled[0, [3, 6]] = scaled[1, 2 : len(theirs.tokenizer(PROMPTS[1]).input_ids) - 1] = True
    z = NOISE
    theirs.scheduler.set_timesteps(6)
    for t in theirs.scheduler.timesteps:
        e0, e1, em = (theirs.unet(z, t, text).sample for text in (c0, c, torch.where(scaled, c0 + m * (c - c0), c)))
        z = theirs.scheduler.step(
            e1 + w * (e1 - e0) + v / (m * (1 - m)) * ((1 - m) * e0 + m * e1 - em), t, z
        ).prev_sample
    expected = theirs.image_processor.postprocess(theirs.vae.decode(z / 0.18215).sample)
    ours = Pipeline.from_pretrained(models / version)
    assert difference(ours(PROMPTS, steps=6, guidance=Guidance(w=w, v=v, m=m, space=space), noise=NOISE), expected) <= 1
    assert difference(ours(PROMPTS, steps=6, guidance=Guidance(w=w), noise=NOISE), expected) > 2


def test_nouns_are_found_in_another_tokenizers_pieces():
    class Letters(TextEncoder):
        end_token = 1

        def tokenize(self, text):
            return [0, *map(ord, text.replace(" ", "")), 1]

    class Bytes(TextEncoder):
        def tokenize(self, text):
            return list(text.encode())

    assert noun_mask(["a red bus"], Letters(), 10)[0].nonzero().flatten().tolist() == [5, 6, 7]
    assert noun_mask(["a red Bus"], Bytes(), 9)[0].nonzero().flatten().tolist() == [5, 6, 7, 8]  # With its space.


@pytest.mark.parametrize("prompt", ["a dog\u2019s \u201cbus\u201d", "a dog &amp; a bus", "a dog!! by a bus!"])
def test_nouns_are_found_among_punctuation_that_the_tokenizers_cut_differently(models, prompt):
    text = StableText(str(models / "2"))
    tokens = torch.tensor(text.tokenize(prompt))
    assert tokens[noun_mask([prompt], text, len(tokens))[0]].tolist() == tokenize("dog bus")[1:-1]


@pytest.mark.parametrize("part", ["text_encoder", "unet", "vae"])
def test_missing_tensors_are_not_made_up(models, tmp_path, part):
    (path,) = (shutil.copytree(models / "1", tmp_path / "sd") / part).glob("*.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    del tensors[max(tensors)]
    save_file(tensors, path, {"format": "pt"})
    with pytest.raises(UserError, match=f"{part}.* lacks"):
        Pipeline.from_pretrained(tmp_path / "sd")


def test_a_tokenizer_without_its_vocabulary_is_refused(models, tmp_path):
    shutil.copytree(models / "1", tmp_path / "sd", ignore=shutil.ignore_patterns("tokenizer.json", "vocab*", "merges*"))
    with pytest.raises(UserError, match="lacks its vocabulary"):
        Pipeline.from_pretrained(tmp_path / "sd")


def test_an_early_config_has_the_size_that_diffusers_gives_it(models, tmp_path):
    path = shutil.copytree(models / "1", tmp_path / "sd") / "unet" / "config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "_diffusers_version": "0.6.0"}))
    with pytest.warns(FutureWarning):
        side = load_diffusers(tmp_path / "sd").unet.config.sample_size
    pipeline = Pipeline.from_pretrained(tmp_path / "sd")
    assert (pipeline.network.shapes.latent, pipeline.metadata.resolution) == ((4, side, side), 512)


def test_a_hub_name_serves_as_the_folder_does_and_needs_the_network_once(models, tmp_path, hub):
    hub.models["someone/sd"] = models / "2"
    Pipeline.from_pretrained("someone/sd")
    hub.requests.clear()
    for name, out in (("someone/sd", "hub"), (models / "2", "folder")):
        command("sample", "--checkpoint", name, "--prompt", "a bus", "--sampler.steps", 2, "--out", tmp_path / out)
    assert (tmp_path / "hub" / "000000.png").read_bytes() == (tmp_path / "folder" / "000000.png").read_bytes()
    assert not hub.requests


def test_halved_weights_give_the_same_images_in_fp16_and_come_back_exactly_for_fp32(models):
    pipeline, samplers = (
        Pipeline.from_pretrained(models / "1"),
        [SamplerConfig("ddim", 2, "fp16"), SamplerConfig("ddim", 2, "fp32")],
    )
    before = [pipeline.generate(PROMPTS, NOISE, sampler=sampler) for sampler in samplers]
    weights = [weight.clone() for weight in pipeline.network.parameters()]
    pipeline.halved_weights = HalvedWeights(
        [*pipeline.network.frozen_matrices(), *pipeline.text_encoder.frozen_matrices()]
    )  # as on CUDA
    assert sum(w.nbytes for w in pipeline.network.parameters()) < 0.52 * sum(w.nbytes for w in weights)
    for sampler, images in zip(samplers, before, strict=True):
        assert torch.equal(pipeline.generate(PROMPTS, NOISE, sampler=sampler), images)
    assert all(map(torch.equal, pipeline.network.parameters(), weights))


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        ("model_index.json", "_class_name", "StableDiffusionXLPipeline"),
        ("scheduler/scheduler_config.json", "beta_schedule", "linear"),
        ("scheduler/scheduler_config.json", "prediction_type", "sample"),
    ],
)
def test_other_models_are_refused_by_name(models, tmp_path, file, key, value):
    path = shutil.copytree(models / "1", tmp_path / "sd") / file
    path.write_text(json.dumps({**json.loads(path.read_text()), key: value}))
    with pytest.raises(UserError, match=value):
        Pipeline.from_pretrained(tmp_path / "sd")


def test_a_missing_extra_names_the_install_command(models, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"pip install '\.\[sd\]'"):
        Pipeline.from_pretrained(models / "1")


def test_the_config_is_appendix_d2s():
    config = load_config("sd15_lora")
    assert (
        config.model.backbone_config.lora_rank,
        config.optimizer.lr,
        config.train.steps * config.train.batch_size,
    ) == (
        4,
        1e-4,
        300 * 30,
    )


def test_fine_tuning_resumes_and_its_adapters_serve_us_and_diffusers(models, photos, tiny_encoders, tmp_path):
    base = [
        "--model.stable_diffusion",
        models / "2",
        "--encoders.clip",
        tiny_encoders["clip"],
        "--data.path",
        tmp_path / "data",
    ]
    small = ["--train.batch_size", 2, "--train.validate_every", 0, "--train.preview_every", 0, "--train.trackers", "[]"]
    flags = [
        "finetune",
        *base,
        *small,
        "--optimizer.lr",
        0.05,
        "--sampler.steps",
        2,
        "--train.activation_checkpointing",
        "true",
    ]
    command(
        *flags,
        "--source",
        photos,
        "--limit",
        4,
        "--train.steps",
        3,
        "--run_dir",
        tmp_path / "both",
        "--figures",
        "a giraffe",
    )
    cells = json.loads((tmp_path / "both" / "figures_3_and_4.json").read_text())["cells"]
    assert [cell["guidance"]["beta"] for cell in cells] == [1.0, 1.2, 1.4, 1.6] * 2
    run = tmp_path / "both" / "icfg"
    assert all("attn" in name and "lora" in name for name in load_file(checkpoint(run, 3) / "model.safetensors"))
    first = shutil.copytree(models / "2", tmp_path / "base")
    command(*flags, "--train.steps", 2, "--run_dir", tmp_path / "broken", "--model.stable_diffusion", first)
    shutil.rmtree(first)  # the base model moves
    Pipeline.from_pretrained(tmp_path / "broken" / "adapter-2", stable_diffusion=str(models / "2"))
    command(*flags, "--train.steps", 3, "--config", tmp_path / "broken" / "config.yaml")
    assert sorted(path.name for path in (tmp_path / "broken").glob("adapter*")) == ["adapter-2", "adapter-3"]
    assert tensor_bytes(tmp_path / "broken", 3) == tensor_bytes(run, 3)
    Job((*flags, "--train.steps", 3, "--run_dir", tmp_path / "two"), tmp_path / "log", 2).succeed()
    assert rows(tmp_path / "two" / "metrics.jsonl")[0]["loss"] == pytest.approx(
        rows(run / "metrics.jsonl")[0]["loss"], rel=1e-3
    )

    theirs, options = load_diffusers(models / "2"), {"latents": NOISE, "num_inference_steps": 2, "guidance_scale": 3}
    before = theirs(PROMPTS, **options).images
    theirs.load_lora_weights(run / "adapter-3", weight_name="pytorch_lora_weights.safetensors")
    ours = Pipeline.from_pretrained(run / "adapter-3")(PROMPTS, guidance=Guidance(w=2), noise=NOISE)
    assert difference(ours, theirs(PROMPTS, **options).images) <= 1 and difference(ours, before) > 2


def test_sweeps_scores_and_figures_work_on_it(models, photos, tiny_encoders, tmp_path):
    scoring = ["--encoders.clip", tiny_encoders["clip"], "--evaluation.metrics", "[fd_pixels,clip_score]"]
    source = ["--source", photos, "--limit", 2, "--out", tmp_path / "data"]
    command("prepare", "--config", "sd15_lora", "--model.stable_diffusion", models / "1", *source, *scoring)
    sweep = [
        "sweep",
        "table5",
        "--out",
        tmp_path / "out",
        "--data.path",
        tmp_path / "data",
        *scoring,
        "--sampler.steps",
        5,
    ]
    for _ in range(2):
        command(*sweep, "--evaluation.samples", 2, "--checkpoint", models / "1")
    assert [row["network_evaluations"] for row in rows(tmp_path / "out" / "sweep.jsonl")] == [12, 18, 16]
    with pytest.raises(UserError, match="holds other weights"):
        command(*sweep, "--checkpoint", models / "2")
    command(
        "figures",
        "norms",
        "--checkpoint",
        models / "1",
        "--prompt",
        "a bus",
        "--sampler.steps",
        2,
        "--out",
        tmp_path / "1.png",
    )
    assert len(json.loads((tmp_path / "1.json").read_text())["trajectories"][0]["t"]) == 3


def test_an_adapter_of_format_version_1_resumes_bit_for_bit(models, photos, tmp_path, capsys):
    flags = ["finetune", "--model.stable_diffusion", models / "1", "--encoders.clip", "scene-words"]
    flags += ["--data.path", tmp_path / "data", "--train.batch_size", 2, "--train.trackers", "[]"]
    flags += ["--train.validate_every", 0, "--train.preview_every", 0]
    command(*flags, "--source", photos, "--limit", 4, "--run_dir", tmp_path / "whole", "--train.steps", 2)
    command(*flags, "--run_dir", run := tmp_path / "old", "--train.steps", 1)

    # Version 1 named no backbone, and held the U-ViT's settings beside the adapter's.
    content = FORMAT.read(checkpoint(run, 1) / "config.json")
    recipe, config = content["recipe"], yaml.safe_load((run / "config.yaml").read_text())
    for settings in (content, recipe, config):
        del settings["model"]["backbone"], settings["encoders"]["text"]
        settings["model"] |= stored_form(UViTConfig())
        del settings["model"]["dropout"]
    recipe["model"]["stable_diffusion"], content["milestone"] = True, content.pop("permanent")
    del recipe["loss"], recipe["data"]["features"], config["loss"], content["latent_shift"], content["plugin_code"]
    Format("icfg-checkpoint", 1).write(checkpoint(run, 1) / "config.json", content)
    (run / "config.yaml").write_text(yaml.safe_dump(config))
    (run / "history.json").unlink()

    capsys.readouterr()
    command("train", "--resume", run, "--train.steps", 2)
    assert tensor_bytes(run, 2) == tensor_bytes(tmp_path / "whole", 2)
    assert "changes the settings" not in capsys.readouterr().err
