"""The files in examples/, used as a researcher would use them."""

import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from jobs import Job, checkpoint, command, plugins, rows, smoke, steps, untimed
from PIL import Image
from safetensors.torch import load_file

from icfg.datasets.loader import Examples
from icfg.datasets.manifest import Dataset
from icfg.pipeline import Pipeline
from icfg.runtime.errors import UserError
from icfg.training import load_config
from icfg.training.preparation import open_features

EXAMPLES = Path(__file__).parents[2] / "examples"
FLAGS = {
    "dit": "--model.backbone dit --model.dropout 0.2 --optimizer.name muon",
    "middle_text": "--model.backbone middle_text --model.depth 4",
    "similarity_loss": "--loss.terms [denoising,similarity] --loss.similarity.weight 0.5",
    "edge_alignment": "--data.features [edges] --data.edges.grid 4 --loss.terms [denoising,alignment]",
    "power_policy": "--policy.name power --policy.exponent 3",
    "coverage_metric": "--evaluation.metrics [coverage,fd_pixels] --evaluation.coverage.neighbours 2",
    "byte_text_encoder": "--encoders.text bytes --model.text_tokens 100",
    "clean_prediction": "--model.prediction clean",
    "stochastic_ddim": "--sampler.solver stochastic_ddim --sampler.eta 0.5",
}
TOGETHER = [name for name in FLAGS if name not in ("edge_alignment", "middle_text")]


def using(*examples):
    return [*plugins(*examples), *(word for name in examples for word in FLAGS[name].split())]


def train(run, *flags):
    """Without --data.path, the run prepares the toy data set, with any statistics and features."""
    return ("train", "--config", "smoke", "--run_dir", run, *flags)


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.safetensors")}


def logged(run, key):
    return [row[key] for row in rows(run / "metrics.jsonl") if key in row]


@pytest.mark.parametrize("name", FLAGS)
def test_an_example_trains_resumes_scores_and_samples(trained, tmp_path, name):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    command(*train(whole, *using(name)))
    command(*train(broken, *using(name), "--train.steps", 10))
    torch.manual_seed(123)  # A new process has another state of the generator.
    command("train", "--resume", broken, *plugins(name), "--train.steps", 20)
    assert files_of(checkpoint(broken, 20)) == files_of(checkpoint(whole, 20))
    assert untimed(broken / "metrics.jsonl") == untimed(whole / "metrics.jsonl")
    scores = rows(whole / "evaluations.jsonl")
    assert scores == rows(broken / "evaluations.jsonl") != rows(trained / "evaluations.jsonl")

    (whole / "evaluations.jsonl").unlink()
    command("evaluate", whole, *plugins(name))
    assert rows(whole / "evaluations.jsonl") == scores

    command("convert", "export", whole, "--out", tmp_path / "export")
    for source in (whole, tmp_path / "export"):
        command("sample", "--checkpoint", source, *plugins(name), "--prompt", "a red circle", "--out", source / "out")
    ours, exported = (np.asarray(Image.open(source / "out/000000.png")) for source in (whole, tmp_path / "export"))
    assert ours.std() > 0 and np.array_equal(ours, exported)


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
def test_the_command_at_the_top_of_an_example_runs(trained, tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(EXAMPLES)
    (line,) = re.findall(r"^ *python (.*)", path.read_text(encoding="utf-8").replace("\\\n", " "), re.MULTILINE)
    script, *arguments = shlex.split(line.replace("runs/demo", str(trained)).replace("/path/to/classes", "classes"))
    name = Path(script).stem
    if name == "train":
        arguments += ["--train.steps=2", "--data.scenes=64", "--evaluation.samples=8", "--train.trackers=[]"]
    elif name == "prepare":
        arguments += ["--config", "smoke"]
        for number in range(6):
            (folder := tmp_path / "classes" / f"class_{number % 2}").mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (20, 20), (40 * number, 0, 0)).save(folder / f"{number}.png")
    command(name, *arguments)
    written = {"train": "runs/*/evaluations.jsonl", "sample": "samples/*/000000.png", "prepare": "data/*/manifest.json"}
    assert list(tmp_path.glob(written[name]))


