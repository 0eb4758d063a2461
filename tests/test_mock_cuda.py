"""The CUDA path on a stand-in for the driver, which runs no kernel: it shows control flow and memory, but no number.

ICFG_MOCK_CUDA names a program that runs a Python script on such a driver. MOCK_GIB and MOCK_CAPABILITY describe its
GPU, and its last line of output is a JSON object that counts what the GPU was asked to do.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from jobs import command, plugins, smoke

from icfg.experiments.benchmarks.stable_diffusion import save_random_pipeline

ROOT = Path(__file__).parent.parent
pytestmark = pytest.mark.skipif("ICFG_MOCK_CUDA" not in os.environ, reason="ICFG_MOCK_CUDA is not set")


def on_mock(script, *arguments, status=0, **gpu):
    environment = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    result = subprocess.run(
        ["bash", os.environ["ICFG_MOCK_CUDA"], ROOT / script, *map(str, arguments)],
        env={**environment, "PYTHON": sys.executable, **gpu},
        capture_output=True,
        text=True,
    )
    assert result.returncode == status, result.stdout + result.stderr
    return json.loads(result.stdout.splitlines()[-1]), result.stdout + result.stderr


PLUGINS = [
    *plugins("dit", "similarity_loss", "power_policy", "byte_text_encoder", "clean_prediction"),
    *("--model.backbone=dit", "--model.dropout=0.1", "--model.prediction=clean", "--encoders.text=bytes"),
    *("--loss.terms=[denoising,similarity]", "--policy.name=power", "--optimizer.name=muon"),
]


@pytest.mark.parametrize(
    ("micro_batches", "extra"),
    [(1, []), (2, ["--train.precision=fp16"]), (1, PLUGINS)],
    ids=["bf16", "fp16", "plugins"],
)
def test_the_compiled_step_has_no_graph_break_and_no_synchronisation(data, tmp_path, micro_batches, extra):
    """Runs of two lengths differ by their steps alone, since each logs, saves and scores only at its end."""
    periods = [f"--train.{name}_every=0" for name in ("log", "validate", "preview", "save")]
    flags = [
        *periods,
        "--evaluation.every=1000",
        "--train.batch_size",
        8 * micro_batches,
        "--train.accumulate",
        micro_batches,
    ]
    short, long = (
        on_mock("train.py", *smoke(tmp_path / str(steps), data, *flags, *extra, "--train.steps", steps)[1:])[0]
        for steps in (6, 26)
    )
    assert long["graph_breaks"] == long["graphs_skipped"] == 0
    assert long["syncs_in_capture"] <= ("--model.dropout=0.1" in extra)  # torch waits once to capture any dropout.
    assert long["graph_replays"] - short["graph_replays"] == 20 * 2 * micro_batches  # forward and backward
    assert long["captures"] == short["captures"]
    assert long["syncs"] <= short["syncs"]  # the first run may also compile what the second finds in the cache


def test_the_fast_recipes_step_is_one_graph_with_no_synchronisation(dinov2, tmp_path):
    """This is coco256_fast with flow matching, REPA, flips, decay and the averages, made small enough for toy data."""
    small = {
        "data": {
            "path": str(tmp_path / "data"),
            "resolution": 16,
            "scenes": 64,
            "dinov2": {"model": dinov2, "grid": 8},
        },
        "encoders": {"autoencoder": "pixels", "clip": "scene-words", "latent_scale": 1.0},
        "model": {"width": 32, "depth": 2, "heads": 2},
        "loss": {"repa": {"last_step": 10}},
        "optimizer": {"decay_steps": 1},
        "train": {"batch_size": 8, "accumulate": 1, "preview_every": 0, "validate_every": 0, "trackers": []},
        "evaluation": {"metrics": []},
    }
    (tmp_path / "small.yaml").write_text(json.dumps({"extends": "coco256_fast", **small}))
    command("prepare", "--config", tmp_path / "small.yaml", "--source", "scenes", "--out", tmp_path / "data")
    flags = ["--config", tmp_path / "small.yaml", "--train.steps"]
    short, long = (on_mock("train.py", *flags, steps, "--run_dir", tmp_path / str(steps))[0] for steps in (6, 26))
    assert long["graph_breaks"] == long["graphs_skipped"] == long["syncs_in_capture"] == 0
    assert long["graph_replays"] - short["graph_replays"] == 20 * 2
    assert long["captures"] == short["captures"] and long["syncs"] <= short["syncs"]


def test_the_step_is_cut_to_fit_a_small_gpu_and_only_there(data, tmp_path):
    large_step = ["--model.width", 256, "--model.patch_size", 1, "--train.batch_size", 512, "--compile", "false"]
    arguments = smoke(tmp_path, data, *large_step, "--dry_run")[1:]
    counts, output = on_mock("train.py", *arguments)
    assert "micro-batches" not in output and counts["peak_gib"] > 2
    counts, output = on_mock("train.py", *arguments, MOCK_GIB="2")
    assert re.search("each step is cut into [24] micro-batches", output) and counts["peak_gib"] < 2


def test_a_v100_stops_a_torch_that_has_no_kernels_for_it(data, tmp_path):
    _, output = on_mock("train.py", *smoke(tmp_path / "run", data)[1:], status=1, MOCK_CAPABILITY="70")
    assert "whl/cu126" in output and "Warning" not in output and not (tmp_path / "run").exists()


def test_stable_diffusion_keeps_its_frozen_weights_in_fp16_until_guidance_needs_fp32(tmp_path):
    save_random_pipeline(tmp_path / "sd", 8, 8)
    (tmp_path / "script.py").write_text(
        "import sys, torch\n"
        "from icfg.diffusion import Guidance\n"
        "from icfg.pipeline import Pipeline\n"
        "torch.backends.fp32_precision = 'tf32'\n"
        "pipeline = Pipeline.from_pretrained(sys.argv[1])\n"
        "for guidance in (Guidance(), Guidance(w=2, strict=True), Guidance()):\n"
        "    pipeline('a bus', steps=2, guidance=guidance)\n"
        "    layers = [*pipeline.network.modules(), *pipeline.text_encoder.modules()]\n"
        "    print('linear:', *{layer.weight.dtype for layer in layers if isinstance(layer, torch.nn.Linear)})\n"
    )
    _, output = on_mock(tmp_path / "script.py", tmp_path / "sd")
    assert re.findall("linear: (.*)", output) == ["torch.float16", "torch.float32", "torch.float32"]
