"""Configs that extend one another, and what training takes from the manifest."""

import json
import shutil

import pytest
import torch
from jobs import checkpoint, command, rows, smoke, tensor_bytes

from icfg.datasets.loader import Examples
from icfg.datasets.manifest import Dataset
from icfg.models.autoencoder import load_autoencoder, to_uint8
from icfg.pipeline import Pipeline
from icfg.runtime.errors import UserError
from icfg.runtime.sections import updated
from icfg.storage.metadata import FORMAT
from icfg.training import load_config, train
from icfg.training.config_files import SHIPPED
from icfg.training.examples import ExampleMaker


@pytest.mark.parametrize("path", sorted(SHIPPED.glob("*.yaml")), ids=lambda path: path.stem)
def test_a_shipped_config_loads_in_silence_and_has_its_own_run(path, capsys):
    assert load_config(path.stem).run_dir.endswith(f"runs/{path.stem}") and not capsys.readouterr().err


def test_a_config_extends_a_file_beside_it_which_extends_a_shipped_one(tmp_path):
    (tmp_path / "smoke.yaml").write_text("extends: smoke\nseed: 3\ntrain: {steps: 7, log_every: 1}")
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/child.yaml").write_text("train: {steps: 9}\nextends: ../smoke.yaml")
    expected = updated(load_config("smoke"), {"seed": 4, "train": {"steps": 9, "log_every": 1}})
    assert load_config(tmp_path / "mine/child.yaml", {"seed": 4}) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("extends: b.yaml", "extends itself"),
        ("extends: typo", r"a\.yaml: extends: there is no file typo"),
        ("extends: [smoke, demo]", "one config or file"),
        ("extends: .", "there is no file"),
        ("extends:", "one config or file"),
    ],
)
def test_a_bad_extends_is_named(tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(text)
    (tmp_path / "b.yaml").write_text("extends: a.yaml")
    with pytest.raises(UserError, match=message):
        load_config(tmp_path / "a.yaml")


def test_a_files_setting_for_a_part_that_is_not_chosen_gets_a_warning(tmp_path, capsys):
    (path := tmp_path / "mine.yaml").write_text("extends: smoke\nmodel: {stable_diffusion: someone/model}")
    assert load_config(path).model.backbone == "stable_diffusion" and not capsys.readouterr().err
    path.write_text("extends: smoke\nmodel: {lora_rank: 8}")
    assert load_config(path, {"model": {"prediction": "noise"}}).model == load_config("smoke").model
    assert "model.lora_rank has no effect" in capsys.readouterr().err


def test_a_value_in_a_file_is_read_as_a_flag_is(tmp_path):
    (path := tmp_path / "mine.yaml").write_text("run_dir: 2024-01-02\noptimizer: {lr: 1e-3}")
    config = load_config(path, {"model": {"lora_rank": 4}})  # An unused setting may have its default.
    assert config.run_dir.endswith("/2024-01-02") and config.optimizer.lr == 0.001
    path.write_text("seed: 010")
    with pytest.raises(UserError, match="seed"):
        load_config(path)


def test_training_from_python_equals_the_command(trained, data, tmp_path):
    train(load_config("smoke", {"run_dir": tmp_path, "data": {"path": data}}))
    assert tensor_bytes(tmp_path, 20) == tensor_bytes(trained, 20)


def test_training_takes_the_resolution_and_unnamed_encoders_from_the_manifest(tmp_path, capsys):
    data = tmp_path / "data"
    command("prepare", "--config", "smoke", "--source", "scenes", "--out", data, "--data.resolution", 8)
    command(*smoke(tmp_path / "run", data, "--train.steps", 1))
    assert "prepared at resolution 8" in capsys.readouterr().err
    assert Pipeline.from_pretrained(tmp_path / "run")("a")[0].size == (8, 8)
    with pytest.raises(UserError, match="resolution 8, not 16"):
        command(*smoke(tmp_path / "other", data, "--data.resolution", 16))

    (tmp_path / "bare.yaml").write_text(f"data: {{path: {data}}}")
    config = load_config(tmp_path / "bare.yaml")
    assert (config.data.resolution, config.encoders) == (8, load_config("smoke").encoders)


def test_a_vaes_shift_factor_is_applied_both_ways_but_not_in_a_run_that_predates_it(tiny_encoders, tmp_path):
    vae = shutil.copytree(tiny_encoders["autoencoder"], tmp_path / "vae")
    (vae / "config.json").write_text(json.dumps(json.loads((vae / "config.json").read_text()) | {"shift_factor": 0.3}))
    data, run, flags = tmp_path / "data", tmp_path / "run", ["--encoders.autoencoder", vae]
    command("prepare", "--config", "smoke", "--source", "scenes", "--out", data, "--limit", 8, *flags)
    flags += ["--encoders.latent_scale", 2]
    command(*smoke(run, data, *flags, "--train.steps", 1))

    (tmp_path / "bare.yaml").write_text(f"data: {{path: {data}}}")
    assert load_config(tmp_path / "bare.yaml").encoders.autoencoder == str(vae)

    pipeline = Pipeline.from_pretrained(run)
    batch = Examples(Dataset(data).split("train"), 0).batch(range(2), 16)
    batch.noise.zero_()
    mean = batch.moments[:, :4].float()
    x0, _ = ExampleMaker(pipeline, load_config("smoke").policy, 1.0).encode(batch, 1.0)
    torch.testing.assert_close(x0, (mean - 0.3) * 2)  # This is how diffusers' pipelines apply it.
    difference = pipeline._to_images(x0, "fp32").int() - to_uint8(load_autoencoder(str(vae)).decode(mean))
    assert difference.abs().max() <= 1

    path = checkpoint(run, 1) / "config.json"
    FORMAT.write(path, {key: value for key, value in FORMAT.read(path).items() if key != "latent_shift"})
    command(*smoke(run, data, *flags, "--train.steps", 2))
    command(*smoke(tmp_path / "tuned", data, *flags, "--train.steps", 1, "--init_from", run))
    assert [Pipeline.from_pretrained(each).metadata.latent_shift for each in (run, tmp_path / "tuned")] == [0, 0]
    assert len(rows(run / "metrics.jsonl")) == 2