def test_the_examples_work_together_in_two_processes_and_are_read_without_their_files(tmp_path):
    flags = [*using(*TOGETHER), "--model.dropout", 0]  # Each rank would draw its own masks.
    command(*train(tmp_path / "one", *flags))
    run = tmp_path / "two"
    Job(train(run, *flags, "--train.accumulate", 2), tmp_path / "log", 2).succeed()
    for key in ("loss", "loss_similarity", "similarity_error", "val_loss", "grad_norm"):
        assert logged(run, key) == pytest.approx(logged(tmp_path / "one", key), rel=1e-3) and logged(run, key)

    # A job is a new process, in which nothing is registered.
    Job(("report", run, "--out", tmp_path / "report.html"), tmp_path / "log").succeed()
    assert "coverage by checkpoint; higher is better" in (tmp_path / "report.md").read_text()
    Job(("convert", "export", run, "--out", tmp_path / "export"), tmp_path / "log").succeed()
    assert sorted(files_of(tmp_path / "export")) == ["ema.safetensors"]
    sample = ("sample", "--checkpoint", tmp_path / "export", "--prompt", "a", "--out", tmp_path / "out")
    for number, arguments in enumerate([sample, ("train", "--resume", run), ("evaluate", run)]):
        job = Job(arguments, tmp_path / f"refusal{number}")
        assert job.wait() == [1] and "give --plugins FILE.py" in job.output and "Traceback" not in job.output
    needed = plugins("dit", "byte_text_encoder", "clean_prediction")
    Job((*sample, *needed, "--sampler.solver", "dpmpp_2m"), tmp_path / "log").succeed()


def test_dropout_resumes_exactly_in_two_processes(data, tmp_path):
    for name, stops in (("whole", [6]), ("broken", [3, 6])):
        for stop in stops:
            flags = [*using("dit", "similarity_loss"), "--train.steps", stop, "--evaluation.every", 0]
            Job(smoke(tmp_path / name, data, *flags), tmp_path / "log", 2).succeed()
    assert files_of(checkpoint(tmp_path / "broken", 6)) == files_of(checkpoint(tmp_path / "whole", 6))


def test_the_examples_compile_into_whole_graphs(tmp_path, monkeypatch):
    flags = [*using(*TOGETHER, "edge_alignment"), "--loss.terms", "[denoising,similarity,alignment]"]
    flags += ["--model.dropout", 0, "--train.steps", 5, "--loss.alignment.last_step", 3, "--train.log_every", 1]
    command(*train(tmp_path / "plain", *flags))
    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **_: real(function, backend="aot_eager", fullgraph=True))
    command(*train(tmp_path / "compiled", *flags, "--compile", "true"))
    assert logged(tmp_path / "compiled", "loss") == pytest.approx(logged(tmp_path / "plain", "loss"), rel=1e-4)
    assert [loss > 0 for loss in logged(tmp_path / "compiled", "loss_alignment")] == [True] * 3 + [False] * 2


