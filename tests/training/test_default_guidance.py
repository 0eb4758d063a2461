import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import yaml
from jobs import checkpoint, command, rows, smoke, steps
from released import downgrade_run

from icfg.diffusion import POLICIES, Guidance
from icfg.pipeline import Pipeline
from icfg.runtime.sections import updated
from icfg.storage.run import Run
from icfg.storage.scores import deciding_scores
from icfg.training import load_config, train


@pytest.mark.parametrize("policy", ["icfg", "cfg", "proportional"])
def test_a_policy_decides_v_except_in_the_table_4_configs(policy):
    def v(name, **guidance):
        config = load_config(name, {"policy": {"name": policy}, "guidance": guidance})
        return config.guidance.resolve(config.policy.rule.default_v).v

    assert v("flowers") == v("coco256_fast") == POLICIES.entries[policy].default_v
    assert v("coco256_icfg") == v("coco256_cfg") == v("flowers", strict=True) == 0
    assert v("flowers", v=0.1) == 0.1


def test_a_run_that_has_begun_keeps_its_v(data, tmp_path):
    assert load_config("demo", {"run_dir": str(tmp_path)}).guidance.v is None
    command(*smoke(tmp_path, data, "--guidance.v", 0, "--train.steps", 1))
    assert load_config("demo", {"run_dir": str(tmp_path)}).guidance.v == 0


def test_the_harmful_direction_gets_one_line_even_from_an_export(data, tmp_path, capsys):
    command(*smoke(tmp_path / "run", data, "--guidance.v", -0.25, "--train.steps", 1))
    command("convert", "export", tmp_path / "run", "--out", tmp_path / "export")
    sampling = ["sample", "--checkpoint", tmp_path / "export", "--prompt", "a circle", "--repeat", 2, "--batch_size", 1]
    command(*sampling, "--out", tmp_path / "default")
    assert "poorer matches" not in capsys.readouterr().err
    command(*sampling, "--out", tmp_path / "strict", "--guidance.strict", True)
    assert capsys.readouterr().err.count("a guidance.v below 0, such as -0.25, leads to better ones") == 1


def get_last_score(run):
    row = rows(run / "evaluations.jsonl")[-1]
    return row["protocol"]["guidance"]["v"], row["network_evaluations"]


def sample_v(source, output_directory, *flags):
    command("sample", "--checkpoint", source, "--prompt", "a circle", "--out", output_directory, *flags)
    return rows(output_directory / "samples.jsonl")[-1]["guidance"]["v"]


