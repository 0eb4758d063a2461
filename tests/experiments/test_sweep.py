import re
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jobs import Job, checkpoint, command, rows
from PIL import Image

from icfg.datasets.loader import Examples
from icfg.datasets.manifest import Dataset
from icfg.diffusion.config import SamplerConfig
from icfg.diffusion.guidance import Guidance
from icfg.experiments import sweep_results
from icfg.experiments.sweep import load_cells
from icfg.experiments.sweep_results import pareto_front
from icfg.pipeline import Pipeline
from icfg.runtime.errors import UserError


@pytest.mark.parametrize(("name", "count"), [("table1", 35), ("table2", 6), ("table3", 10), ("table5", 3)])
def test_the_shipped_sweeps_have_the_papers_cells(name, count):
    assert len(load_cells(name, Guidance(), SamplerConfig(), {})) == count


def test_a_sweep_scores_as_the_evaluator_does_resumes_and_runs_on_two_processes(trained, tmp_path):
    plan, out = tmp_path / "plan.yaml", tmp_path / "out"
    plan.write_text("grids:\n- {guidance.w: [1, 2]}\n")
    command("sweep", plan, "--checkpoint", checkpoint(trained, 20), "--out", out)
    first = rows(out / "sweep.jsonl")
    assert first[0]["fd_pixels"] == rows(trained / "evaluations.jsonl")[-1]["fd_pixels"] != first[1]["fd_pixels"]

    plan.write_text("grids:\n- {guidance.w: [1, 2]}\n- {guidance.v: [0, 1], guidance.interval: [[0, 0.5]]}\n")
    Job(("sweep", plan, "--checkpoint", trained, "--out", out), tmp_path / "log", 2).succeed()
    assert rows(out / "sweep.jsonl")[:2] == first
    assert [row["network_evaluations"] for row in rows(out / "sweep.jsonl")] == [18, 18, 9, 12]  # The run's v is not 0.
    title, _, *table = (out / "sweep.md").read_text().splitlines()
    assert (title, len(table)) == ("Step 20, ema weights, 16 samples", 6)
    with pytest.raises(UserError, match="holds a sweep of"):
        command("sweep", plan, "--checkpoint", checkpoint(trained, 10), "--out", out)


def test_each_cell_keeps_its_first_images_and_the_best_cell_and_the_front_are_named(
    trained, data, tmp_path, monkeypatch
):
    (tmp_path / "plan.yaml").write_text("grids:\n- {guidance.w: [0, 8], guidance.negative: ['', '../$\\a$|']}\n")
    figures, out = [], tmp_path / "out"
    monkeypatch.setattr(sweep_results, "write_plot", lambda path, figure, dpi: figures.append(figure))
    flags = ["--checkpoint", trained, "--out", out, "--evaluation.metrics", "[fd_pixels,accuracy]"]
    command("sweep", tmp_path / "plan.yaml", *flags)
    shutil.rmtree(out / "sweep-images")  # A sweep of an earlier release has none.
    command("sweep", tmp_path / "plan.yaml", *flags)

    scores = rows(out / "sweep.jsonl")
    winner = min(range(4), key=lambda number: scores[number]["fd_pixels"])
    table = (out / "sweep.md").read_text().splitlines()[4:]
    assert ["**best**" in line for line in table] == [number == winner for number in range(4)]
    assert {len(re.findall(r"(?<!\\)\|", line)) for line in table} == {8}
    labelled = {text.xy: text.get_text() for text in figures[-1].axes[0].texts}
    assert set(labelled) == set(pareto_front([(row["accuracy"], row["fd_pixels"]) for row in scores]))
    assert all(label.startswith("w = ") for label in labelled.values())
    figures[-1].draw_without_rendering()  # This fails if the negative prompt is read as a formula.

    prompts = [Examples(Dataset(data).split("val"), 0).caption(number) for number in range(4)]
    expected = Pipeline.from_pretrained(trained, weights="ema")(prompts, guidance=Guidance(w=8, v=-0.25))
    (strip,) = out.glob("sweep-images/w=8_negative=-*.png")
    assert np.array_equal(Image.open(strip), np.hstack(expected)) and len(list(strip.parent.iterdir())) == 4


