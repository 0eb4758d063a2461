import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest
import scipy.stats
from jobs import command, rows

from icfg.experiments import study, study_results
from icfg.experiments.operations import forward_operations, step_operations
from icfg.experiments.study_plan import load_study
from icfg.models.registry import InputShapes
from icfg.runtime.errors import UserError
from icfg.runtime.nested import merged
from icfg.storage.run import Run
from icfg.training.config_files import load_config
from icfg.training.launch import train

PLAN = """
config: smoke
seeds: [0, 1]
settings: {train: {preview_every: 0}}
variants: {icfg: null, cfg: {policy: {name: cfg}}}
samplings: {guided: null, plain: {guidance: {w: 0}}}
"""


def test_a_study_reports_its_runs_scores_with_paired_intervals(trained, data, tmp_path):
    (tmp_path / "plan.yaml").write_text(PLAN)
    for _ in range(2):
        command("study", tmp_path / "plan.yaml", "--out", tmp_path, "--data.path", data)
    found = {
        tuple(row[key] for key in ("variant", "sampling", "seed", "step")): row
        for row in rows(tmp_path / "study.jsonl")
    }
    assert len(found) == 16 and len(rows(tmp_path / "cfg" / "seed1" / "evaluations.jsonl")) == 4
    assert found["icfg", "guided", 0, 20]["fd_pixels"] == rows(trained / "evaluations.jsonl")[-1]["fd_pixels"]
    a, b = ([found[variant, "plain", seed, 20]["fd_pixels"] for seed in (0, 1)] for variant in ("cfg", "icfg"))
    low, high = scipy.stats.ttest_rel(a, b).confidence_interval()
    assert f"{(low + high) / 2:+.3g} ± {(high - low) / 2:.2g} |" in (tmp_path / "study.md").read_text()


def test_unfinished_study_keeps_earlier_results(data, tmp_path):
    def read_results():
        return {path.name: path.read_bytes() for path in tmp_path.glob("study.*")}

    (tmp_path / "plan.yaml").write_text(PLAN.replace("[0, 1]", "[0]"))
    arguments = ("study", tmp_path / "plan.yaml", "--out", tmp_path, "--data.path", data, "--train.steps", 2)
    for expected_file_count in (0, 3):
        expected = read_results()
        with Run(tmp_path / "icfg" / "seed0").claim("study"), pytest.raises(UserError, match="holds 1 of its 2 runs"):
            command(*arguments)
        assert read_results() == expected and len(expected) == expected_file_count
        assert Run(tmp_path / "cfg" / "seed0").steps() == [2]
        command(*arguments)


def test_study_retries_released_run(data, tmp_path, monkeypatch):
    (tmp_path / "plan.yaml").write_text(PLAN.replace("[0, 1]", "[0]"))
    with ExitStack() as other_job:
        other_job.enter_context(Run(tmp_path / "icfg" / "seed0").claim("study"))
        monkeypatch.setattr(study, "train", lambda *arguments: (train(*arguments), other_job.close()))
        command("study", tmp_path / "plan.yaml", "--out", tmp_path, "--data.path", data, "--train.steps", 2)
    assert [row["variant"] for row in rows(tmp_path / "study.jsonl")] == ["icfg", "icfg", "cfg", "cfg"]


@pytest.mark.parametrize(("old_encoders", "expected"), [("{}", 0.5), ("{latent_scale: 0.5}", None)])
def test_added_variant_inherits_unstated_latent_scale(trained, tmp_path, old_encoders, expected):
    run = Run(shutil.copytree(trained, tmp_path / "old" / "seed0"))
    run.write_config(merged(run.stored_settings(), {"encoders": {"latent_scale": 0.5}}))
    variants = {
        "new": "{policy: {name: cfg}}",
        "stated": "{encoders: {latent_scale: 2.0}}",
        "other_vae": "{encoders: {autoencoder: owner/vae}}",
        "old": f"{{encoders: {old_encoders}}}",
    }
    entries = ", ".join(f"{name}: {settings}" for name, settings in variants.items())
    (tmp_path / "plan.yaml").write_text(f"{{config: smoke, seeds: [0], variants: {{{entries}}}}}")
    runs = load_study(str(tmp_path / "plan.yaml"), tmp_path, {}).runs
    assert [config.encoders.latent_scale for _, config in runs] == [expected, 2.0, None, 0.5]


