import copy
import math

import pytest
import torch
from diffusers import DDPMScheduler
from jobs import Job, checkpoint, command, plugins, rows, smoke, steps, tensor_bytes
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from icfg.datasets.loader import Examples
from icfg.datasets.manifest import Dataset
from icfg.models import UViT
from icfg.models.registry import InputShapes
from icfg.runtime.errors import UserError
from icfg.toy.encoders import SceneWords
from icfg.training.config_files import load_config


def losses(run, key="loss"):
    return [row[key] for row in rows(run / "metrics.jsonl") if key in row]


@pytest.mark.parametrize("policy", ["icfg", "cfg", "proportional"])
def test_training_is_algorithm_1_written_out(data, tmp_path, policy):
    flags = ["--train.steps", 4, "--train.log_every", 1, "--optimizer.clip_norm", 0.1, "--encoders.latent_scale", 0.5]
    command(*smoke(tmp_path, data, "--policy.name", policy, "--policy.p_uncond", 0.3, *flags))

    torch.manual_seed(0)
    network, text, dataset = (
        UViT(load_config("smoke").model.backbone_config, InputShapes(3, 16, 16, 32)),
        SceneWords(),
        Dataset(data),
    )
    ema, optimizer = (
        copy.deepcopy(network),
        torch.optim.AdamW(network.parameters(), betas=(0.9, 0.9), weight_decay=0.03),
    )
    schedule = DDPMScheduler(beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear")
    c0, r_mean, expected = text(torch.tensor([49406] + [49407] * 15)), dataset.manifest.r_mean, []
    for step in range(1, 5):
        batch = Examples(dataset.split("train"), 0).batch(range(8 * step - 8, 8 * step), 16)
        beta = {"icfg": r_mean / batch.r, "cfg": torch.ones(8), "proportional": batch.r / r_mean}[policy].clamp(
            0.25, 2.5
        )
        c = c0 + beta[:, None, None] * (text(batch.text) - c0)
        c[batch.drop < 0.3] = c0
        t, noise = (batch.time * 1000).long(), batch.noise[:, 1]
        x_t = schedule.add_noise(0.5 * batch.moments[:, :3].float(), noise, t)
        loss = torch.nn.functional.mse_loss(network(x_t, t + 1, c), noise)
        optimizer.zero_grad()
        loss.backward()
        assert torch.nn.utils.clip_grad_norm_(network.parameters(), 0.1) > 0.1
        optimizer.param_groups[0]["lr"] = 2e-3 * step / 5
        optimizer.step()
        for average, weight in zip(ema.parameters(), network.parameters(), strict=True):
            average.data += (weight.data - average.data) * 9 / (10 + step)
        expected.append(loss.item())

    assert losses(tmp_path) == pytest.approx(expected, rel=1e-5)
    assert losses(tmp_path, "beta_mean")[-1] == pytest.approx(beta[batch.drop >= 0.3].mean().item())
    for name, module in (("model", network), ("ema", ema)):
        saved = load_file(checkpoint(tmp_path, 4) / f"{name}.safetensors")
        torch.testing.assert_close(saved, dict(module.state_dict()), atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("processes", "flags"),
    [
        (2, []),
        (3, []),
        (1, ["--train.accumulate", 3]),
        (2, ["--train.accumulate", 2, "--train.activation_checkpointing", "true"]),
    ],
)
def test_dividing_the_work_does_not_change_the_losses(trained, data, tmp_path, processes, flags):
    Job(smoke(tmp_path / "run", data, *flags), tmp_path / "log", processes).succeed()
    for key in ("loss", "val_loss", "grad_norm", "beta_std"):
        assert losses(tmp_path / "run", key) == pytest.approx(losses(trained, key), rel=1e-4)
    assert len(rows(tmp_path / "run" / "evaluations.jsonl")) == 2


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_follows_fp32_and_resumes_exactly(trained, data, tmp_path, precision):
    command(*smoke(tmp_path / "whole", data, "--train.precision", precision))
    for length in (10, 20):
        command(*smoke(tmp_path / "broken", data, "--train.precision", precision, "--train.steps", length))
    assert losses(tmp_path / "whole") == pytest.approx(losses(trained), rel=5e-3)
    assert losses(tmp_path / "whole") != losses(trained)
    assert tensor_bytes(tmp_path / "broken", 20) == tensor_bytes(tmp_path / "whole", 20)


def test_the_step_traces_into_whole_graphs_and_gives_the_plain_results(trained, data, tmp_path, monkeypatch):
    real, compiled = torch.compile, []

    def traced(function, mode=None, dynamic=None):  # code generation is the compiler's business, and takes minutes
        compiled.append(function)
        return real(function, backend="aot_eager", fullgraph=True, dynamic=dynamic)

    monkeypatch.setattr(torch, "compile", traced)
    command(*smoke(tmp_path, data, "--compile", "true", "--train.accumulate", 2))
    assert len(compiled) == 4
    assert losses(tmp_path) == pytest.approx(losses(trained), rel=1e-4)
    ours, theirs = (load_file(checkpoint(run, 20) / "model.safetensors") for run in (tmp_path, trained))
    assert ours.keys() == theirs.keys()


@pytest.mark.parametrize("backbone", ["uvit", "dit"])
def test_activation_checkpointing_recomputes_the_blocks_and_keeps_the_gradient(data, tmp_path, backbone):
    flags = ["--train.validate_every", 0, "--train.preview_every", 0, "--evaluation.every", 0]
    if backbone == "dit":
        flags += [*plugins("dit"), "--model.backbone", "dit", "--model.dropout", 0.5]

    def attention_calls(checkpointing):
        calls = []
        count = torch.nn.modules.module.register_module_forward_pre_hook(
            lambda module, inputs: calls.append(len(inputs[0])) if type(module).__name__ == "Attention" else None
        )
        with count:
            run = tmp_path / checkpointing
            command(*smoke(run, data, *flags, "--train.steps", 3, "--train.activation_checkpointing", checkpointing))
        return calls.count(8)  # The training batches, without the start-up check.

    assert attention_calls("true") == 2 * attention_calls("false") > 0
    assert tensor_bytes(tmp_path / "true", 3) == tensor_bytes(tmp_path / "false", 3)


def test_ignored_activation_checkpointing_is_refused(data, tmp_path, monkeypatch):
    monkeypatch.setattr(UViT, "run_block", lambda self, block, *inputs: block(*inputs))
    with pytest.raises(UserError, match="activation_checkpointing is true, but has no effect on UViT"):
        command(*smoke(tmp_path / "run", data, "--train.activation_checkpointing", "true"))
    command(*smoke(tmp_path / "run", data, "--train.activation_checkpointing", "false", "--train.steps", 1))
    assert steps(tmp_path / "run") == [1]


def poison(monkeypatch, first, last):
    real = Examples.batch

    def batch(self, numbers, *arguments, **options):
        result = real(self, numbers, *arguments, **options)
        if len(self.split) == 64 and first <= numbers.start // 8 + 1 <= last:
            result.moments[0, 0, 0, 0] = math.nan
        return result

    monkeypatch.setattr(Examples, "batch", batch)


def test_a_nan_batch_leaves_weights_and_optimizer_as_they_were(data, tmp_path, monkeypatch, capsys):
    poison(monkeypatch, 3, 3)
    command(*smoke(tmp_path, data, "--train.steps", 5, "--train.save_every", 1))
    (model, _, optimizer), after = tensor_bytes(tmp_path, 2), tensor_bytes(tmp_path, 3)
    assert (model, optimizer) == (after[0], after[2]) and tensor_bytes(tmp_path, 4)[0] != model
    assert all(value.isfinite().all() for value in load_file(checkpoint(tmp_path, 5) / "ema.safetensors").values())
    assert losses(tmp_path, "skipped") == [1] and losses(tmp_path)[0] < 2
    assert "not finite" in capsys.readouterr().err


def test_persistent_nan_stops_the_run_with_the_weights_of_the_last_update(data, tmp_path, monkeypatch):
    poison(monkeypatch, 13, 1000)
    with pytest.raises(UserError, match=r"not finite in 25 steps in a row.*last good checkpoint is .*step-000000030"):
        command(*smoke(tmp_path, data, "--train.steps", 100))
    assert steps(tmp_path) == [10, 20, 30] and tensor_bytes(tmp_path, 30)[0] == tensor_bytes(tmp_path, 20)[0]


def test_a_constant_ema_is_passed_over_while_it_is_mostly_its_initial_value(data, tmp_path):
    ema = load_config("coco256_icfg").ema
    assert (ema.rate_at(1), ema.preferred(5000), ema.preferred(50_000)) == (0.9999, "model", "ema")
    command(*smoke(tmp_path / "run", data, "--ema.warmup", "false", "--train.steps", 2))
    command("sample", "--checkpoint", tmp_path / "run", "--prompt", "a", "--out", tmp_path / "out")
    assert rows(tmp_path / "out" / "samples.jsonl")[0]["weights"] == "model"
    assert rows(tmp_path / "run" / "evaluations.jsonl")[0]["protocol"]["weights"] == "ema"


def test_tensorboard_gets_losses_scores_and_previews(data, tmp_path, capsys):
    for length in (10, 20):
        command(*smoke(tmp_path, data, "--train.trackers", "[tensorboard]", "--train.steps", length))
    events = EventAccumulator(str(tmp_path / "tensorboard" / "icfg")).Reload()
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(losses(tmp_path))
    assert [event.step for event in events.Scalars("fd_pixels")] == [10, 20]
    assert events.Tags()["images"] == ["previews"] and len(list(tmp_path.glob("previews/*.png"))) == 2
    assert "warning" not in capsys.readouterr().err
