"""`--step best` loads the weights that were scored, in every command."""

import json
import shutil

import pytest
from jobs import checkpoint, command, rows, smoke, steps
from safetensors.torch import load_file

from icfg.evaluation.evaluator import Evaluator
from icfg.pipeline import Pipeline
from icfg.runtime.errors import UserError
from icfg.storage.locate import load_weights
from icfg.storage.metadata import FORMAT
from icfg.storage.run import Run

WEIGHTS = "ema-0.07"


@pytest.fixture(scope="module")
def pruned(data, tmp_path_factory):
    """A run whose best step, 4, has lost its earlier checkpoints, and that step's weights from before pruning."""
    run = tmp_path_factory.mktemp("pruned")
    flags = ["--ema.widths", "[0.05,0.1]", "--evaluation.weights", WEIGHTS, "--evaluation.every", 4]
    command(*smoke(run, data, *flags, "--sampler.steps", 2, "--train.save_every", 1, "--train.steps", 4))
    (row,) = rows(run / "evaluations.jsonl")
    (run / "evaluations.jsonl").write_text(json.dumps(row | {"fd_pixels": 0.0}) + "\n")
    tensors = load_weights(run, WEIGHTS).tensors
    command("train", "--resume", run, "--train.steps", 8, "--train.keep", 1)
    assert steps(run) == [4, 8]
    return run, tensors


def test_commands_load_scored_weights(pruned, tmp_path):
    (run, expected), plan = pruned, tmp_path / "plan.yaml"
    plan.write_text("grids:\n- {guidance.w: [1]}\n")
    flags = ["--checkpoint", run, "--step", "best"]
    command("sample", *flags, "--prompt", "a", "--out", tmp_path / "samples")
    command("sweep", plan, *flags, "--out", tmp_path / "sweep")
    command("figures", "norms", *flags, "--prompt", "a", "--out", tmp_path / "norms.png")
    command("figures", "inner", *flags, "--prompt", "a", "--out", tmp_path / "inner.png")
    command("grid", *flags, "--prompt", "a", "--out", tmp_path / "grid.png")
    command("grid", *flags[:2], "--across", "step", "best", "--prompt", "a", "--out", tmp_path / "steps.png")
    command("memorisation", *flags, "--samples", 2, "--out", tmp_path / "nearest.png")
    command("convert", "export", run, "--step", "best", "--out", tmp_path / "export")
    command("convert", "import", run, "--step", "best", "--config", "smoke", "--out", tmp_path / "imported")

    def read_json(name):
        return json.loads((tmp_path / name).read_text())

    records = [read_json("samples/samples.jsonl"), read_json("norms.json"), read_json("inner.json")["cells"][0]]
    records += [read_json("grid.json")["columns"][0], read_json("steps.json")["columns"][0], read_json("nearest.json")]
    assert [(record["step"], record["weights"]) for record in records] == [(4, WEIGHTS)] * 6
    assert read_json("sweep/sweep.jsonl")["weights"] == rows(run / "evaluations.jsonl")[0]["weights_checksum"]
    for actual in (
        load_file(tmp_path / "export" / "ema.safetensors"),
        load_weights(tmp_path / "imported").tensors,
        Pipeline.from_pretrained(run, step="best").network.state_dict(),
    ):
        assert all(actual[name].equal(tensor) for name, tensor in expected.items())


def test_explicit_weights_override_scored_weights(pruned, capsys):
    actual = Pipeline.from_pretrained(pruned[0], step="best", weights="model").network.state_dict()
    expected = load_file(checkpoint(pruned[0], 4) / "model.safetensors")
    assert all(actual[name].equal(tensor) for name, tensor in expected.items())
    assert f"using the model weights of step 4 as requested; that score is of {WEIGHTS}" in capsys.readouterr().err


def test_evaluate_marks_only_own_best(pruned, tmp_path, capsys):
    run = shutil.copytree(pruned[0], tmp_path / "run")
    command("evaluate", run)
    assert "fd_pixels 0 (too few samples)  (best)" in capsys.readouterr().out
    command("evaluate", run, "--sampler.precision", "fp16")
    output = capsys.readouterr().out
    assert "(best)" not in output and "(best of this protocol)" in output and "sampler.precision: fp32 → fp16" in output


def test_score_of_rewound_checkpoint_is_dropped(trained, tmp_path, monkeypatch):
    run = Run(shutil.copytree(trained, tmp_path / "run"))
    run.evaluations.rewind(10)

    def retrain_after_scoring(*arguments, original=Evaluator.compute_scores):
        scores = list(original(*arguments))
        run.rewind(10)
        checkpoint_config = FORMAT.read(checkpoint(run.folder, 10) / "config.json")
        shutil.copytree(checkpoint(run.folder, 10), checkpoint(run.folder, 20))
        FORMAT.write(checkpoint(run.folder, 20) / "config.json", checkpoint_config | {"step": 20})
        return scores

    monkeypatch.setattr(Evaluator, "compute_scores", retrain_after_scoring)
    with pytest.raises(UserError, match="1 of the checkpoints"):
        command("evaluate", run.folder)
    assert [row["step"] for row in run.evaluations.read()] == [10]
