import shutil

import numpy as np
import pytest
import torch
from jobs import checkpoint, command, rows, smoke
from official import official_weights
from safetensors.torch import load_file

from icfg.evaluation.reference import Reference
from icfg.pipeline import Pipeline
from icfg.runtime.errors import UserError


def test_official_weights_are_sampled_scored_fine_tuned_and_given_back(photos, tmp_path, encoder_flags):
    weights, imported, data = official_weights(), tmp_path / "imported", tmp_path / "data"
    torch.save(weights, tmp_path / "nnet_ema.pth")
    command("convert", "import", tmp_path / "nnet_ema.pth", "--out", imported, *encoder_flags)
    pipeline = Pipeline.from_pretrained(imported)
    assert pipeline.metadata.encoders.latent_scale == 0.23010 and pipeline("a bus", steps=2)[0].size == (16, 16)

    command("prepare", "--config", "smoke", "--source", photos, "--out", data, "--limit", 8, *encoder_flags)
    flags = ["--evaluation.metrics", "[fd_pixels]", "--evaluation.samples", 4, "--sampler.steps", 2]
    command("evaluate", imported, "--data.path", data, *flags)
    assert [row["step"] for row in rows(imported / "evaluations.jsonl")] == [0]

    tune = ["--init_from", imported, "--train.steps", 1, "--optimizer.lr", 1e-4, *encoder_flags]
    with pytest.raises(UserError, match=r"model\.width: 128 → 32.*latent_scale: 0\.2301 → 1\.0"):
        command(*smoke(tmp_path / "tuned", data, *tune, "--encoders.latent_scale", 1.0))
    sizes = ["--model.width", 128, "--model.depth", 4, "--model.patch_size", 2, "--model.mlp_ratio", 4]
    tune += ["--model.init", "scaled"]  # which says nothing about trained weights
    command(
        *smoke(tmp_path / "tuned", data, *tune, *sizes, "--model.text_tokens", 77, "--encoders.latent_scale", 0.2301)
    )
    tuned = load_file(checkpoint(tmp_path / "tuned", 1) / "model.safetensors")
    assert 0 < max((tuned[name] - weights[name]).abs().max() for name in weights) < 1e-4
    with pytest.raises(UserError, match="--init_from"):
        command(*smoke(imported, data, *encoder_flags))

    command("convert", "official", imported, "--out", tmp_path / "back.pth")
    torch.testing.assert_close(torch.load(tmp_path / "back.pth", weights_only=True), weights, atol=0, rtol=0)


def test_an_export_stands_alone_in_a_folder_or_on_the_hub(trained, tmp_path, hub):
    run, export = shutil.copytree(trained, tmp_path / "run"), tmp_path / "export"
    command("convert", "export", run, "--out", export)
    shutil.rmtree(run)
    (signature_file,) = export.glob("training-set-*.npz")
    expected_names = ["README.md", "config.json", "ema.safetensors", signature_file.name]
    assert sorted(path.name for path in export.iterdir()) == expected_names
    assert "32,836" in (export / "README.md").read_text() and str(tmp_path) not in (export / "config.json").read_text()
    hub.models["someone/model"] = export
    expected = Pipeline.from_pretrained(trained)("a red circle")
    for name in (export, "someone/model"):
        np.testing.assert_array_equal(Pipeline.from_pretrained(name)("a red circle"), expected)
    hub.requests.clear()
    np.testing.assert_array_equal(Pipeline.from_pretrained("someone/model")("a red circle"), expected)
    assert not hub.requests
    with pytest.raises(UserError, match="exists"):
        command("convert", "export", trained, "--out", export)


def test_what_the_official_code_would_misread_is_not_exported(trained, tmp_path):
    with pytest.raises(UserError, match="77 text tokens and heads 64 wide"):
        command("convert", "official", trained, "--out", tmp_path / "x.pth")
    assert not (tmp_path / "x.pth").exists()


@pytest.mark.parametrize(
    "arrays", [{"mean": np.zeros(2048)}, {"mu": np.zeros(64), "sigma": np.eye(64)}, {"mu": np.array([{}]), "sigma": 1}]
)
def test_other_npz_files_are_refused(tmp_path, arrays):
    np.savez(tmp_path / "x.npz", **arrays)
    with pytest.raises(UserError, match=r"x\.npz is not"):
        command("convert", "statistics", tmp_path / "x.npz", "--out", tmp_path / "out")


def import_statistics(folder, name, *flags):
    np.savez(folder / name, mu=np.zeros(2048, np.float16), sigma=np.eye(2048, dtype=np.float16))
    command("convert", "statistics", folder / name, "--out", folder / "out", *flags)
    return Reference.read(folder / "out").origin


@pytest.mark.parametrize(
    ("name", "flags", "mode", "resolution"),
    [
        ("fid_stats_mscoco256_val.npz", [], "legacy_pytorch", 256),
        ("stats.npz", ["--fid_mode", "clean"], "clean", 256),
        ("mine_clean_custom_na.npz", [], "clean", 256),
        ("mine_clean_custom_na.npz", ["--fid_mode", "clean", "--resolution", 64], "clean", 64),
        ("ffhq_clean_trainval70k_1024.npz", [], "clean", 1024),
        ("my_clean_set_legacy_pytorch_custom_na.npz", [], "legacy_pytorch", 256),
        ("cleaned.npz", ["--fid_mode", "legacy_pytorch"], "legacy_pytorch", 256),
    ],
)
def test_statistics_get_their_mode_from_the_flag_or_from_clean_fids_name(tmp_path, name, flags, mode, resolution):
    assert import_statistics(tmp_path, name, *flags) == {"extractor": f"inception-{mode}", "resolution": resolution}


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("mine_clean_custom_na.npz", ["--fid_mode", "legacy_pytorch"], "by its name .* mode clean"),
        ("cifar10_legacy_tensorflow_train_32.npz", [], "legacy_tensorflow, which icfg does not compute"),
        ("coco-Clean.npz", [], "say how it was made with --fid_mode"),
        ("stats.npz", ["--fid_mode", "other"], "fid_mode"),
    ],
)
def test_statistics_of_a_doubtful_mode_are_refused(tmp_path, name, flags, message):
    with pytest.raises(UserError, match=message):
        import_statistics(tmp_path, name, *flags)
    assert not (tmp_path / "out").exists()
