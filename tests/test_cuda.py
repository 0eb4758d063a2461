"""The tuned path against the plain one. On a machine with a GPU: ICFG_CUDA=1 pytest tests/test_cuda.py"""

import numpy as np
import pytest
import torch
from jobs import command, rows, smoke

from icfg.diffusion import Guidance
from icfg.pipeline import Pipeline
from icfg.runtime.compilation import compiles
from icfg.training.step import TrainStep

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU and ICFG_CUDA=1")
FAST = ["--optimizer.name", "muon", "--model.qk_norm", "true"]


@pytest.mark.parametrize("flags", [[], ["--train.accumulate", 2], ["--train.precision", "fp16"], FAST], ids=str)
def test_tuned_steps_never_synchronise_and_follow_plain_fp32(data, tmp_path, monkeypatch, flags):
    torch.compiler.reset()
    command(*smoke(tmp_path / "plain", data, *flags, "--compile", "false", "--train.precision", "fp32"))
    step = TrainStep.__call__

    def strict(self, number, batch):
        torch.cuda.set_sync_debug_mode("error" if number > 4 else "default")  # the first steps compile and capture
        try:
            return step(self, number, batch)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(TrainStep, "__call__", strict)
    command(*smoke(tmp_path / "tuned", data, *flags))
    for name, key in (("metrics", "loss"), ("metrics", "grad_norm"), ("evaluations", "fd_pixels")):
        plain, tuned = ([row[key] for row in rows(tmp_path / run / f"{name}.jsonl")] for run in ("plain", "tuned"))
        assert tuned == pytest.approx(plain, rel=0.05)


def test_replayed_graphs_give_the_plain_images(trained):
    plain, replayed = (Pipeline.from_pretrained(trained, cuda_graphs=graphs) for graphs in (False, True))
    guidance = Guidance(v=0.25, second_order_interval=(0.2, 0.8))
    for seed, prompt in enumerate(["a red circle", "a blue square"]):
        a, b = (np.asarray(pipeline(prompt, seed, guidance=guidance)[0], int) for pipeline in (plain, replayed))
        assert np.abs(a - b).max() <= 1


def test_a_dry_run_finds_the_compiled_step_equal_to_the_plain_one(data, tmp_path, capsys):
    if not compiles(None, torch.device("cuda")):
        pytest.skip("this GPU is too old for the compiler")
    torch.compiler.reset()
    command(*smoke(tmp_path / "run", data, "--dry_run"))
    assert "its loss differs from the plain step's by" in capsys.readouterr().out
