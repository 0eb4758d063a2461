"""The choice of device on machines that are described to it through torch's own questions."""

import pytest
import torch

from icfg.runtime.devices import default_device
from icfg.runtime.errors import UserError

CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]
CUDA_12 = ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"]
OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12040). Please update your GPU driver."


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def describe(gpus=0, fault=None, capability=(9, 0), built=CUDA_13, nvidia_smi=None, **environment):
        def init():
            raise RuntimeError(fault)

        answers = {
            "is_available": lambda: gpus > 0 and not fault,
            "device_count": lambda: gpus,
            "get_arch_list": lambda: built,
            "get_device_capability": lambda index: capability,
            "get_device_name": lambda index: "Some GPU",
            "init": init,
        }
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, answer)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        for name, value in {"PATH": str(tmp_path), **environment}.items():
            monkeypatch.setenv(name, value)
        if nvidia_smi:
            (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{nvidia_smi}'\n")
            (tmp_path / "nvidia-smi").chmod(0o755)

    return describe


@pytest.mark.parametrize(
    ("facts", "device"),
    [
        ({}, "cpu"),
        ({"nvidia_smi": "No devices found."}, "cpu"),
        ({"gpus": 1, "fault": OLD_DRIVER, "CUDA_VISIBLE_DEVICES": ""}, "cpu"),
        ({"gpus": 1, "capability": (7, 0), "ACCELERATE_USE_CPU": "True"}, "cpu"),
        ({"LOCAL_RANK": "0", "ACCELERATE_USE_CPU": "1"}, "cpu"),
        ({"gpus": 1, "ACCELERATE_USE_CPU": "False"}, "cuda"),
        ({"gpus": 1, "capability": (8, 9)}, "cuda"),
        ({"gpus": 1, "capability": (13, 0)}, "cuda"),
        ({"gpus": 1, "capability": (7, 0), "built": CUDA_12}, "cuda"),
        ({"gpus": 1, "built": ["gfx90a"]}, "cuda"),
        ({"gpus": 2, "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}, "cuda"),
    ],
    ids=str,
)
def test_a_working_gpu_is_taken_and_the_cpu_only_if_there_is_none_or_it_was_chosen(machine, facts, device):
    machine(**facts)
    assert default_device().type == device


@pytest.mark.parametrize(
    ("facts", "message"),
    [
        ({"gpus": 1, "fault": OLD_DRIVER}, r"too old \(found version 12040\)\).*whl/cu126"),
        ({"gpus": 1, "capability": (7, 0)}, r"no kernels.*7\.0.*whl/cu126"),
        ({"gpus": 1, "capability": (12, 0), "built": CUDA_12}, r"no kernels.*12\.0.*whl/cu130"),
        ({"fault": "Torch not compiled with CUDA enabled", "nvidia_smi": "GPU 0: Tesla T4"}, "not compiled with CUDA"),
        ({"fault": "Error 803", "nvidia_smi": "Driver/library version mismatch"}, "has a GPU that torch .* cannot use"),
        ({"LOCAL_RANK": "0"}, "the launcher started a process for each GPU"),
        ({"CUDA_VISIBLE_DEVICES": "0"}, "asks for GPU 0"),
        ({"gpus": 2, "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "8"}, "8 processes .* 2 GPUs; lower --num_processes"),
    ],
    ids=str,
)
def test_a_job_that_was_meant_for_a_gpu_stops_with_the_remedy(machine, facts, message):
    machine(**facts)
    with pytest.raises(UserError, match=message):
        default_device()
