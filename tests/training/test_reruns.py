"""A command on a run that has begun: which folder it takes, what it may change, and what it must never delete."""

import dataclasses
import json
import shutil

import pytest
import torch
from jobs import checkpoint, command, flip_a_bit, rows, smoke, steps, tensor_bytes

from icfg.models.uvit import UViT
from icfg.pipeline import Pipeline
from icfg.runtime.errors import UserError
from icfg.storage import checkpoint as checkpoints
from icfg.storage.run import Run
from icfg.training.config import Config
from icfg.training.config_files import load_config
from icfg.training.launch import train
from icfg.training.sections import TrainConfig

UNSCORED = ("--evaluation.metrics", "[]")


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and ".lock" not in str(path)}


def rewrite_descriptions(run, change):
    for path in run.glob("checkpoints/*/config.json"):
        content = checkpoints.FORMAT.read(path)
        change(content)
        checkpoints.FORMAT.write(path, content)


@pytest.mark.parametrize(
    "way", ["--config {run}/config.yaml", "--resume {run}", "--config {run}/mine.yaml", "--config {run}.yaml"]
)
def test_a_copy_is_trained_and_its_original_left_alone(trained, run, way):
    shutil.copy(run / "config.yaml", run / "mine.yaml")
    run.with_suffix(".yaml").symlink_to(run / "config.yaml")
    before = contents(trained)
    command("train", *way.format(run=run).split(), "--train.steps", 30, "--train.keep", 1, "--evaluation.every", 30)
    assert contents(trained) == before
    assert steps(run)[-1] == 30 and len(steps(run)) <= 2 and Run(run).id != Run(trained).id


def test_a_config_that_lies_in_one_run_and_names_another_is_refused(trained, run):
    shutil.copy(run / "config.yaml", run / "mine.yaml")
    command("train", "--resume", run)
    with pytest.raises(UserError, match="lies in one run, but its run_dir is another"):
        load_config(run / "mine.yaml")
    assert load_config(run / "mine.yaml", {"run_dir": str(trained)}).run_dir == str(trained)


def test_another_programs_run_json_beside_a_config_is_no_run(tmp_path):
    (tmp_path / "run.json").write_text("{}")
    (tmp_path / "mine.yaml").write_text("run_dir: /elsewhere")
    assert load_config(tmp_path / "mine.yaml").run_dir == "/elsewhere"


def test_a_moved_run_goes_on_where_it_lies_and_stays_the_same_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command("train", "--config", "smoke", "--run_dir", "old", "--train.steps", 10)
    identity, new = Run(tmp_path / "old").id, (tmp_path / "old").rename(tmp_path / "new")
    monkeypatch.chdir(new)
    command("train", "--config", "config.yaml", "--train.steps", 20)
    assert steps(new) == [10, 20] and Run(new).id == identity and not (tmp_path / "old").exists()


@pytest.mark.parametrize("now", ["original", "moved"])
def test_a_copy_that_shares_its_checkpoints_through_a_link_is_refused(data, tmp_path, now):
    command(*smoke(original := tmp_path / "original", data, "--train.steps", 2))
    (original / "checkpoints").symlink_to((original / "checkpoints").rename(tmp_path / "scratch"))
    original = original.rename(tmp_path / now)
    copy = shutil.copytree(original, tmp_path / "copy", symlinks=True)
    with pytest.raises(UserError, match="the same checkpoints/"):
        command("train", "--resume", copy, "--train.steps", 4, "--train.keep", 1)
    command("train", "--resume", original, "--train.steps", 4)
    assert steps(original) == [2, 4]


def test_resume_takes_only_a_run_and_only_one_place(run, tmp_path):
    with pytest.raises(UserError, match="is not a run"):
        command("train", "--resume", tmp_path / "typo")
    with pytest.raises(UserError, match="leave out --run_dir"):
        command("train", "--resume", run, "--run_dir", tmp_path / "other")
    assert list(tmp_path.iterdir()) == [run]


