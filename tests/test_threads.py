"""The OpenMP defaults of the commands."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from icfg.runtime import threads

ROOT = Path(__file__).parent.parent
PREPARE = "--config smoke --source scenes --limit 2 --out data"


@pytest.mark.parametrize(
    ("command_line", "user_variables", "expected"),
    [
        (f"{ROOT}/tools/prepare.py {PREPARE}", {}, threads.SPIN_COUNT),
        (f"{ROOT}/__main__.py prepare {PREPARE}", {}, threads.SPIN_COUNT),
        (f"-m accelerate.commands.launch --cpu {ROOT}/tools/prepare.py {PREPARE}", {}, threads.SPIN_COUNT),
        (f"{ROOT}/tools/prepare.py {PREPARE}", {"GOMP_SPINCOUNT": "7"}, 7),
        (f"{ROOT}/tools/prepare.py {PREPARE}", {"OMP_WAIT_POLICY": "passive"}, 0),
    ],
    ids=["script", "icfg", "accelerate", "user_spin_count", "user_wait_policy"],
)
def test_libgomp_loads_with_spin_count(tmp_path, command_line, user_variables, expected):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("OMP_", "GOMP_"))}
    environment |= {"OMP_DISPLAY_ENV": "verbose", "OMP_NUM_THREADS": "1", **user_variables}
    result = subprocess.run(
        [sys.executable, *command_line.split()], env=environment, cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert re.findall(r"GOMP_SPINCOUNT = '(\d+)'", result.stderr)[-1] == str(expected)  # The launcher's comes first.


@pytest.mark.parametrize(
    ("cgroups", "files", "user_thread_count", "expected"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, None, "2"),
        ("0::/", {"cpu.max": "200000 100000"}, "5", "5"),
        ("0::/", {"cpu.max": "50000 100000"}, None, "1"),
        ("0::/", {"cpu.max": "max 100000"}, None, None),
        ("0::/", {"cpu.max": "1600000 100000"}, None, None),
        ("0::/pod/job", {"pod/cpu.max": "250000 100000", "pod/job/cpu.max": "400000 100000"}, None, "3"),
        ("4:cpu,cpuacct:/docker/id\n0::/", {"cpu/cpu.cfs_quota_us": 300, "cpu/cpu.cfs_period_us": 100}, None, "3"),
        ("3:cpuset:/\n1:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, None, None),
        (None, {}, None, None),
    ],
)
def test_thread_count_follows_cpu_quota(tmp_path, monkeypatch, cgroups, files, user_thread_count, expected):
    for name, content in (files | ({"cgroup": cgroups} if cgroups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(threads, "PROCESS_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(threads, "CGROUP_MOUNT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)))
    environment = {"OMP_NUM_THREADS": user_thread_count} if user_thread_count else {}
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", environment)
        threads.set_openmp_defaults()
    assert environment.get("OMP_NUM_THREADS") == expected
