"""Which runs are pooled as seeds, at which steps, and under which part of their protocol."""

import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jobs import checkpoint, command, rows, smoke
from reports import CFG, PROTOCOL, Report, make_run, make_seed, score

from icfg.experiments.metric_protocols import get_metric_protocol
from icfg.experiments.report import plots
from icfg.experiments.report.runs import Group, read_groups, split_by_common_steps
from icfg.runtime.nested import merged
from icfg.storage.history_file import get_history_path, write_history
from icfg.storage.metadata import FORMAT
from icfg.storage.protocols import get_sampling_protocol
from icfg.storage.run import Run
from icfg.storage.steps import resolve_step

QUICK_FLAGS = ("--train.steps", 2, "--evaluation.every", 0, "--train.preview_every", 0, "--train.validate_every", 0)
DINOV2 = {"extractor": "dinov2-base", "resolution": 256, "count": 40_504}
FID_AND_CLIP = {"metrics": ["fid", "clip_score"], "clip_score": "clip-l"}


@pytest.fixture
def make_report(tmp_path, monkeypatch):
    monkeypatch.setattr(plots, "curves", lambda *arguments: None)
    return lambda *runs: Report(tmp_path / "report.html", *runs)


def list_groups(*runs):
    return [[entry.run.folder.name for entry in group.entries] for group in read_groups(runs)]


def update_metadata(directory, **changes):
    FORMAT.write(directory / "config.json", merged(FORMAT.read(directory / "config.json"), changes))


def read_records(report, caption):
    header, *table = report.table(caption)
    return {row[0]: dict(zip(header, row, strict=True)) for row in table}


def test_data_is_compared_by_content(data, tmp_path, make_report):
    path = shutil.copytree(data, tmp_path / "data")
    command(*smoke(first := tmp_path / "first", path, *QUICK_FLAGS))
    command(*smoke(moved := tmp_path / "moved", data, *QUICK_FLAGS, "--seed", 1, "--train.log_every", 1))
    shutil.rmtree(path)
    command("prepare", "--config", "smoke", "--source", "scenes", "--out", path, "--data.scenes", 32)
    command(*smoke(other := tmp_path / "other", path, *QUICK_FLAGS, "--seed", 2))
    assert list_groups(first, moved, other) == [["first", "moved"], ["other"]]
    runs = read_records(make_report(first, moved, other), "Runs")
    assert [run["training data"] for run in runs.values()] == ["data set 1", "data set 1", "data set 2"]


@pytest.mark.parametrize(
    ("changes", "setting"),
    [
        ({"recipe": {"data": {"train": "other"}}}, "data.path"),
        ({"recipe": {"data": {"val": "other"}}}, "data.val"),
        ({"recipe": {"features": {"dinov2": "other"}}}, "features.dinov2"),
        ({"recipe": {"encoders": {"clip": "other"}}}, "fingerprints.data_clip"),
        ({"recipe": {"optimizer": {"lr": 1.0}}}, "optimizer.lr"),
        ({"recipe": {"decay": {"after": 1, "until": 2}}}, "decay.until"),
        ({"recipe": {"future_setting": 1}}, "future_setting"),
        ({"fingerprints": {"clip": "other"}}, "fingerprints.clip"),
        ({"plugin_code": {"loss mine": "other"}}, "plugin_code.loss mine"),
        ({"latent_shift": 0.5}, "latent_shift"),
    ],
)
def test_recorded_difference_splits_seeds(tmp_path, make_report, changes, setting):
    first, second = (make_seed(tmp_path / name, seed) for seed, name in enumerate("ab"))
    assert list_groups(first, second) == [["a", "b"]]
    update_metadata(checkpoint(second, 120_000), **changes)
    assert list_groups(first, second) == [["a"], ["b"]]
    assert setting in read_records(make_report(first, second), "Settings")


def test_moved_encoder_is_pooled(tmp_path):
    runs = [make_seed(tmp_path / name, seed, encoders={"clip": f"/{name}"}) for seed, name in enumerate("ab")]
    assert list_groups(*runs) == [["a", "b"]]