def test_a_study_and_a_sweep_vary_a_plugins_settings(tmp_path):
    plan = {
        "config": "smoke",
        "seeds": [0],
        "settings": {"train": {"steps": 4}, "evaluation": {"metrics": ["coverage", "fd_pixels"]}},
        "variants": {
            "uvit": {},
            "aux": {"loss": {"terms": ["denoising", "similarity"], "similarity": {"weight": 2}}},
            "dit": {"model": {"backbone": "dit"}, "optimizer": {"name": "muon"}},
        },
    }
    (tmp_path / "study.yaml").write_text(json.dumps(plan))
    command("study", tmp_path / "study.yaml", "--out", tmp_path / "study", *plugins(*TOGETHER))
    cost = {row["variant"]: row["TFLOP"] for row in rows(tmp_path / "study/study.jsonl") if "coverage" in row}
    assert cost["uvit"] < cost["aux"] < 1.01 * cost["uvit"] and cost["dit"] != cost["uvit"]

    (tmp_path / "sweep.yaml").write_text("grids: [{sampler.solver: [stochastic_ddim], sampler.eta: [0, 1]}]")
    run = tmp_path / "study/dit/seed0"
    command("sweep", tmp_path / "sweep.yaml", "--checkpoint", run, "--out", tmp_path / "sweep", *plugins(*TOGETHER))
    first, second = rows(tmp_path / "sweep/sweep.jsonl")
    assert (first["protocol"]["sampler"]["eta"], second["protocol"]["sampler"]["eta"]) == (0, 1)
    assert first["fd_pixels"] != second["fd_pixels"] and first["network_evaluations"] == 6 * 3
    assert (tmp_path / "sweep/front.png").exists()


@pytest.mark.parametrize(("exponent", "policy"), [(1, "icfg"), (0, "cfg"), (-1, "proportional")])
def test_the_power_policy_contains_the_built_in_ones(data, tmp_path, exponent, policy):
    command(*smoke(tmp_path / "power", data, *using("power_policy"), "--policy.exponent", exponent))
    command(*smoke(tmp_path / "built-in", data, "--policy.name", policy))
    assert logged(tmp_path / "power", "loss") == pytest.approx(logged(tmp_path / "built-in", "loss"), rel=1e-5)


def test_an_auxiliary_loss_trains_its_own_parameters_and_the_backbone(trained, data, tmp_path):
    command(*smoke(tmp_path / "off", data, *using("similarity_loss"), "--loss.similarity.weight", 0))
    assert logged(tmp_path / "off", "loss_denoising") == pytest.approx(logged(trained, "loss"), rel=1e-5)
    run = tmp_path / "on"
    command(*smoke(run, data, *using("similarity_loss")))
    assert logged(run, "similarity_error")[-1] < 0.5 * logged(tmp_path / "off", "similarity_error")[-1]
    parts = np.add(logged(run, "loss_denoising"), logged(run, "loss_similarity"))
    assert logged(run, "loss") == pytest.approx(parts) and logged(run, "val_loss") != logged(trained, "val_loss")
    early, late = (load_file(checkpoint(run, step) / "loss.safetensors") for step in (10, 20))
    assert not any(early[name].equal(late[name]) for name in late)
    assert (
        load_file(checkpoint(run, 20) / "ema.safetensors").keys()
        == Pipeline.from_pretrained(trained).network.state_dict().keys()
    )
    with pytest.raises(UserError, match=r"loss\.similarity\.weight: 0\.5 → 0\.6"):
        command("train", "--resume", run, *plugins("similarity_loss"), "--loss.similarity.weight", 0.6)


def test_another_text_encoder_gets_its_own_tokens_with_and_without_the_cache(data, tmp_path, monkeypatch):
    seen, real = [], Examples.batch

    def batch(self, numbers, *arguments, **options):
        result = real(self, numbers, *arguments, **options)
        seen.append((self.caption(numbers[0]), result.text[0]))
        return result

    monkeypatch.setattr(Examples, "batch", batch)
    flags = using("byte_text_encoder")
    copy = shutil.copytree(data, tmp_path / "data")
    command(
        "prepare", "--config", "smoke", "--source", "scenes", "--out", copy, "--text_cache", "--model.text_tokens=77"
    )
    command(*smoke(tmp_path / "plain", copy, *flags, "--model.text_tokens", 77))  # CLIP's cache must not serve.
    assert seen and all(ids.tolist() == [*caption.encode()] + [256] * (77 - len(caption)) for caption, ids in seen)

    command(
        "prepare",
        "--config",
        "smoke",
        "--source",
        "scenes",
        "--out",
        copy,
        "--text_cache",
        *flags,
        "--model.text_tokens=77",
    )
    command(*smoke(tmp_path / "cached", copy, *flags, "--model.text_tokens", 77))
    assert any(text.is_floating_point() for _, text in seen)
    assert logged(tmp_path / "cached", "loss") == pytest.approx(logged(tmp_path / "plain", "loss"), rel=1e-3)


