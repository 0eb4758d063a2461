"""OpenMP defaults for CPU cores that are shared with other jobs. This module does not import torch."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# A thread that waits at a barrier polls this many times before it sleeps. With libgomp's default, 300,000, it polls for
# milliseconds. Beside busy jobs it then spends its time slice waiting for a descheduled thread, at every operator.
SPIN_COUNT = 300
PROCESS_CGROUPS = Path("/proc/self/cgroup")
CGROUP_MOUNT = Path("/sys/fs/cgroup")


def set_openmp_defaults() -> None:
    """Bound the spin-waiting, and limit the thread count to the CPU quota, unless the user's variables decide those.

    Call this before importing torch, because libgomp reads the environment when it is loaded. Neither value depends on
    the current load, so results are reproducible.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", str(SPIN_COUNT))
    quota = min(_read_cpu_quotas(), default=None)
    if quota is not None and math.ceil(quota) < len(os.sched_getaffinity(0)):
        os.environ.setdefault("OMP_NUM_THREADS", str(math.ceil(quota)))


def _read_cpu_quotas() -> Iterator[float]:
    """Yield the CPU quota, in cores, of each cgroup of this process and of each of its ancestors that has one."""
    for line in PROCESS_CGROUPS.read_text().splitlines() if PROCESS_CGROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers:  # cgroup v2
            mount, file_names = CGROUP_MOUNT, ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, file_names = CGROUP_MOUNT / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        cgroup = Path(path.lstrip("/"))
        for ancestor in (cgroup, *cgroup.parents):
            with suppress(OSError):  # A container mounts only its own subtree, and the root has no cpu.max.
                quota, period = " ".join((mount / ancestor / name).read_text() for name in file_names).split()
                if quota not in ("max", "-1"):
                    yield int(quota) / int(period)