def test_initial_weights_are_compared_by_checksum(tmp_path):
    runs = []
    for seed, (name, path, checksum) in enumerate([("a", "/x", "1"), ("b", "/y", "1"), ("c", "/x", "2")]):
        runs.append(make_seed(tmp_path / name, seed, init_from=path))
        update_metadata(checkpoint(runs[-1], 120_000), recipe={"init_from": {"checksum": checksum, "run": name}})
    assert list_groups(*runs) == [["a", "b"], ["c"]]


def test_plugin_edit_between_resumes_splits_seeds(tmp_path):
    runs = [make_seed(tmp_path / name, seed) for seed, name in enumerate("ab")]
    for run, first_digest in zip(runs, ("new", "old"), strict=True):
        update_metadata(checkpoint(run, 120_000), plugin_code={"model mine": "new"})
        earlier = shutil.copytree(checkpoint(run, 120_000), checkpoint(run, 40_000))
        update_metadata(earlier, step=40_000, plugin_code={"model mine": first_digest})
    assert list_groups(*runs) == [["a"], ["b"]]


@pytest.mark.parametrize(
    ("starts", "expected"),
    [
        ([(0, "fp16"), (50, "auto")], "fp16 until step 50, then auto"),
        ([(0, "fp16"), (120_000, "auto")], "fp16"),
        ([(0, "fp16"), (0, "auto")], "auto"),
        ([(0, "auto"), (80, "fp16"), (50, "auto")], "auto"),
    ],
)
def test_precision_comes_from_history(tmp_path, starts, expected):
    first, second = (make_seed(tmp_path / name, seed) for seed, name in enumerate("ab"))
    entries = [{"step": step, "settings": {"train": {"steps": 1, "precision": value}}} for step, value in starts]
    write_history(Run(second), entries)
    groups = read_groups([first, second])
    assert groups[-1].entries[-1].identity.settings["train.precision"] == expected
    assert len(groups) == (1 if expected == "auto" else 2)


def test_unverified_runs_are_not_pooled(tmp_path, make_report):
    runs = [make_run(tmp_path / name, seed=seed) for seed, name in enumerate("ab")]
    runs += [make_seed(tmp_path / name, seed) for seed, name in enumerate("cd", 2)]
    get_history_path(Run(runs[-1])).write_text("{")
    assert list_groups(*runs) == [["a"], ["b"], ["c"], ["d"]]
    assert "history.json is unreadable: a, b, d." in make_report(*runs).text


def test_copy_with_edited_seed_is_not_pooled(trained, tmp_path, make_report):
    copy = Run(shutil.copytree(trained, tmp_path / "copy"))
    copy.write_config(copy.stored_settings() | {"seed": 1})
    assert f"copy is not pooled with {trained.name}: both have seed 0" in make_report(trained, copy.folder).text


def test_branches_pool_only_with_own_parents(data, tmp_path):
    for seed in (0, 1):
        command(*smoke(tmp_path / f"parent{seed}", data, *QUICK_FLAGS, "--seed", seed))
    for name, parent, seed in (("a", "parent0", 0), ("b", "parent1", 1), ("sibling", "parent0", 2)):
        source = checkpoint(tmp_path / parent, 2) if name == "b" else tmp_path / parent
        command("train", "--branch_from", source, "--run_dir", tmp_path / name, "--train.steps", 3, "--seed", seed)
    branches = [tmp_path / name for name in ("a", "b", "sibling")]
    assert list_groups(*branches) == [["a", "b"], ["sibling"]]
    moved = (tmp_path / "parent1").rename(tmp_path / "moved")
    assert list_groups(*branches) == [["a"], ["b"], ["sibling"]]
    assert list_groups(*branches, moved) == [["a", "b"], ["sibling"], ["moved"]]


def test_equal_lengths_are_grouped_first(tmp_path):
    plan = (("long0", 0, 20), ("short1", 1, 10), ("long1", 1, 20), ("short0", 0, 10), ("extended2", 2, 30))
    runs = [make_seed(tmp_path / name, seed, last_step=steps, train={"steps": steps}) for name, seed, steps in plan]
    assert list_groups(*runs) == [["long0", "long1", "extended2"], ["short1", "short0"]]