@pytest.fixture(params=["current", "released"])
def run(request, trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    if request.param == "released":
        downgrade_run(run)
    return run


def test_evaluate_at_zero_w_is_unguided(run):
    stored_rows = rows(run / "evaluations.jsonl")
    command("evaluate", run, "--step", 20, "--guidance.w", 0)
    assert get_last_score(run) == (0, 6)
    command("evaluate", run, "--step", 20, "--guidance.w", 0, "--guidance.v", 0)
    command("evaluate", run)
    assert rows(run / "evaluations.jsonl")[:-1] == stored_rows  # Both protocols had their scores already.
    command("evaluate", run, "--step", 20, "--guidance.w", 0, "--guidance.v", -0.25)
    assert get_last_score(run) == (-0.25, 18)


def test_default_v_protocol_decides_best_step(run):
    command("evaluate", run, "--guidance.v", 0)
    deciding_rows = deciding_scores(Run(run), Run(run).stored_settings())
    assert [row["protocol"]["guidance"]["v"] for row in deciding_rows] == [-0.25, -0.25]


def test_pipeline_at_zero_w_is_unguided(run):
    pipeline = Pipeline.from_pretrained(run)
    for w, expected_v, evaluation_count in ((0, 0, 6), (2, -0.25, 18)):
        actual = pipeline("a circle", guidance=replace(pipeline.metadata.guidance, w=w))
        assert pipeline.network_evaluations == evaluation_count
        np.testing.assert_array_equal(actual, pipeline("a circle", guidance=Guidance(w=w, v=expected_v)))


def test_export_and_import_keep_unstated_v(run, tmp_path):
    command("convert", "export", run, "--out", tmp_path / "export")
    command("convert", "import", tmp_path / "export", "--out", tmp_path / "imported")
    assert "v = -0.25" in (tmp_path / "export/README.md").read_text()
    for source in (run, tmp_path / "export", tmp_path / "imported"):
        assert sample_v(source, tmp_path / f"{source.name}-guided") == -0.25
        assert sample_v(source, tmp_path / f"{source.name}-unguided", "--guidance.w", 0) == 0


def test_grid_and_sweep_resolve_v_per_cell(run, tmp_path):
    command("grid", "--checkpoint", run, "--prompt", "a", "--across", "guidance.w", 0, 1, "--out", tmp_path / "a.png")
    columns = json.loads((tmp_path / "a.json").read_text())["columns"]
    assert [column["guidance"]["v"] for column in columns] == [0, -0.25]
    (tmp_path / "plan.yaml").write_text("grids:\n- {guidance.w: [0, 1]}\n- {guidance.w: [0], guidance.v: [0, -0.25]}")
    command("sweep", tmp_path / "plan.yaml", "--checkpoint", run, "--out", tmp_path / "sweep")
    assert [row["network_evaluations"] for row in rows(tmp_path / "sweep/sweep.jsonl")] == [6, 18, 18]


def test_study_resolves_v_per_sampling(data, tmp_path):
    plan = {
        "config": "smoke",
        "seeds": [0],
        "settings": {"data": {"path": str(data)}, "train": {"steps": 1}},
        "variants": {"icfg": {}},
        "samplings": {"guided": {}, "unguided": {"guidance": {"w": 0}}},
    }
    (tmp_path / "plan.yaml").write_text(yaml.safe_dump(plan))
    command("study", tmp_path / "plan.yaml", "--out", tmp_path / "study")
    assert [row["network_evaluations"] for row in rows(tmp_path / "study/study.jsonl")] == [18, 6]


@pytest.mark.parametrize(("policy", "expected_v"), [("cfg", 0), ("proportional", 0.75), ("icfg", -0.25)])
def test_branch_uses_own_policy_default(run, tmp_path, policy, expected_v):
    branch = tmp_path / "branch"
    command("train", "--branch_from", run, "--run_dir", branch, "--policy.name", policy, "--train.steps", 21)
    assert {row["protocol"]["guidance"]["v"] for row in rows(branch / "evaluations.jsonl")} == {expected_v}
    assert sample_v(checkpoint(branch, 20), tmp_path / "samples") == expected_v


def test_python_policy_override_changes_default(data, tmp_path):
    config = load_config("smoke", {"run_dir": tmp_path, "data": {"path": data}, "train": {"steps": 1}})
    train(updated(config, {"policy": {"name": "cfg"}}))
    assert get_last_score(tmp_path) == (0, 12)


def test_resume_keeps_protocol_and_prunes(run, capsys):
    command("train", "--resume", run, "--train.steps", 40, "--train.keep", 1)
    assert "changes the settings" not in capsys.readouterr().err
    scores = rows(run / "evaluations.jsonl")
    assert [(row["step"], row["protocol"]["guidance"]["v"]) for row in scores] == [(10 * n, -0.25) for n in range(1, 5)]
    assert set(steps(run)) == {40, min(scores, key=lambda row: row["fd_pixels"])["step"]}


@pytest.mark.parametrize("is_released", [False, True])
def test_stated_v_applies_at_zero_w_and_in_branch(data, tmp_path, is_released):
    run, branch = tmp_path / "run", tmp_path / "branch"
    command(*smoke(run, data, "--guidance.v", -0.25, "--train.steps", 1))
    command("train", "--branch_from", run, "--run_dir", branch, "--policy.name", "cfg", "--train.steps", 2)
    for directory in (run, branch) if is_released else ():
        downgrade_run(directory)
    for directory in (run, branch):
        command("evaluate", directory, "--guidance.w", 0)
        assert get_last_score(directory) == (-0.25, 18)
        assert sample_v(directory, directory / "samples", "--guidance.w", 0) == -0.25


def test_released_cfg_branch_drops_inherited_v(run, tmp_path):
    branch = tmp_path / "branch"
    command("train", "--branch_from", run, "--run_dir", branch, "--policy.name", "cfg", "--train.steps", 21)
    downgrade_run(branch)
    (branch / "evaluations.jsonl").unlink()
    command("evaluate", branch)
    assert get_last_score(branch) == (0, 12) and sample_v(branch, tmp_path / "samples") == 0


def test_released_cfg_branch_ranks_scores_without_inherited_v(trained, tmp_path):
    branch = tmp_path / "branch"
    command("train", "--branch_from", trained, "--run_dir", branch, "--policy.name", "cfg", "--train.steps", 21)
    command("evaluate", branch, "--guidance.v", -0.25)
    downgrade_run(branch)
    scores = deciding_scores(Run(branch), Run(branch).stored_settings())
    assert {row["protocol"]["guidance"]["v"] for row in scores} == {0}
