"""CMMD's preprocessing and reference images, against Pillow and open_clip."""

import json

import numpy as np
import open_clip
import pytest
import torch
from jobs import command, rows, smoke
from PIL import Image
from scipy.spatial.distance import cdist

from icfg.evaluation import Reference, extractors, statistics
from icfg.pipeline import Pipeline


@pytest.fixture
def cmmd_flags(tiny_encoders, monkeypatch):
    monkeypatch.setattr(extractors, "CMMD_VISION", {"image_size": 14})
    return ["--evaluation.metrics", "[cmmd,fd_pixels]", "--evaluation.cmmd.model", tiny_encoders["clip"]]


@pytest.fixture
def embed_images(tiny_encoders):
    """Embed PIL images after a center crop and one bicubic resize to the model's input size."""
    model, _, preprocess = open_clip.create_model_and_transforms(f"local-dir:{tiny_encoders['clip']}")

    @torch.no_grad()
    def embed(images):
        squares = [image.crop((3, 0, 27, 24)) if image.size == (30, 24) else image for image in images]
        pixels = [preprocess(square.resize((14, 14), Image.Resampling.BICUBIC)) for square in squares]
        return model.eval().encode_image(torch.stack(pixels), normalize=True).double()

    return embed


def open_images(directory):
    return [Image.open(path) for path in sorted(directory.glob("*.jpg"))]


def compute_cmmd(first, second):
    pairs = ((first, first), (second, second), (first, second))
    return 1000 * np.dot([np.exp(-cdist(x, y, "sqeuclidean") / 200).mean() for x, y in pairs], [1, 1, -2])


def prepare_data(source, output_directory, flags):
    command("prepare", "--config", "smoke", "--source", source, "--out", output_directory, *flags)
    return output_directory


def test_reference_is_first_originals_by_name(photos, cmmd_flags, embed_images, tmp_path, monkeypatch):
    assert extractors.CmmdEmbeddings.reference_limit == 30_000
    monkeypatch.setattr(extractors.CmmdEmbeddings, "reference_limit", 4)
    monkeypatch.setattr(statistics, "KEPT_FEATURES", 2)
    directory = prepare_data(photos, tmp_path / "data", cmmd_flags) / "statistics"
    cmmd_reference, pixel_reference = map(Reference.read, sorted(directory.iterdir()))
    expected = embed_images(open_images(photos / "val")[:4])
    torch.testing.assert_close(cmmd_reference.features, expected, atol=1e-6, rtol=0)
    assert (cmmd_reference.count, cmmd_reference.origin["resolution"]) == (4, 14)
    assert (pixel_reference.count, len(pixel_reference.features)) == (6, 2)


def test_image_files_are_resized_once(photos, cmmd_flags, embed_images, tmp_path):
    data, output_path = prepare_data(photos, tmp_path / "data", cmmd_flags), tmp_path / "scores.json"

    def score_images(split):
        command("evaluate", "--images", photos / split, "--data.path", data, "--json", output_path, *cmmd_flags)
        return json.loads(output_path.read_text())

    expected = compute_cmmd(*(embed_images(open_images(photos / split)) for split in ("train", "val")))
    assert score_images("train")["cmmd"] == pytest.approx(expected, rel=1e-4)
    self_distances = score_images("val")  # Each metric must read the files as its own reference did.
    assert [self_distances["cmmd"], self_distances["fd_pixels"]] == pytest.approx([0, 0], abs=1e-7)


def test_legacy_statistics_keep_separate_protocol(photos, cmmd_flags, embed_images, tmp_path, monkeypatch, capsys):
    data, run = tmp_path / "data", tmp_path / "run"
    with monkeypatch.context() as patch:  # Version 0.7.0 used the plain embeddings.
        patch.setattr(extractors, "CmmdEmbeddings", extractors.ClipEmbeddings)
        prepare_data(photos, data, cmmd_flags)
    (legacy_path,) = data.glob("statistics/cmmd-*")
    legacy_bytes = legacy_path.read_bytes()
    command(*smoke(run, data, *cmmd_flags, "--train.steps", 1))
    assert "cmmd does not match the published code" in capsys.readouterr().err

    prepare_data(photos, data, cmmd_flags)
    generated_images, generate = [], Pipeline.generate

    def record_images(*arguments):
        images = generate(*arguments)
        generated_images.extend(Image.fromarray(image.permute(1, 2, 0).numpy()) for image in images)
        return images

    monkeypatch.setattr(Pipeline, "generate", record_images)
    command("evaluate", run)
    assert "does not match" not in capsys.readouterr().err and legacy_path.read_bytes() == legacy_bytes
    legacy_row, current_row = rows(run / "evaluations.jsonl")
    assert [row["protocol"]["references"]["cmmd"]["resolution"] for row in (legacy_row, current_row)] == [16, 14]
    expected = compute_cmmd(embed_images(generated_images), embed_images(open_images(photos / "val")))
    assert current_row["cmmd"] == pytest.approx(expected, rel=1e-4)