def test_study_pools_only_common_steps(tmp_path, monkeypatch):
    figures = []
    monkeypatch.setattr(study_results, "write_plot", lambda path, figure, dpi: figures.append(figure))
    labels = {"variant": "a", "sampling": "guided", "TFLOP": 1.0}
    results = [
        labels | {"seed": 0, "step": 5, "fid": 50.0},
        labels | {"seed": 0, "step": 10, "fid": 40.0, "val_loss_ema": 0.5},
        labels | {"seed": 1, "step": 10, "val_loss_ema": 0.5},
        labels | {"seed": 0, "step": 20, "fid": 10.0},
        labels | {"seed": 1, "step": 20, "fid": 12.0},
    ]
    study_results.write_results(results, {}, set(), tmp_path)
    text = (tmp_path / "study.md").read_text()
    assert [line for line in text.splitlines() if line.startswith("| a")] == [
        "| a | guided | 10 | 2 | 1 | 0.5 |  |",
        "| a | guided | 20 | 2 | 1 |  | 11 ± 1.4 |",
    ]
    assert "omitted, at these steps: 5, 10." in text and rows(tmp_path / "study.jsonl") == results
    assert figures[0].axes[0].lines[0].get_xydata().tolist() == [[20, 11]]


@pytest.mark.parametrize(("settings", "expected"), [("{}", None), ("{evaluation: {final_samples: 20000}}", 20_000)])
def test_study_omits_unrequested_final_score(tmp_path, settings, expected):
    (tmp_path / "base.yaml").write_text("extends: coco256_icfg\nevaluation: {final_samples: 30000}")
    plan = f"{{config: {tmp_path / 'base.yaml'}, seeds: [0], variants: {{a: {settings}}}}}"
    (tmp_path / "plan.yaml").write_text(plan)
    ((_, config),) = load_study(str(tmp_path / "plan.yaml"), tmp_path, {}).runs
    assert config.evaluation.final_samples == expected


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parents[2].glob("configs/studies/*.yaml")), ids=lambda path: path.stem
)
def test_the_shipped_studies_load(path, tmp_path):
    runs = load_study(path.stem, tmp_path, {}).runs
    assert len({config.run_dir for _, config in runs}) == len(runs) > 1


def test_operations_match_the_closed_form():
    config, n, d = load_config("coco256_icfg"), 334, 512
    blocks = 13 * (24 * n * d**2 + 4 * n**2 * d) + 6 * 4 * n * d**2
    unread = 78 * (18 * d**2 + 4 * n * d)  # text tokens in the last block
    forward = forward_operations(config.model, InputShapes())
    assert forward == pytest.approx(blocks - unread + 2 * 77 * 768 * d, rel=1e-3)
    assert step_operations(config.model, config.loss, config.optimizer, 256, InputShapes()) == pytest.approx(
        3 * 256 * forward, rel=0.02
    )


def test_a_sampling_may_differ_by_variant_and_only_the_last_step_may_be_scored(data, tmp_path):
    inner = "inner: {variants: {cfg: {guidance: {w: 0}, evaluation: {weights: model}}}}"
    plan = PLAN.replace("[0, 1]", "[0]").replace("plain: {guidance: {w: 0}}", inner) + "score: last\n"
    (tmp_path / "plan.yaml").write_text(plan)
    command("study", tmp_path / "plan.yaml", "--out", tmp_path, "--data.path", data, "--evaluation.every", 0)
    found = [(row["variant"], row["sampling"], row["step"]) for row in rows(tmp_path / "study.jsonl")]
    assert found == [("icfg", "guided", 20), ("cfg", "guided", 20), ("cfg", "inner", 20)]
    guided, inner = rows(tmp_path / "cfg" / "seed0" / "evaluations.jsonl")
    assert (guided["protocol"]["weights"], inner["protocol"]["weights"]) == ("ema", "model")
    assert (guided["network_evaluations"], inner["network_evaluations"]) == (12, 6)