def test_a_rerun_says_what_its_flags_change_and_warns_of_the_rest(data, tmp_path, capsys):
    command(*smoke(tmp_path, data, "--train.steps", 10, "--evaluation.samples", 8))
    capsys.readouterr()
    command(*smoke(tmp_path, data, "--train.steps", 12))
    output = capsys.readouterr()
    assert ": train.steps: 10 → 12\n" in output.out
    assert ": evaluation.samples: 8 → 16\n" in output.err and "scored again" in output.err
    command("train", "--resume", tmp_path)
    output = capsys.readouterr()
    assert "→" not in output.out and not output.err


def test_fewer_steps_than_are_done_are_refused(run, data):
    before = contents(run)
    with pytest.raises(UserError, match=r"has done 20 steps, but train\.steps is 15"):
        command(*smoke(run, data, "--train.steps", 15))
    assert contents(run) == before


@pytest.mark.parametrize(("first", "kept"), [("null", [2, 4, 6, 8]), (3, [4, 6, 8])])
def test_only_a_flag_deletes_what_earlier_settings_kept(data, tmp_path, first, kept):
    (tmp_path / "keep.yaml").write_text("train: {keep: 1, save_every: 2}")
    job = smoke(run := tmp_path / "run", data, "--config", tmp_path / "keep.yaml", *UNSCORED)
    command(*job, "--train.steps", 8, "--train.keep", first)
    for last in (12, 16):  # the second rerun finds keep: 1 as the run's own setting
        command(*job, "--train.steps", last)
        assert steps(run) == [*kept, last]
    command("train", "--resume", run, "--train.keep", 2)
    assert steps(run) == [8, 16]


@pytest.mark.parametrize("history", [True, False])
def test_keep_written_into_the_runs_own_config_deletes_nothing_that_is_there(data, tmp_path, history):
    command(*smoke(tmp_path, data, "--train.steps", 6, "--train.save_every", 2, *UNSCORED))
    if not history:
        (tmp_path / "history.json").unlink()
    config = tmp_path / "config.yaml"
    config.write_text(config.read_text().replace("keep: null", "keep: 1"))
    command("train", "--resume", tmp_path, "--train.steps", 10)
    assert steps(tmp_path) == [2, 4, 6, 10]


def test_a_run_without_a_history_goes_on_pruning_as_it_did(data, tmp_path):
    command(*smoke(tmp_path, data, "--train.steps", 6, "--train.save_every", 2, "--train.keep", 2, *UNSCORED))
    (tmp_path / "history.json").unlink()
    command("train", "--resume", tmp_path, "--train.steps", 10)
    assert steps(tmp_path) == [8, 10]


def test_checkpoints_that_await_another_job_survive_a_rerun_that_forgets_it(data, tmp_path):
    job = smoke(tmp_path, data, "--train.save_every", 2, "--train.keep", 1)
    command(*job, "--train.steps", 6, "--evaluation.every", 0)
    for _ in range(2):
        command(*job, "--train.steps", 10)
        assert steps(tmp_path) == [2, 4, 6, 10]


@pytest.mark.parametrize("left", ["nothing", "an empty mount point", "a dangling link"])
def test_a_run_whose_checkpoints_are_away_is_refused_by_every_command(data, tmp_path, left):
    command(*smoke(run := tmp_path / "run", data, "--train.steps", 2, *UNSCORED))
    (run / "checkpoints").rename(tmp_path / "scratch")
    if left == "an empty mount point":
        (run / "checkpoints").mkdir()
    elif left == "a dangling link":
        (run / "checkpoints").symlink_to(tmp_path / "unmounted")
    before = contents(run)
    for arguments in (
        smoke(run, data, "--policy.name", "cfg"),
        ("evaluate", run, "--watch"),
        ("sample", "--checkpoint", run, "--prompt", "a", "--out", tmp_path / "out"),
    ):
        with pytest.raises(UserError, match="checkpoints is missing or empty"):
            command(*arguments)
    with pytest.raises(UserError, match="checkpoints is missing or empty"):
        train(load_config(run / "config.yaml"))
    assert contents(run) == before


