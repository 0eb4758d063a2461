import re

import pytest
import torch
from hypothesis import given, strategies
from jobs import Job, checkpoint, command, smoke

from icfg.evaluation.extractors import Thumbnails
from icfg.runtime.errors import UserError
from icfg.training import dry_run
from icfg.training.memory import even_micro_batches


@pytest.fixture(autouse=True)
def _briefly(monkeypatch):
    monkeypatch.setattr(dry_run, "TIMED_SECONDS", 0)


def lines(text):
    return dict(re.findall(r"^([a-z ]+): +(.*)", text, re.MULTILINE))


def test_a_dry_run_tells_the_costs_and_writes_nothing(trained, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    periods = ["--train.steps", 1000, "--train.save_every", 300, "--evaluation.every", 200]
    command("train", "--config", "smoke", "--dry_run", "--train.trackers", "[tensorboard]", *periods)
    found = lines(capsys.readouterr().out)
    assert not list(tmp_path.iterdir())
    assert "for 1,000 steps" in found["total time"] and "5 × 16 scored samples" in found["total time"]
    milliseconds, rate = (float(number.replace(",", "")) for number in re.findall(r"[0-9][0-9,.]+", found["speed"]))
    assert milliseconds * rate == pytest.approx(8000, rel=0.1)
    size = sum(path.stat().st_size for path in checkpoint(trained, 20).glob("*.safetensors")) / 1e6
    kept, each = re.search(r"([0-9]+) \+ 3 temporary checkpoints of ([0-9.]+) MB", found["disk"]).groups()
    assert int(kept) == len({200, 300, 400, 600, 800, 900, 1000}) and float(each) == pytest.approx(size, abs=0.06)
    assert "GiB" in found["peak memory"]


def test_disk_estimate_covers_stored_posthoc_weights(data, tmp_path, capsys):
    flags = ["--ema.widths", "[0.05,0.1]", "--evaluation.weights", "ema-0.12", "--train.save_every", 2]
    arguments = smoke(tmp_path, data, *flags, "--train.keep", 2)
    command(*arguments, "--dry_run")
    count, size = re.search(r"([0-9]+) × ([0-9.]+) MB of ema-0.12", lines(capsys.readouterr().out)["disk"]).groups()
    command(*arguments)
    stored_sizes = [path.stat().st_size / 1e6 for path in tmp_path.glob("checkpoints/*/ema-0.12/ema.safetensors")]
    assert 0 < len(stored_sizes) <= int(count) == 3 and float(size) == pytest.approx(stored_sizes[0], abs=0.06)


def test_a_dry_run_on_two_processes_reports_once(data, tmp_path):
    output = Job(smoke(tmp_path / "run", data, "--dry_run"), tmp_path / "log", 2).succeed()
    assert output.count("total time") == 1 and "2 × cpu" in output and not (tmp_path / "run").exists()


@pytest.mark.parametrize("fault", [None, "loss", "gradient"])
def test_a_dry_run_catches_a_compiler_that_goes_wrong(data, tmp_path, monkeypatch, capsys, fault):
    class Compiled(torch.nn.Module):
        def __init__(self, network):
            super().__init__()
            self.network = network

        def forward(self, *inputs):
            loss = self.network(*inputs)["denoising"]["loss"]
            wrong = {None: loss, "loss": loss + 0.5, "gradient": 1.1 * loss - 0.1 * loss.detach()}[fault]
            return {"denoising": {"loss": wrong}}

    def compile(function, mode=None, dynamic=None):
        return Compiled(function) if mode else function

    monkeypatch.setattr(torch, "compile", compile)
    arguments = smoke(tmp_path, data, "--dry_run", "--compile", "true", "--train.accumulate", 3)
    if fault is None:
        command(*arguments)
        assert "by 0.000%, and its gradient by 0.000%" in lines(capsys.readouterr().out)["compiled step"]
    else:
        with pytest.raises(UserError, match="wrong.*0.000%.* gradient by 10.0" if fault == "gradient" else "wrong"):
            command(*arguments)


@pytest.mark.parametrize(
    ("error", "message"),
    [(torch.OutOfMemoryError(), "Lower evaluation.batch_size"), (UserError("no features"), "no features")],
)
def test_scoring_that_cannot_work_stops_a_run_before_its_first_step(data, tmp_path, monkeypatch, error, message):
    def fail(self, images, prompts):
        raise error

    monkeypatch.setattr(Thumbnails, "forward", fail)
    with pytest.raises(UserError, match=message):
        command(*smoke(tmp_path, data, "--train.log_every", 1))
    assert not (tmp_path / "metrics.jsonl").exists()


@given(strategies.integers(1, 5000), strategies.integers(1, 5000))
def test_the_micro_batches_fit_and_are_less_than_twice_as_many_as_needed(examples, largest):
    micro_batches = even_micro_batches(examples, largest)
    assert micro_batches <= examples <= micro_batches * largest and (micro_batches // 2) * largest < examples


def test_equal_micro_batches_are_preferred():
    assert [even_micro_batches(256, largest) for largest in (300, 255, 100, 50)] == [1, 2, 4, 8]
