"""Chooses between GPU and CPU. A job that was meant for a GPU never falls back to the CPU silently."""

import os
import re
import shutil
import subprocess
import warnings

import torch

from icfg.runtime.errors import UserError, require

_WHEELS = "https://download.pytorch.org/whl"
_HIDE_GPUS = "To use the CPU instead, set CUDA_VISIBLE_DEVICES=''"


def default_device() -> torch.device:
    """Return CUDA if it works, or the CPU if the machine has no GPU or the user chose the CPU. Otherwise raise."""
    if os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true", "t", "yes", "y", "on"):
        return torch.device("cpu")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns about the same problems that become errors here.
        if torch.cuda.is_available():
            processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
            _require_a_gpu_for_each(processes)
            _require_kernels(range(processes))
            return torch.device("cuda")
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        hidden = visible in ("", "-1", "NoDevFiles")  # SLURM sets NoDevFiles for a job without GPUs.
        if not hidden and _machine_has_gpu():
            raise UserError(
                f"this machine has a GPU that torch {torch.__version__} cannot use ({_why_cuda_fails()}). Update the "
                f"NVIDIA driver, or install a torch that suits it: {_install_command('cu126')}. {_HIDE_GPUS}"
            )
    require(
        "LOCAL_RANK" not in os.environ,
        "the launcher started a process for each GPU, but there is no GPU here. Check nvidia-smi, CUDA_VISIBLE_DEVICES "
        "and what the job asks the cluster for. To run these processes on the CPU, set ACCELERATE_USE_CPU=1",
    )
    require(
        hidden or visible is None,
        f"CUDA_VISIBLE_DEVICES asks for GPU {visible}, but there is no GPU here; check nvidia-smi. {_HIDE_GPUS}",
    )
    return torch.device("cpu")


def require_gpu() -> None:
    require(default_device().type == "cuda", "this needs a GPU, and none is visible here")


def _install_command(cuda: str) -> str:
    return f"pip install --force-reinstall torch torchvision --index-url {_WHEELS}/{cuda}"


def _machine_has_gpu() -> bool:
    """Return whether the machine has a GPU, even one that torch cannot use.

    torch counts GPUs even if the driver is too old. A torch built without CUDA counts none, so ask nvidia-smi too.
    """
    if torch.cuda.device_count() > 0:
        return True
    if not shutil.which("nvidia-smi"):
        return False
    listing = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, text=True, check=False).stdout
    # nvidia-smi reports a version mismatch if a new driver was installed and the machine has not rebooted yet.
    return "GPU 0" in listing or "version mismatch" in listing


def _why_cuda_fails() -> str:
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        one_line = " ".join(str(error).split())
        reason = one_line.partition(". ")[0]
    else:
        reason = "CUDA is not available"
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return f"{reason}, with CUDA_VISIBLE_DEVICES={visible}" if visible else reason


def _require_kernels(gpus: range) -> None:
    """Refuse a GPU for which torch has no kernels. CUDA would start on it, and fail only at the first kernel."""
    architectures = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    if not architectures:  # ROCm names its architectures differently.
        return
    for index in gpus:
        capability = torch.cuda.get_device_capability(index)
        not_newer = []
        for kind, major, minor in architectures:
            if (int(major), int(minor)) <= capability:
                not_newer.append((kind, int(major)))
        # Machine code (sm) runs within one generation of GPUs. PTX (compute) runs on all later ones.
        if not any(kind == "compute" or major == capability[0] for kind, major in not_newer):
            raise UserError(
                f"torch {torch.__version__} has no kernels for GPU {index}, {torch.cuda.get_device_name(index)} with "
                f"compute capability {capability[0]}.{capability[1]}. Install one that has: "
                f"{_install_command('cu130' if not_newer else 'cu126')}. {_HIDE_GPUS}"
            )


def _require_a_gpu_for_each(processes: int) -> None:
    gpus = torch.cuda.device_count()
    noun = "GPUs" if gpus > 1 else "GPU"
    require(
        processes <= gpus,
        f"the launcher started {processes} processes on this machine, which has {gpus} {noun}; lower --num_processes",
    )