def test_deleting_the_newest_checkpoint_goes_back_with_a_warning(trained, run, data, capsys):
    shutil.rmtree(checkpoint(run, 20))
    command(*smoke(run, data))
    assert "is gone, so the run goes back to step 10" in capsys.readouterr().err
    assert tensor_bytes(run, 20) == tensor_bytes(trained, 20)


@pytest.mark.parametrize("deleted", [["optimizer"], ["optimizer", "model"]])
def test_a_checkpoint_without_its_optimizer_samples_and_scores_and_nothing_rewinds(trained, run, data, capsys, deleted):
    for name in deleted:
        (checkpoint(run, 20) / f"{name}.safetensors").unlink()
    (run / "evaluations.jsonl").unlink()
    command(*smoke(run, data))
    assert rows(run / "evaluations.jsonl") == rows(trained / "evaluations.jsonl")
    assert Pipeline.from_pretrained(run).metadata.step == 20 and not capsys.readouterr().err
    with pytest.raises(UserError, match=r"optimizer\.safetensors is missing.*--init_from"):
        command(*smoke(run, data, "--train.steps", 30))
    assert steps(run) == [10, 20] and rows(run / "metrics.jsonl") == rows(trained / "metrics.jsonl")


def test_damage_beside_a_deleted_optimizer_is_still_damage(trained, run, data):
    (checkpoint(run, 20) / "optimizer.safetensors").unlink()
    flip_a_bit(checkpoint(run, 20) / "ema.safetensors")
    command(*smoke(run, data))
    assert tensor_bytes(run, 20) == tensor_bytes(trained, 20)


def test_a_setting_that_a_run_predates_has_its_default(trained, run, data):
    def forget(content):
        del content["recipe"]["model"]["qk_norm"], content["recipe"]["ema"], content["recipe"]["policy"]["bounds"]
        del content["model"]["qk_norm"], content["guidance"]["newton"], content["permanent"]

    shutil.rmtree(checkpoint(run, 20))
    rewrite_descriptions(run, forget)
    (run / "evaluations.jsonl").write_text((run / "evaluations.jsonl").read_text().replace('"newton": false, ', ""))
    with pytest.raises(UserError, match=r"model\.qk_norm: False → True"):
        command(*smoke(run, data, "--model.qk_norm", "true"))
    command(*smoke(run, data))
    assert tensor_bytes(run, 20) == tensor_bytes(trained, 20)
    scores = rows(run / "evaluations.jsonl")
    assert [(row["step"], "newton" in row["protocol"]["guidance"]) for row in scores] == [(10, False), (20, True)]
    command("report", run, "--out", run / "report.html")
    assert "protocol 2" not in (run / "report.md").read_text()


def test_a_checkpoint_with_a_setting_of_a_fork_is_refused_and_not_set_aside(run, data):
    rewrite_descriptions(run, lambda content: content["model"].update(experts=8))
    with pytest.raises(UserError, match=r"another version or fork.*no setting model\.experts"):
        command(*smoke(run, data))
    assert steps(run) == [10, 20]


@dataclasses.dataclass(frozen=True)
class Auxiliary:
    weight: float = 0.0
    log_every: int = 1

    HARMLESS = ("log_every",)


@dataclasses.dataclass(frozen=True)
class ForkedTraining(TrainConfig):
    flip: bool = False


@dataclasses.dataclass(frozen=True)
class ForkedConfig(Config):
    auxiliary: Auxiliary = dataclasses.field(default_factory=Auxiliary)
    train: ForkedTraining = dataclasses.field(default_factory=ForkedTraining)


