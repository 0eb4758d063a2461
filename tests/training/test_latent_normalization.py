"""The latent scale, shift, mean and standard deviation: where they come from, and that stored runs keep theirs."""

import json
import shutil

import pytest
import torch
import yaml
from jobs import command, smoke, steps, tensor_bytes
from released import downgrade_run

from icfg.datasets.loader import Examples
from icfg.datasets.manifest import Dataset
from icfg.models.autoencoder import load_autoencoder, to_uint8
from icfg.models.latent_normalization import LatentNormalization, read_latent_normalization
from icfg.pipeline import Pipeline
from icfg.runtime.errors import UserError
from icfg.storage.locate import load_metadata
from icfg.training import load_config
from icfg.training.examples import ExampleMaker

MEAN, STD = [-0.3, 0.1, 0.2, 0.4], [0.8, 1.0, 1.2, 1.5]


def update_vae_config(vae, **values):
    (vae / "config.json").write_text(json.dumps(json.loads((vae / "config.json").read_text()) | values))


@pytest.fixture(scope="module")
def vae_data(tiny_encoders, tmp_path_factory):
    directory, flags = tmp_path_factory.mktemp("vae_data"), ["--encoders.autoencoder", tiny_encoders["autoencoder"]]
    command("prepare", "--config", "smoke", "--source", "scenes", "--out", directory, "--limit", 8, *flags)
    return directory


@pytest.fixture
def vae(tiny_encoders, tmp_path):
    return shutil.copytree(tiny_encoders["autoencoder"], tmp_path / "vae")


@pytest.fixture
def train_run(vae, vae_data, tmp_path):
    def train(name, *flags):
        options = ["--encoders.autoencoder", vae, "--train.steps", 1, "--evaluation.every", 0]
        command(*smoke(tmp_path / name, vae_data, *options, *flags))
        return tmp_path / name

    return train


def test_unstated_scale_is_scaling_factor(vae, train_run):
    update_vae_config(vae, scaling_factor=1.5305)
    run = train_run("run")
    assert yaml.safe_load((run / "config.yaml").read_text())["encoders"]["latent_scale"] == 1.5305
    assert load_metadata(run).latent_normalization == LatentNormalization(1.5305)


def test_missing_scaling_factor_is_uvit_scale(vae):
    update_vae_config(vae, scaling_factor=None)
    assert read_latent_normalization(str(vae)).scale == 0.2301


def test_per_channel_statistics_match_diffusers_formula(vae, vae_data, train_run, tmp_path):
    update_vae_config(vae, latents_mean=MEAN, latents_std=STD)
    command("convert", "export", train_run("run", "--encoders.latent_scale", 0.5), "--out", tmp_path / "export")
    pipeline = Pipeline.from_pretrained(tmp_path / "export")
    batch = Examples(Dataset(vae_data).split("train"), 0).batch(range(2), 16)
    batch.noise.zero_()
    latents = batch.moments[:, :4].float()
    x0, _ = ExampleMaker(pipeline, load_config("smoke").policy, 1.0).encode(batch, 1.0)
    mean, std = (torch.tensor(values).view(1, 4, 1, 1) for values in (MEAN, STD))
    torch.testing.assert_close(x0, (latents - mean) * 0.5 / std)
    difference = pipeline._to_images(x0, "fp32").int() - to_uint8(load_autoencoder(str(vae)).decode(latents))
    assert difference.abs().max() <= 1


@pytest.mark.parametrize("is_released", [False, True])
def test_trained_weights_keep_normalization(vae, train_run, tmp_path, is_released):
    if not is_released:
        update_vae_config(vae, latents_mean=MEAN, latents_std=STD)
    flags = ["--encoders.latent_scale", 0.2301]
    run, uninterrupted = train_run("run", *flags), train_run("uninterrupted", *flags, "--train.steps", 2)
    expected = load_metadata(run).latent_normalization
    if is_released:
        downgrade_run(run)
    update_vae_config(vae, scaling_factor=9.0, latents_mean=[1, 1, 1, 1], latents_std=[2, 2, 2, 2])
    command("train", "--branch_from", run, "--run_dir", tmp_path / "branch", "--train.steps", 2)
    command("convert", "import", run, "--out", tmp_path / "imported")
    train_run("tuned", "--init_from", run)
    train_run("run", "--train.steps", 2)
    assert tensor_bytes(run, 2) == tensor_bytes(tmp_path / "branch", 2) == tensor_bytes(uninterrupted, 2)
    for name in ("run", "branch", "imported", "tuned"):
        assert load_metadata(tmp_path / name).latent_normalization == expected