def test_stopped_seed_cuts_every_pooled_table(tmp_path, make_report):
    def make_curve(name, seed, values, **settings):
        scores = [score(step, value) for step, value in zip((50, 100, 300), values, strict=False)]
        last_step = scores[-1]["step"]
        log = [{"step": last_step, "loss": 1.0, "device_hours": 1.0}]
        return make_seed(tmp_path / name, seed, *scores, log=log, last_step=last_step, train={"steps": 300}, **settings)

    report = make_report(
        make_curve("s0", 0, [30.0, 20.0, 10.0]),
        make_curve("s1", 1, [34.0]),
        make_curve("cfg0", 0, [31.0, 22.0, 12.0], **CFG),
        make_curve("cfg1", 1, [37.0, 24.0, 14.0], **CFG),
    )
    pooled, complete = (read_records(report, "Best")[name] for name in ("s{0,1}", "cfg{0,1}"))
    assert (pooled["FID ↓"], pooled["step"], complete["FID ↓"], complete["remark"]) == ("32.0", "50", "13.0", "")
    assert float(pooled["deviation of FID ↓"]) == pytest.approx(np.std([30, 34], ddof=1))
    latex_rows = [line for line in (report.folder / "best-scores.tex").read_text().splitlines() if line[0] != "%"]
    for text in (*report.files.values(), "".join(latex_rows)):
        assert "cut at step 50; s1 unfinished at step 50 of 300" in text
    assert [row[:3] for row in report.table("FID minus")[1:]] == [["cfg{0,1}", "50", "2.0"]]
    assert "s{0,1}: cut at step 50." in report.text
    assert read_records(report, "Each seed")["s0"]["FID ↓"] == "10.0"


def test_final_scores_pool_at_common_length(tmp_path, make_report):
    def make_final(name, seed, values):
        scores = [score(step, value, {"samples": 30_000}) for step, value in values.items()]
        settings = {"train": {"steps": max(values)}, "evaluation": {"final_samples": 30_000}}
        run = make_seed(tmp_path / name, seed, *scores, last_step=max(values), log=[], **settings)
        write_history(Run(run), [{"step": 0, "settings": {"train": {"steps": step}}} for step in values])
        return run

    report = make_report(
        make_final("s0", 0, {100: 5.0, 200: 9.0, 300: 7.0}),
        make_final("s1", 1, {100: 5.0, 200: 8.0}),
        make_final("s2", 2, {400: 6.0}),
    )
    table = read_records(report, "Final score")
    assert [(name, row["FID ↓"], row["step"]) for name, row in table.items()] == [
        ("s{0,1}", "8.5", "200"),
        ("s2", "6.0", "400"),
    ]
    assert table["s{0,1}"]["remark"] == "cut at step 200; without s2: no score at these steps"


@given(st.dictionaries(st.integers(0, 5), st.sets(st.integers(0, 4), min_size=1)))
def test_common_steps_partition_the_seeds(steps):
    common_steps = split_by_common_steps([Group(list(range(6)))], steps)
    assert sorted(seed for group in common_steps for seed in group.entries) == sorted(steps)
    for group, actual in common_steps.items():
        assert actual and set(actual) == set.intersection(*(steps[seed] for seed in group.entries))


def test_added_metric_keeps_comparison(trained, data, tmp_path, make_report):
    run = tmp_path / "added"
    command(*smoke(run, data, "--policy.p_uncond", 0.2, "--evaluation.metrics", "[accuracy,fd_pixels]"))
    report = make_report(trained, run)
    expected = [
        added["fd_pixels"] - baseline["fd_pixels"]
        for baseline, added in zip(*(rows(each / "evaluations.jsonl") for each in (trained, run)), strict=True)
    ]
    assert [float(row[2]) for row in report.table("FD-pixels (too few samples) minus")[1:]] == expected
    best_rows = read_records(report, "Best checkpoint")
    assert [int(row["step"]) for row in best_rows.values()] == [
        resolve_step(Run(each), "best", None)[0] for each in (trained, run)
    ]
    assert best_rows[trained.name]["accuracy ↑"] == "" and best_rows["added"]["remark"] == "selected by accuracy"