def test_a_new_section_or_setting_counts_unless_it_is_marked_harmless(run):
    stored = vars(load_config(run / "config.yaml", {"train": {"steps": 21}}))

    def forked(auxiliary, flip=False):
        return ForkedConfig(
            **stored | {"train": ForkedTraining(**vars(stored["train"]), flip=flip)}, auxiliary=auxiliary
        )

    with pytest.raises(UserError, match=r"train\.flip: False → True; auxiliary\.weight: 0\.0 → 0\.5"):
        train(forked(Auxiliary(weight=0.5), flip=True))
    with pytest.raises(UserError, match=r"auxiliary\.weight must be a number"):
        forked(Auxiliary(weight="0.5"))
    train(forked(Auxiliary(log_every=7)))
    assert steps(run) == [10, 20, 21]


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_parameter_that_never_had_a_gradient_resumes_bit_for_bit(data, tmp_path, monkeypatch, optimizer):
    def with_a_spare_layer(self, *arguments, build=UViT.__init__):
        build(self, *arguments)
        self.mid_block.spare = torch.nn.Linear(32, 32)

    monkeypatch.setattr(UViT, "__init__", with_a_spare_layer)
    for name, stops in (("whole", [4]), ("resumed", [2, 4])):
        for stop in stops:
            command(*smoke(tmp_path / name, data, "--optimizer.name", optimizer, "--train.steps", stop, *UNSCORED))
    assert tensor_bytes(tmp_path / "resumed", 4) == tensor_bytes(tmp_path / "whole", 4)


def test_init_from_is_known_by_its_weights_and_not_by_its_name(run, data, tmp_path):
    def tune(source, last):
        command(*smoke(tmp_path / "tuned", data, "--init_from", source, "--train.steps", last, *UNSCORED))

    for folder, step in (("a", 20), ("b", 10)):
        command("convert", "export", checkpoint(run, step), "--out", tmp_path / folder / "export")
    tune(tmp_path / "a" / "export", 1)
    with pytest.raises(UserError, match="holds other weights"):
        tune(tmp_path / "b" / "export", 2)
    tune(checkpoint(run, 20), 2)
    tune(moved := (tmp_path / "a" / "export").rename(tmp_path / "moved"), 3)
    shutil.rmtree(moved)
    tune(moved, 4)
    with pytest.raises(UserError, match="does not exist"):
        tune(tmp_path / "typo", 5)
    (tmp_path / "b" / "export").rename(moved)
    with pytest.raises(UserError, match="holds other weights"):
        tune(moved, 5)
    command("train", "--resume", tmp_path / "tuned", "--train.steps", 5)  # which does not ask for those weights
    assert steps(tmp_path / "tuned") == [1, 2, 3, 4, 5]


def test_an_older_copy_of_the_run_that_it_began_from_holds_other_weights(run, data, tmp_path):
    older = shutil.copytree(run, tmp_path / "older")
    shutil.rmtree(checkpoint(older, 20))
    command(*smoke(tmp_path / "tuned", data, "--init_from", run, "--train.steps", 1, *UNSCORED))
    with pytest.raises(UserError, match="holds other weights"):
        command(*smoke(tmp_path / "tuned", data, "--init_from", older, "--train.steps", 2, *UNSCORED))


def test_the_same_command_resumes_after_the_run_that_it_began_from_has_gone_on(data, tmp_path):
    base, tuned = tmp_path / "base", tmp_path / "tuned"
    for last in (1, 2):
        command(*smoke(base, data, "--train.steps", last, "--train.keep", 1, *UNSCORED))
        command(*smoke(tuned, data, "--init_from", base, "--train.steps", last, *UNSCORED))
    assert (steps(base), steps(tuned)) == ([2], [1, 2])


def test_the_history_has_one_entry_for_each_start_that_changed_something(data, tmp_path):
    for last in (2, 2, 4):
        command(*smoke(tmp_path, data, "--train.steps", last, *UNSCORED))
    entries = json.loads((tmp_path / "history.json").read_text())["entries"]
    assert [(entry["step"], entry["settings"]["train"]["steps"]) for entry in entries] == [(0, 2), (2, 4)]