def test_each_example_gets_the_feature_of_its_own_image(data, tmp_path):
    copy, flags = shutil.copytree(data, tmp_path / "data"), using("edge_alignment")
    with pytest.raises(UserError, match="lacks the feature edges"):
        command(*smoke(tmp_path / "run", copy, *flags))
    command("prepare", "--config", "smoke", "--source", "scenes", "--out", copy, *flags[:5])
    config = load_config("smoke", {"data": {"features": ["edges"], "edges": {"grid": 4}}}).data
    dataset = Dataset(copy)
    batch = Examples(dataset.split("train"), seed=5, features=open_features(dataset, config)).batch(range(100), 16)
    images = ((batch.moments[:, :3].float() + 1) * 127.5).round()  # In pixels, the latent is the image.
    expected = config.entries("features")["edges"].extract(images)
    torch.testing.assert_close(batch.features["edges"].float(), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("metric", "lower"), [("coverage", False), ("fd_pixels", True)])
def test_pruning_keeps_the_checkpoint_that_the_first_metric_calls_best(tmp_path, metric, lower):
    flags = [*using("coverage_metric"), "--evaluation.metrics", f"[{metric}]", "--evaluation.every", 5]
    command(*train(tmp_path, *(flags if metric == "coverage" else flags[-4:])))
    scores = [
        row | {metric: value} for row, value in zip(rows(tmp_path / "evaluations.jsonl"), [9, 1, 5, 5], strict=True)
    ]
    (tmp_path / "evaluations.jsonl").write_text("".join(json.dumps(row) + "\n" for row in scores))
    command("train", "--resume", tmp_path, *plugins("coverage_metric"), "--train.keep", 1)
    assert steps(tmp_path) == [10 if lower else 5, 20]


def test_a_stochastic_solvers_image_depends_on_its_seed_and_not_on_its_batch(trained, tmp_path):
    for size in (1, 3):
        flags = [*using("stochastic_ddim"), "--repeat", 3, "--batch_size", size, "--out", tmp_path / str(size)]
        command("sample", "--checkpoint", trained, "--prompt", "a", *flags)
    alone, batched = (
        np.array([Image.open(path) for path in sorted(tmp_path.glob(f"{size}/*.png"))], int) for size in (1, 3)
    )
    assert np.abs(alone - batched).max() <= 1 < np.abs(alone[0] - alone[1]).max()
    (image,) = Pipeline.from_pretrained(trained)("a", solver="stochastic_ddim", solver_settings={"eta": 0.5})
    assert np.array_equal(image, alone[0])


def test_a_source_gets_the_checks_and_splits_of_any_other(tmp_path):
    for number in range(40):
        (folder := tmp_path / "classes" / ["sea_lion", "fox"][number % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (20, 20), (6 * number, 0, 0)).save(folder / f"{number}.png")
    (folder / "broken.png").write_bytes(b"no image")
    flags = [*plugins("class_folders_source"), "--data.source", "class_folders", "--data.template", "a  {}"]
    command("prepare", "--config", "smoke", "--source", folder.parent, "--out", tmp_path / "data", *flags)
    dataset = Dataset(tmp_path / "data")
    train_split, val_split = dataset.split("train"), dataset.split("val")
    assert (len(train_split), len(val_split), list(dataset.manifest.skipped)) == (38, 2, ["fox/broken.png"])
    assert {train_split[position].captions[0] for position in range(38)} == {"a sea lion", "a fox"}
