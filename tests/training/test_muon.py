import copy

import pytest
import torch
from jobs import Job, command, rows, smoke, tensor_bytes

from icfg.models import UViT
from icfg.models.registry import InputShapes
from icfg.models.uvit_config import UViTConfig
from icfg.training.optimizer import Optimizer
from icfg.training.sections import OptimizerConfig

SETTINGS = OptimizerConfig(name="muon", lr=0.01, warmup_steps=0)


@pytest.fixture
def network():
    torch.manual_seed(0)
    return UViT(UViTConfig(width=32, depth=2, heads=2), InputShapes(channels=3, size=4, text_tokens=4, text_width=8))


def test_batched_muon_follows_torchs(network):
    def matrices(model):
        named = [
            (name, weight.data) for name, weight in model.named_parameters() if "block" in name and weight.ndim == 2
        ]
        return {
            (name, n): part for name, weight in named for n, part in enumerate(weight.chunk(3 if "qkv" in name else 1))
        }

    start, theirs = matrices(copy.deepcopy(network)), matrices(copy.deepcopy(network))
    reference = torch.optim.Muon(theirs.values(), lr=0.01, weight_decay=0.03, adjust_lr_fn="match_rms_adamw")
    optimizer = Optimizer(SETTINGS, dict(network.named_parameters()), network.muon_matrices(), scale_loss=False)
    for step in range(1, 4):
        for weight in network.parameters():
            weight.grad = torch.randn_like(weight)
        for (name, n), part in theirs.items():
            part.grad = network.get_parameter(name).grad.split(len(part))[n].clone()
        reference.step()
        optimizer.step(SETTINGS.lr_at(step, last_step=100))
    for key, ours in matrices(network).items():  # theirs works in bf16
        assert (ours - theirs[key]).norm() < 0.06 * (theirs[key] - start[key]).norm()


@pytest.mark.parametrize("where", ["mid_block.mlp.fc1.weight", "norm.weight"], ids=["muon's", "adamw's"])
def test_an_overflow_in_any_gradient_changes_nothing_but_halves_the_loss_scale(network, where):
    optimizer = Optimizer(SETTINGS, dict(network.named_parameters()), network.muon_matrices(), scale_loss=True)

    def step(value):
        for weight in network.parameters():
            weight.grad = torch.ones_like(weight)
        network.get_parameter(where).grad.fill_(value)
        optimizer.step(SETTINGS.lr)
        return copy.deepcopy({**network.state_dict(), **optimizer.state()})

    before, after = step(1.0), step(torch.inf)
    assert {name for name in before if not torch.equal(before[name], after[name])} == {"loss_scale", "good_steps"}
    assert after["loss_scale"] == before["loss_scale"] / 2


def test_the_fast_recipes_parts_resume_exactly_and_agree_over_processes(data, tmp_path):
    flags = ["--optimizer.name", "muon", "--model.qk_norm", "true"]
    flags += ["--model.prediction", "velocity", "--model.init", "scaled"]
    command(*smoke(tmp_path / "whole", data, *flags))
    for length in (10, 20):
        command(*smoke(tmp_path / "broken", data, *flags, "--train.steps", length))
    assert tensor_bytes(tmp_path / "broken", 20) == tensor_bytes(tmp_path / "whole", 20)
    Job(smoke(tmp_path / "two", data, *flags), tmp_path / "log", 2).succeed()
    one, two = ([row["loss"] for row in rows(tmp_path / run / "metrics.jsonl")] for run in ("whole", "two"))
    assert two == pytest.approx(one, rel=1e-3)
