import shutil

import pytest
import torch
from jobs import command, rows, smoke

from icfg.evaluation import extractors
from icfg.evaluation.extractors import Dinov2
from icfg.models.dinov2 import official_positions


def test_positions_are_read_at_the_official_places_without_smoothing():
    """Bicubic interpolation written out: Keys' kernel with a = −0.75, at centres that are 37 / 16.1 apart."""
    positions = torch.randn(1, 1 + 37 * 37, 3, generator=torch.Generator().manual_seed(0))
    distance = (((torch.arange(16) + 0.5) * 37 / 16.1 - 0.5)[:, None] - torch.arange(-2, 39)).abs()
    near, far = 1.25 * distance**3 - 2.25 * distance**2 + 1, -0.75 * (distance**3 - 5 * distance**2 + 8 * distance - 4)
    weights = torch.where(distance < 1, near, far * (distance < 2))
    padded = torch.arange(-2, 39).clamp(0, 36)
    expected = torch.einsum("ih,jw,hwd->ijd", weights, weights, positions[0, 1:].view(37, 37, 3)[padded][:, padded])
    resized = official_positions(positions, 16)
    torch.testing.assert_close(resized[0, 1:], expected.flatten(0, 1), atol=1e-4, rtol=0)
    assert torch.equal(resized[0, 0], positions[0, 0])


def test_statistics_with_timms_positions_stay_usable_and_are_never_mixed_with_new_ones(
    dinov2, data, tmp_path, monkeypatch, capsys
):
    data, run = shutil.copytree(data, tmp_path / "data"), tmp_path / "run"
    flags = ["--evaluation.metrics", "[fd_dinov2]", "--evaluation.dinov2", dinov2]
    preparation = ["prepare", "--config", "smoke", "--source", "scenes", "--out", data, *flags]
    with monkeypatch.context() as patch:  # as version 0.1 prepared it
        patch.setattr(extractors, "Dinov2", lambda source, timm_positions: Dinov2(source, timm_positions=True))
        command(*preparation)
    earlier = (data / "statistics" / "dinov2.safetensors").read_bytes()
    command(*smoke(run, data, *flags, "--train.steps", 10))
    assert "rerun tools/prepare.py" in capsys.readouterr().err

    command(*preparation)
    command(*smoke(run, data, *flags))
    assert "timm's position embeddings" not in capsys.readouterr().err
    scores = rows(run / "evaluations.jsonl")
    taken = [(row["step"], row["protocol"]["references"]["dinov2"]["extractor"]) for row in scores]
    assert taken == [(10, "dinov2"), (10, "dinov2-official"), (20, "dinov2-official")]
    assert scores[0]["fd_dinov2"] != pytest.approx(scores[1]["fd_dinov2"], rel=1e-3)
    assert (data / "statistics" / "dinov2.safetensors").read_bytes() == earlier
