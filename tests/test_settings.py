"""Settings are checked in the same way from files, from flags and from Python."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
import torch
from jobs import command, smoke

from icfg.diffusion import Guidance, SamplerConfig
from icfg.evaluation.config import EvaluationConfig
from icfg.models import UViT
from icfg.models.registry import InputShapes
from icfg.models.uvit_config import UViTConfig
from icfg.runtime.errors import UserError
from icfg.runtime.paths import expand
from icfg.runtime.sections import stored_form, updated
from icfg.tools import cli
from icfg.training.config import Config
from icfg.training.config_files import load_config
from icfg.training.launch import train
from icfg.training.sections import OptimizerConfig, TrainConfig


@pytest.mark.parametrize(
    ("kind", "values", "message"),
    [
        (UViTConfig, {"qk_norm": "false"}, "model.qk_norm must be true or false"),
        (OptimizerConfig, {"name": "Muon"}, "optimizer.name must be one of adamw, muon"),
        (OptimizerConfig, {"betas": (0.9,)}, "optimizer.betas must be a list of 2"),
        (TrainConfig, {"precision": "float16"}, "train.precision must be one of"),
        (TrainConfig, {"keep": True}, "train.keep must be a whole number or null"),
        (TrainConfig, {"steps": 1e5}, "train.steps must be a whole number"),
        (SamplerConfig, {"precision": "bf16"}, "sampler.precision must be one of"),
        (EvaluationConfig, {"metrics": "fid"}, "evaluation.metrics must be a list"),
        (Guidance, {"words": "cat"}, "guidance.words must be a list"),
        (Config, {"model": {"width": 64}}, "model must be"),
    ],
)
def test_a_wrong_setting_from_python_is_refused_by_name(kind, values, message):
    with pytest.raises(UserError, match=message):
        kind(**values)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": {"prediction": "epsilon"}}, "model.prediction must be one of noise, velocity.* not 'epsilon'"),
        ({"policy": {"name": "ICFG"}}, "policy.name must be one of icfg, cfg"),
        ({"evaluation": {"metrics": ["FID"]}}, "evaluation.metrics must hold only fid, "),
    ],
)
def test_an_unknown_name_from_python_is_refused_before_anything_is_written(tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        load_config("smoke", changes)
    with pytest.raises(UserError, match=message):
        train(updated(load_config("smoke", {"run_dir": str(tmp_path / "run")}), changes))
    assert not list(tmp_path.iterdir())


def test_every_setting_of_every_section_is_checked():
    for name, default in vars(Config()).items():
        for section in [default] if dataclasses.is_dataclass(default) else []:
            for setting in vars(section):
                with pytest.raises(UserError, match=rf"^{name}\.{setting} must be"):
                    dataclasses.replace(section, **{setting: object()})
    with pytest.raises(UserError, match=r"there is no setting train\.stpes"):
        updated(Config(), {"train": {"stpes": 5}})


def test_equivalent_values_from_python_become_plain_ones():
    guidance = Guidance(w=torch.tensor(2.0), v=np.float32(0.25), interval=[0, 0.5], words=["cat"], space="nouns")
    assert {guidance} == {Guidance(w=2, v=0.25, interval=(0, 0.5), words=("cat",), space="nouns")}
    assert stored_form(Config(run_dir=Path("runs/a"), seed=np.int64(3)))["run_dir"] == "runs/a"


def test_several_configs_are_laid_over_each_other(tmp_path):
    (tmp_path / "mine.yaml").write_text("train: {steps: 7, log_every: 1}")
    parser = cli.Parser()
    parser.add_config()
    arguments, changes = parser.read(["--config", "smoke", "--train.steps", "9", f"--config={tmp_path}/mine.yaml"])
    expected = updated(load_config("smoke"), {"train": {"steps": 9, "log_every": 1}})
    assert load_config(arguments.config, changes) == expected


def test_a_second_input_does_not_drop_the_first(tmp_path):
    with pytest.raises(UserError, match="give --source only once"):
        command("prepare", "--source", "scenes", "--source=scenes", "--out", tmp_path)


@pytest.mark.parametrize("path", ["runs/$UNSET/a", "runs/a-${UNSET}", "$EMPTY/runs", "runs/${UNSET:-a}", "runs/$1"])
def test_a_variable_without_a_value_is_refused_wherever_it_stands(trained, tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("EMPTY", "")
    for arguments in (
        ("train", "--config", "smoke", "--run_dir", path),
        ("train", "--resume", path),
        ("evaluate", path, "--watch"),
        ("report", trained, "--out", f"{path}.html"),
        ("sample", "--checkpoint", trained, "--prompt", "a", "--out", path),
    ):
        with pytest.raises(UserError, match="which is not set or is empty"):
            command(*arguments)
    with pytest.raises(UserError, match="which is not set or is empty"):
        train(load_config("smoke", {"run_dir": path}))
    assert not list(tmp_path.iterdir())


def test_variables_are_expanded_and_a_dollar_in_a_real_name_stays(tmp_path, monkeypatch):
    monkeypatch.setenv("NAME", "a")
    (tmp_path / "US$dollars").mkdir()
    assert expand(f"{tmp_path}/US$dollars/${{NAME}}-$NAME", "path") == tmp_path / "US$dollars" / "a-a"


ALIASES = "a0: &a0 [1, 1]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 12))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: " + "[" * 1000 + "]" * 1000, "nests more than 20"),
        ("".join(" " * level + "a:\n" for level in range(600)), "nests more than 20"),
        ("seed: &itself [*itself]", "nests more than 20"),
        (ALIASES, "more than 20,000 values"),
        ("seed: 1\n" + "#" * 300_000, "the limit is 250,000"),
        ("seed: " + "9" * 5000, "digits"),
    ],
    ids=["brackets", "indents", "a loop", "aliases", "long", "a long number"],
)
def test_absurd_yaml_is_refused_in_configs_and_in_plans(tmp_path, text, message):
    (path := tmp_path / "absurd.yaml").write_text(text)
    for arguments in (("train", "--config", path), ("study", path, "--out", tmp_path / "out")):
        with pytest.raises(UserError, match=message):
            command(*arguments)


@pytest.mark.parametrize(
    ("flag", "value", "message"),
    [
        ("--model.width", 16384, "the limit is 5 billion"),
        ("--model.depth", 16384, "at most 512"),
        ("--train.batch_size", 100_000_000, "between 1 and 65,536"),
        ("--train.preview_images", 100_000_000, "between 1 and 1,024"),
        ("--train.validation_examples", 100_000_000, "between 1 and 1,000,000"),
        ("--optimizer.betas", "[" * 1000 + "]" * 1000, "nests too deeply|betas"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_absurd_sizes_are_refused_before_anything_is_written(data, tmp_path, flag, value, message):
    with pytest.raises(UserError, match=message):
        command(*smoke(tmp_path / "run", data, flag, value))
    assert not list(tmp_path.iterdir())


def test_a_network_that_cannot_fit_this_machine_is_refused(data, tmp_path, monkeypatch):
    monkeypatch.setattr("os.sysconf", {"SC_PHYS_PAGES": 2**18, "SC_PAGE_SIZE": 4096}.get)
    with pytest.raises(UserError, match="this machine has 1 GiB"):
        command(*smoke(tmp_path / "run", data, "--model.width", 2048))
    assert not list(tmp_path.iterdir())


def test_the_size_that_the_limits_go_by_is_nearly_the_whole_network():
    with torch.device("meta"):
        parameters = sum(weight.numel() for weight in UViT(UViTConfig(), InputShapes()).parameters())
    assert 0.98 * parameters < UViTConfig().estimated_parameters() < parameters