def test_metric_added_mid_run_keeps_earlier_steps(tmp_path, make_report):
    first = make_run(tmp_path / "a", score(1, 9.0), score(2, 8.0, FID_AND_CLIP, clip_score=25.0))
    report = make_report(first, make_run(tmp_path / "b", score(1, 10.0), score(2, 6.0)))
    assert [row[1:3] for row in report.table("FID minus")[1:]] == [["1", "1.0"], ["2", "-2.0"]]
    assert read_records(report, "Best checkpoint")["a"]["CLIP score ↑"] == "25.0"
    assert report.table("CLIP score by checkpoint") == [["step", "a"], ["2", "25.0"]]


def test_best_checkpoint_may_predate_added_metric(tmp_path, make_report):
    run = make_seed(tmp_path / "a", 0, score(1, 7.0), score(2, 8.0, FID_AND_CLIP, clip_score=25.0))
    row = read_records(make_report(run), "Best checkpoint")["a"]
    assert (row["step"], row["FID ↓"], row["CLIP score ↑"]) == ("1", "7.0", "")


def test_other_extractor_splits_only_its_metric(tmp_path, make_report):
    runs = []
    for name, value in (("base", 1.0), ("large", 3.0)):
        protocol = {"metrics": ["fid", "fd_dinov2"], "references": {"dinov2": DINOV2 | {"extractor": name}}}
        runs.append(make_run(tmp_path / name, score(1, value, protocol, fd_dinov2=100 * value)))
    report = make_report(*runs)
    assert report.table("FID minus")[1][:3] == ["large", "1", "2.0"] and "FD-DINOv2 minus" not in report.text
    dinov2_tables = [table for caption, table in report.tables if caption.startswith("FD-DINOv2 by")]
    assert dinov2_tables == [[["step", "base"], ["1", "100.0"]], [["step", "large"], ["1", "300.0"]]]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"references": {"inception": {"count": 5}}}, {"fid", "precision", "shared"}),
        ({"clip_score": "clip-b"}, {"clip_score", "shared"}),
        ({"precision": {"neighbours": 5}}, {"precision"}),
        ({"definitions": {"mine": "other"}}, {"mine", "shared"}),
        ({"definitions": {"evaluation mine": "other"}}, {"mine"}),
        ({"definitions": {"sampler mine": "other"}}, {"fid", "precision", "clip_score", "mine", "shared"}),
        ({"future_key": 1}, {"fid", "precision", "clip_score", "mine", "shared"}),
    ],
)
def test_protocol_change_affects_its_metrics(changes, expected):
    """The plugin metric `mine` has its own extractor, and `shared` uses an unknown one."""
    metrics = ["fid", "precision", "clip_score", "mine", "shared"]
    definitions = dict.fromkeys(("mine", "evaluation mine", "evaluation shared", "sampler mine"), "digest")
    old = PROTOCOL | {"metrics": metrics, "clip_score": "l", "precision": {"neighbours": 3}, "definitions": definitions}
    old_parts, new_parts = (
        {name: (get_sampling_protocol(protocol), get_metric_protocol(protocol, name)) for name in metrics}
        for protocol in (old, merged(old, changes))
    )
    assert {name for name in metrics if old_parts[name] != new_parts[name]} == expected


def test_only_own_protocol_names_best_checkpoint(tmp_path, make_report):
    other = {"samples": 100}
    run = make_seed(tmp_path / "a", 0, score(1, 5.0), score(2, 6.0), score(1, 9.0, other), score(2, 7.0, other))
    report = make_report(run)
    assert read_records(report, "Protocol 1: samples = 10000. Best checkpoint")["a"]["step"] == "1"
    assert read_records(report, "Protocol 2: samples = 100. Best score under this protocol")["a"]["step"] == "2"
    assert "The best checkpoint of a is step 1, which another protocol decides." in report.text


def test_run_table_shows_differences(tmp_path, make_report):
    changes = {"model": {"backbone": "dit"}, "loss": {"terms": ["denoising", "mine"]}, "optimizer": {"lr": 0.5}}
    first, second = make_run(tmp_path / "a"), make_run(tmp_path / "b")
    Run(second).write_config(Run(second).stored_settings() | changes)
    runs = read_records(make_report(first, second), "Runs")
    assert [(run["backbone"], run["loss"]) for run in runs.values()] == [
        ("uvit", "[denoising]"),
        ("dit", "[denoising, mine]"),
    ]
    assert "optimizer.lr = 0.5" in runs["b"]["other differences"]