def test_a_rerun_without_a_front_leaves_no_front_of_other_scores(trained, tmp_path):
    (tmp_path / "plan.yaml").write_text('grids:\n- {guidance.negative: ["two\\nlines"]}\n')
    flags = [tmp_path / "plan.yaml", "--checkpoint", trained, "--out", tmp_path / "out", "--evaluation.metrics"]
    for metrics, fronts in (("[fd_pixels,accuracy]", 2), ("[fd_pixels]", 0)):
        command("sweep", *flags, metrics)
        assert len(list(tmp_path.glob("out/front.*"))) == fronts
    assert (tmp_path / "out/sweep.md").read_text().splitlines()[-1].startswith("| two lines |")


def test_failed_sweep_keeps_earlier_results(trained, tmp_path, monkeypatch):
    def read_results():
        return [(tmp_path / name).read_bytes() for name in ("sweep.md", "sweep-images.png")]

    def fail_scoring(*arguments):
        raise UserError("scoring failed")

    arguments = ("sweep", tmp_path / "plan.yaml", "--checkpoint", trained, "--out", tmp_path)
    (tmp_path / "plan.yaml").write_text("grids:\n- {guidance.w: [1, 2]}\n")
    command(*arguments)
    expected = read_results()
    (tmp_path / "plan.yaml").write_text("grids:\n- {guidance.w: [1, 3, 2]}\n")
    monkeypatch.setattr("icfg.evaluation.evaluator.Evaluator.score", fail_scoring)
    with pytest.raises(UserError, match="scoring failed"):
        command(*arguments)
    assert read_results() == expected


def test_imported_weights_keep_their_name_and_no_flag_of_an_earlier_call(trained, data, tmp_path):
    (tmp_path / "plan.yaml").write_text("grids:\n- {guidance.w: [1]}\n")
    source = ["--checkpoint", checkpoint(trained, 20) / "model.safetensors", "--data.path", data]
    flags = ["--out", tmp_path / "out", "--evaluation.metrics", "[fd_pixels]", "--evaluation.samples", 2]
    for more in (["--evaluation.seed", 7], []):
        command("sweep", tmp_path / "plan.yaml", *source, *flags, *more)
    protocols = [row["protocol"] for row in rows(tmp_path / "out" / "sweep.jsonl")]
    assert [(protocol["weights"], protocol["seed"]) for protocol in protocols] == [("model", 7), ("model", 0)]


@pytest.mark.parametrize("name", ["sweep", "study"])
def test_a_page_that_is_not_ours_is_not_overwritten(trained, data, tmp_path, name):
    (tmp_path / f"{name}.md").write_text("mine")
    arguments = ["table5", "--checkpoint", trained] if name == "sweep" else ["policies", "--data.path", data]
    with pytest.raises(UserError, match="would be overwritten"):
        command(name, *arguments, "--out", tmp_path)
    assert (tmp_path / f"{name}.md").read_text() == "mine"


def test_table_5_counts_the_papers_computation(trained, tmp_path):
    flags = ["--sampler.solver", "ddim", "--evaluation.samples", 2, "--evaluation.metrics", "[fd_pixels,accuracy]"]
    command("sweep", "table5", "--checkpoint", trained, "--out", tmp_path, *flags)
    assert [row["network_evaluations"] for row in rows(tmp_path / "sweep.jsonl")] == [100, 150, 130]
    assert (tmp_path / "front.png").exists()


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("grids:\n- {guidance.x: [1]}", "guidance.x"),
        ("grids:\n- {guidance.w: 1}", "a list"),
        ("grids:\n- {train.steps: [1]}", "only set guidance and sampler"),
        ("grids:\n- {guidance.m: [1]}", "guidance.m"),
        ("grids:\n- {guidance: [{w: 1}]}", "one setting"),
        ("grid: []", "grid"),
    ],
)
def test_a_bad_plan_is_named(tmp_path, text, named):
    (tmp_path / "plan.yaml").write_text(text)
    with pytest.raises(UserError, match=named):
        load_cells(str(tmp_path / "plan.yaml"), Guidance(), SamplerConfig(), {})


@given(st.sets(st.tuples(st.integers(0, 5), st.integers(0, 5))))
def test_the_front_is_what_nothing_dominates(points):
    unbeaten = {p for p in points if not any(q != p and q[0] >= p[0] and q[1] <= p[1] for q in points)}
    assert set(pareto_front([*points])) == unbeaten