@pytest.mark.parametrize("scaling_factor", [0.15, 4.0])
def test_non_unit_variance_requires_stated_scale(vae, train_run, tmp_path, scaling_factor):
    update_vae_config(vae, scaling_factor=scaling_factor)
    for flags in ([], ["--dry_run"]):
        with pytest.raises(UserError, match=r"standard deviation of .*--encoders\.latent_scale (0\.9|1\.0)"):
            train_run("run", *flags)
    assert not (tmp_path / "run/config.yaml").exists()
    assert steps(train_run("run", "--encoders.latent_scale", scaling_factor)) == [1]


def test_variance_check_covers_data_prepared_by_run(vae, tmp_path):
    update_vae_config(vae, scaling_factor=0.15)
    with pytest.raises(UserError, match="standard deviation of"):
        command("train", "--config", "smoke", "--run_dir", tmp_path / "run", "--encoders.autoencoder", vae)


@pytest.mark.parametrize(("scaling_factor", "expected"), [(None, 0.2301), (0.18215, 0.2301), (0.13025, None)])
def test_table_4_scale_is_for_its_own_vae(vae, scaling_factor, expected):
    update_vae_config(vae, scaling_factor=scaling_factor)
    assert load_config("coco256_cfg").encoders.latent_scale == 0.2301
    assert load_config("coco256_cfg", {"encoders": {"autoencoder": str(vae)}}).encoders.latent_scale == expected
    stated = {"autoencoder": str(vae), "latent_scale": 0.2301}
    assert load_config("coco256_cfg", {"encoders": stated}).encoders.latent_scale == 0.2301


@pytest.mark.parametrize("scaling_factor", [None, 0.18215])
def test_table_4_scale_requires_unit_variance_of_replaced_vae(vae, vae_data, tmp_path, scaling_factor):
    update_vae_config(vae, scaling_factor=scaling_factor)
    flags = ["--data.path", vae_data, "--run_dir", tmp_path / "run", "--encoders.autoencoder", vae]
    with pytest.raises(UserError, match="standard deviation of"):
        command("train", "--config", "coco256_icfg", *flags, "--encoders.clip", "scene-words")
    update_vae_config(vae, latents_std=[0.23] * 4)
    overrides = {"data": {"path": str(vae_data)}, "encoders": {"autoencoder": str(vae)}}
    assert load_config("coco256_icfg", overrides).encoders.latent_scale == 0.2301


@pytest.mark.parametrize(
    ("key", "value"),
    [("scaling_factor", 0), ("shift_factor", "x"), ("latents_mean", [0, 0]), ("latents_std", [1, 1, 1, 0])],
)
def test_invalid_vae_config_is_refused(vae, key, value):
    update_vae_config(vae, **{key: value})
    with pytest.raises(UserError, match=f"{key} in .*config.json must be"):
        read_latent_normalization(str(vae))


def test_added_study_seed_requires_same_normalization(vae, vae_data, tmp_path):
    def run_seeds(seed_count):
        settings = {"data": {"path": str(vae_data)}, "encoders": {"autoencoder": str(vae)}, "train": {"steps": 1}}
        settings["evaluation"] = {"metrics": [], "every": 0}
        plan = {"config": "smoke", "seeds": [*range(seed_count)], "variants": {"base": settings}}
        (tmp_path / "plan.yaml").write_text(yaml.safe_dump(plan))
        command("study", tmp_path / "plan.yaml", "--out", tmp_path / "study")

    update_vae_config(vae, scaling_factor=1.5)
    run_seeds(1)
    update_vae_config(vae, scaling_factor=0.8)
    run_seeds(2)
    assert load_metadata(tmp_path / "study/base/seed1").latent_normalization == LatentNormalization(1.5)
    update_vae_config(vae, latents_mean=MEAN)
    with pytest.raises(UserError, match="seed2 of the variant base cannot be pooled as seeds: latent_mean"):
        run_seeds(3)
