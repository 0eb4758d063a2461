import subprocess
import sys
from pathlib import Path

import pytest
import torch

from icfg.runtime.compilation import compiles
from icfg.runtime.errors import UserError
from icfg.runtime.nested import differences
from icfg.runtime.sections import stored_form, updated
from icfg.tools import cli
from icfg.training.config_files import load_config

ROOT = Path(__file__).parent.parent
SCRIPTS = [str(path.relative_to(ROOT)) for path in sorted(ROOT.glob("tools/[a-z]*.py")) if path.stem != "cli"]
SCRIPTS += ["train.py", "sample.py"]


def script(name, *arguments, cwd):
    return subprocess.run([sys.executable, ROOT / name, *arguments], capture_output=True, text=True, cwd=cwd)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["train.py", "--train.stpes", "5"], "train.stpes"),
        (["train.py", "--train.steps", "many"], "train.steps"),
        (["train.py", "--train.steps", "-1"], "train.steps"),
        (["train.py", "--policy.name", "icgf"], "policy.name"),
        (["train.py", "--evaluation.metrics", "[fdi]"], "evaluation.metrics"),
        (["train.py", "--config", "missing.yaml"], "missing.yaml"),
        (["sample.py", "--checkpoint", "x", "--out", "y"], "--prompt"),
        (["sample.py", "--checkpoint", "x", "--prompt", "y"], "out"),
        (["sample.py", "--checkpoint", "x", "--out", "y", "--prompts", "gone.txt"], "gone.txt"),
        (["sample.py", "--checkpoint", "x", "--out", "y", "--prompt", "a" * 10_001], "limit is 10,000"),
        (["tools/convert.py", "frobnicate"], "frobnicate"),
    ],
)
def test_a_mistake_gets_one_line_that_names_it(tmp_path, arguments, named):
    result = script(*arguments, cwd=tmp_path)
    assert result.returncode == 1 and not list(tmp_path.iterdir())
    (line,) = result.stderr.splitlines()
    assert line.startswith("error: ") and named in line


@pytest.mark.parametrize("name", SCRIPTS)
def test_help_does_not_wait_for_torch(tmp_path, name):
    result = subprocess.run([sys.executable, "-X", "importtime", ROOT / name, "--help"], capture_output=True, text=True)
    assert result.returncode == 0 and "usage: icfg" in result.stdout and " torch\n" not in result.stderr


@pytest.mark.parametrize(
    ("text", "named"),
    [
        (b"train:\n  stpes: 5\n", "stpes"),
        (b"train: {steps: 5}\nseed: 1\ntrain: {keep: 2}\n", "train is given twice, again on line 3"),
        (b"train:\n\tsteps: 5\n", "line 2"),
        (b"", "no settings"),
        (b"policy.name: cfg\npolicy: {p_uncond: 0.2}\n", "policy.name must go inside"),
        (b"model:\n  prediction:\n", "model.prediction needs a value"),
        (b"seed:\n", "seed needs a value"),
        (b"run_dir: $NO_SUCH_VARIABLE/run\n", "run_dir holds .NO_SUCH_VARIABLE, which is not set"),
        (b"data: {path: ''}\n", "path is empty"),
        (b"train: 5\n", "train"),
        (b"seed: !!python/object/apply:os.getpid []\n", "my.yaml"),
        ("run_dir: café".encode("cp1252"), "not UTF-8"),
        ("seed: 1".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_config_file_is_refused_with_the_cause(tmp_path, text, named):
    (tmp_path / "my.yaml").write_bytes(text)
    with pytest.raises(UserError, match=named):
        load_config(tmp_path / "my.yaml")


def test_a_config_saved_on_windows_reads_the_same(tmp_path):
    (tmp_path / "my.yaml").write_bytes("\ufeffrun_dir: /café\r\n\r\noptimizer:\r\n  lr: 3e-4\r\n".encode())
    config = load_config(tmp_path / "my.yaml")
    assert (config.run_dir, config.optimizer.lr) == ("/café", 3e-4)


def test_running_out_of_gpu_memory_names_the_settings_that_help():
    def main():
        raise torch.OutOfMemoryError("CUDA out of memory")

    with pytest.raises(SystemExit, match=r"error: .*train\.accumulate"):
        cli.run(main)


def test_compiling_without_a_compiler_is_refused_with_the_remedy(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    with pytest.raises(UserError, match="needs gcc"):
        compiles(True, torch.device("cuda"))
    with pytest.raises(UserError, match=r"needs g\+\+"):
        compiles(True, torch.device("cpu"))


def test_flags_win_over_the_file_wherever_they_stand():
    parser = cli.Parser()
    parser.add_config()
    arguments, changes = parser.read(["--train.steps", "7", "--config", "smoke"])
    config = load_config(arguments.config, changes)
    assert (config.train.steps, config.train.batch_size) == (7, 8)


def test_a_runs_config_reads_back_as_it_was_given(trained, data):
    given = load_config("smoke", {"run_dir": str(trained), "data": {"path": str(data)}})
    assert load_config(trained / "config.yaml") == updated(given, {"encoders": {"latent_scale": 1.0}})


def test_table_4s_rows_differ_in_the_policy_alone():
    icfg, cfg, deep = (stored_form(load_config(f"configs/coco256_{name}.yaml")) for name in ("icfg", "cfg", "deep"))
    assert differences(icfg, cfg)[1:] == ["policy.name: icfg → cfg"]
    assert differences(icfg, deep)[1:] == ["model.depth: 12 → 16"]
