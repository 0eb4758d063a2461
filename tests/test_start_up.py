"""What each command imports. Importing is nearly all of the start-up time, and unlike time it can be counted."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from jobs import command, smoke

ROOT = Path(__file__).parent.parent
SLOW = {"torch._dynamo", "torchvision", "timm", "open_clip", "diffusers", "transformers"}  # each as slow as torch


def imports(line, cwd):
    script, *arguments = line.split()
    result = subprocess.run(
        [sys.executable, "-X", "importtime", ROOT / script, *arguments], capture_output=True, text=True, cwd=cwd
    )
    return result, set(re.findall(r"^import time:.*\| +(\S+)$", result.stderr, re.MULTILINE))


@pytest.mark.parametrize(
    "line",
    [
        "sample.py --checkpoint runs/typo --prompt a --out out",
        "train.py --config smoke --data.path typo",
        "train.py --config smoke --init_from runs/typo",
        "tools/prepare.py --source typo --out out",
        "tools/evaluate.py runs/typo",
        "tools/evaluate.py --images typo --data.path runs",
        "tools/grid.py --checkpoint runs/typo --prompt a --out out.png",
        "tools/memorisation.py --checkpoint runs/typo --out out.png",
        "tools/status.py runs/typo",
        "tools/report.py runs/typo --out out.html",
        "tools/convert.py import typo.pth --out out",
        "tools/convert.py export runs/typo --out out",
        "tools/convert.py statistics typo.npz --out out",
        "tools/figures.py inner --checkpoint runs/typo --prompt a --out out.png",
        "tools/sweep.py table1 --checkpoint runs/typo --out out",
        "tools/sweep.py typo --checkpoint runs --out out",
        "tools/study.py typo --out out",
        "tools/study.py policies --data.path typo --out out",
        "tools/finetune.py --source typo",
        "tools/benchmark.py --precision runs/typo",
        "__main__.py sample --checkpoint runs/typo --prompt a --out out",
    ],
)
def test_a_mistyped_path_is_refused_without_torch(tmp_path, line):
    (tmp_path / "runs").mkdir()
    result, modules = imports(line, tmp_path)
    assert result.returncode == 1 and re.search("^error: .*typo", result.stderr, re.MULTILINE)
    assert "icfg.tools.cli" in modules and not modules & {"torch", "matplotlib"}


def test_status_imports_no_numerical_library(trained, tmp_path):
    result, modules = imports(f"__main__.py status {trained}", tmp_path)
    assert "finished" in result.stdout and not modules & {"torch", "numpy", "matplotlib", "PIL"}


def test_sampling_in_pixels_with_clip_imports_nothing_slow_besides_torch(tiny_encoders, tmp_path):
    clip = ["--encoders.clip", tiny_encoders["clip"]]
    command("prepare", "--config", "smoke", "--source", "scenes", "--out", tmp_path / "data", "--limit", 8, *clip)
    command(*smoke(tmp_path / "run", tmp_path / "data", *clip, "--train.steps", 1, "--sampler.solver", "dpmpp_2m"))
    result, modules = imports("sample.py --checkpoint run --prompt a --out out", tmp_path)
    assert result.returncode == 0 and "torch" in modules and not modules & SLOW


@pytest.mark.parametrize(
    ("line", "spared"),
    [
        ("tools/prepare.py --config smoke --source scenes --out data", SLOW),
        ("tools/convert.py export {run} --out out", SLOW),
        ("tools/report.py {run} --out out.html", {"torch"}),
    ],
)
def test_other_small_jobs_import_only_what_they_use(trained, tmp_path, line, spared):
    result, modules = imports(line.format(run=trained), tmp_path)
    assert result.returncode == 0 and "numpy" in modules and not modules & spared
