"""The real VAE, CLIP and DINOv2 on a few real photos. ICFG_COCO_SAMPLE names a COCO 2014 folder, whole or in part."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from jobs import command, rows
from PIL import Image

from icfg.datasets.images import crop_image
from icfg.datasets.manifest import Dataset
from icfg.evaluation.config import EvaluationConfig
from icfg.evaluation.extractors import Dinov2
from icfg.models.autoencoder import load_autoencoder, to_uint8
from icfg.models.config import EncodersConfig, OpenClipModel
from icfg.training.repa_config import Dinov2Feature

COCO = Path(os.environ.get("ICFG_COCO_SAMPLE", "")).absolute()
pytestmark = pytest.mark.skipif("ICFG_COCO_SAMPLE" not in os.environ, reason="set ICFG_COCO_SAMPLE; downloads 2.4 GB")


def test_text_states_are_openais(reference_values):
    encoder = OpenClipModel(EncodersConfig().clip).load_text_tower()
    for caption, positions in reference_values["text_states"].items():
        states = encoder(encoder.token_batch([caption], 77))[0]
        for position, expected in positions.items():
            assert states[int(position), :4].tolist() == pytest.approx(expected, abs=2e-4)


def test_similarities_are_openais(reference_values):
    annotations = json.loads((COCO / "annotations" / "captions_val2014.json").read_bytes())["annotations"]
    text, image_tower = (
        OpenClipModel(EncodersConfig().clip).load_text_tower(),
        OpenClipModel(EncodersConfig().clip).load_image_tower(),
    )
    for number, expected in reference_values["similarity"].items():
        image = crop_image((COCO / "val2014" / f"COCO_val2014_{int(number):012d}.jpg").read_bytes(), 256)
        captions = [entry["caption"] for entry in annotations if entry["image_id"] == int(number)]
        r = text.embed(captions) @ image_tower.embed(torch.tensor(image).permute(2, 0, 1)[None])[0]
        assert sorted(r.tolist()) == pytest.approx(sorted(expected), abs=2e-4)


@torch.no_grad()
def test_dinov2_features_are_the_official_codes_on_dgm_evals_input(reference_values):
    image = crop_image((COCO / "val2014" / "COCO_val2014_000000000802.jpg").read_bytes(), 256)
    features = Dinov2(EvaluationConfig().dinov2).eval()(torch.tensor(image).permute(2, 0, 1)[None])
    assert features[0, :6].tolist() == pytest.approx(reference_values["dinov2"], abs=1e-3)


@torch.no_grad()
def test_repa_teacher_matches_published_code():
    """The values are unit patch tokens from sihyun-yu/REPA at 67f7145, with facebookresearch/dinov2 at 7764ea0."""
    expected_by_patch = {
        0: [-0.051942, -0.096477, -0.044678, -0.04745],
        100: [0.063039, 0.058118, -0.058599, -0.042792],
        255: [-0.073761, -0.003561, 0.002126, -0.03587],
    }
    image = crop_image((COCO / "val2014" / "COCO_val2014_000000000802.jpg").read_bytes(), 256)
    teacher = Dinov2Feature("timm/vit_small_patch14_dinov2.lvd142m", channels=384).load().eval()
    (tokens,) = teacher(torch.tensor(image).permute(2, 0, 1)[None])
    for patch_index, expected in expected_by_patch.items():
        assert tokens[patch_index, :4].tolist() == pytest.approx(expected, abs=2e-5)


def test_uvit_s2_from_photos_to_scores_and_second_order_samples(tmp_path):
    data, run = tmp_path / "data", tmp_path / "run"
    config = ["--config", "coco256_icfg", "--evaluation.metrics", "[fd_dinov2,clip_score]"]
    command("prepare", *config, "--source", COCO, "--out", data, "--limit", 3)
    record = Dataset(data).split("train")[0]
    decoded = to_uint8(
        load_autoencoder(EncodersConfig().autoencoder).decode(torch.tensor(record.moments[None, :4]).float())
    )
    photo = crop_image((COCO / record.name).read_bytes(), 256)
    assert np.abs(decoded[0].permute(1, 2, 0).numpy() - photo.astype(float)).mean() < 15

    sizes = ["--train.steps", 2, "--train.batch_size", 2, "--train.validation_examples", 2, "--train.preview_every", 0]
    command(
        "train", *config, "--data.path", data, "--run_dir", run, *sizes, "--evaluation.samples", 2, "--sampler.steps", 2
    )
    (score,) = rows(run / "evaluations.jsonl")
    assert score["fd_dinov2"] > 0 and 0 < score["clip_score"] < 40 and score["too_few_samples"] == ["fd_dinov2"]
    command("sample", "--checkpoint", run, "--prompt", "a red bus", "--out", tmp_path / "out", "--guidance.v", 0.25)
    assert Image.open(tmp_path / "out" / "000000.png").size == (256, 256)
