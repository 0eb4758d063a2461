"""The obvious edit either works or is refused by name. It is never wrong in silence."""

import json
import math
import re
from dataclasses import dataclass

import pytest
import torch
from jobs import Job, checkpoint, command, plugins, rows, smoke, tensor_bytes
from safetensors.torch import load_file
from torch import nn

from icfg.diffusion import POLICIES, PROCESSES, Denoiser, Policy, Process, SamplerConfig
from icfg.diffusion.denoiser import solve
from icfg.diffusion.process import NoisePrediction
from icfg.diffusion.solvers import SOLVERS, Solver
from icfg.evaluation import METRICS, Metric
from icfg.evaluation.metrics import FdPixels
from icfg.models import BACKBONES, Backbone, BackboneConfig
from icfg.models.registry import TEXT_ENCODERS, TextEncoderConfig
from icfg.models.stable_diffusion_config import StableDiffusionConfig
from icfg.runtime.errors import UserError
from icfg.runtime.registry import import_plugin
from icfg.runtime.sections import updated
from icfg.training import LOSS_TERMS, LossTerm, LossTermConfig
from icfg.training.config_files import load_config


class Tiny(Backbone):
    def __init__(self, shapes):
        super().__init__(shapes)
        self.norm, self.layer = nn.BatchNorm2d(shapes.channels), nn.Conv2d(shapes.channels, shapes.channels, 1)

    def forward(self, x, t, text_states):
        return self.layer(self.norm(x))


@dataclass(frozen=True)
class TinyConfig(BackboneConfig):
    def build(self, shapes):
        return Tiny(shapes)


@dataclass(frozen=True)
class Flow(Process):
    def alpha_sigma(self, t):
        return 1 - t / 1000, t / 1000

    def target(self, x0, noise, level):
        return noise - x0


def add_term(function):
    class Term(LossTerm):
        def forward(self, inputs):
            return function(inputs)

    @LOSS_TERMS.register("mine")
    @dataclass(frozen=True)
    class Config(LossTermConfig):
        def build(self, context):
            return Term()

    return ["--loss.terms", "[denoising,mine]"]


def test_muon_is_refused_for_a_backbone_that_names_no_matrices(data, tmp_path):
    BACKBONES.register("tiny")(TinyConfig)
    with pytest.raises(UserError, match="Tiny does not define muon_matrices"):
        command(*smoke(tmp_path, data, "--model.backbone", "tiny", "--optimizer.name", "muon"))


def test_a_loss_that_needs_hidden_states_is_refused_for_a_backbone_without_them(data, tmp_path):
    BACKBONES.register("tiny")(TinyConfig)
    flags = [*plugins("similarity_loss"), "--loss.terms", "[denoising,similarity]"]
    with pytest.raises(UserError, match="Tiny must set hidden_width"):
        command(*smoke(tmp_path, data, "--model.backbone", "tiny", *flags))


def test_the_ema_has_the_batch_statistics_and_validation_leaves_them_alone(data, tmp_path):
    BACKBONES.register("tiny")(TinyConfig)
    command(*smoke(tmp_path, data, "--model.backbone", "tiny"))
    model, ema = (load_file(checkpoint(tmp_path, 20) / f"{name}.safetensors") for name in ("model", "ema"))
    assert model["norm.num_batches_tracked"] == 20 and ema["norm.running_var"].equal(model["norm.running_var"])


def test_a_parameter_without_a_gradient_trains_in_two_processes(trained, data, tmp_path):
    (tmp_path / "spare.py").write_text(
        "import dataclasses, torch\n"
        "from icfg.models import BACKBONES, UViTConfig\n"
        "@BACKBONES.register('spare')\n"
        "@dataclasses.dataclass(frozen=True)\n"
        "class Spare(UViTConfig):\n"
        "    def build(self, shapes):\n"
        "        network = super().build(shapes)\n"
        "        network.spare = torch.nn.Linear(2, 2)\n"
        "        return network\n"
    )
    flags = ["--plugins", tmp_path / "spare.py", "--model.backbone", "spare"]
    Job(smoke(tmp_path / "run", data, *flags), tmp_path / "log", 2).succeed()
    ours, theirs = ([row["loss"] for row in rows(run / "metrics.jsonl")] for run in (tmp_path / "run", trained))
    assert ours == pytest.approx(theirs, rel=1e-4)
    command("sample", "--checkpoint", tmp_path / "run", *flags[:2], "--prompt", "a", "--out", tmp_path / "out")


@pytest.mark.parametrize(("solver", "tolerance"), [("uvit", 0.01), ("dpmpp_2m", 0.02)])
def test_the_solvers_follow_another_schedule_to_the_closed_form(solver, tolerance):
    """For Gaussian data, the exact flow maps the noise affinely."""
    mean, deviation, process = 0.7, 0.5, Flow()

    def exact_noise(x, t, progress):
        level = process.noise_level(t)
        posterior = level.alpha * deviation**2 / (level.alpha**2 * deviation**2 + level.sigma**2)
        x0 = mean + posterior * (x - level.alpha * mean)
        velocity = (x - x0) / level.sigma
        return process.to_noise(velocity, x, level)

    noise = torch.linspace(-2, 2, 8).reshape(2, 1, 2, 2)
    result = Denoiser(exact_noise, process, noise).sample(SamplerConfig(solver, 60))
    torch.testing.assert_close(result, mean + deviation * noise, atol=tolerance, rtol=0)


def test_a_solver_that_knows_one_schedule_refuses_another(data, tmp_path):
    PROCESSES.register("straight")(Flow)
    with pytest.raises(UserError, match="needs Stable Diffusion's noise schedule"):
        command(*smoke(tmp_path, data, "--model.prediction", "straight", "--sampler.solver", "ddim"))


@pytest.mark.parametrize(
    ("method", "body", "message"),
    [
        ("target", lambda self, x0, noise, level: noise.tanh(), "does not undo"),
        ("to_noise", lambda self, output, x_t, level: output, "to_noise does not undo"),
        ("sample_time", lambda self, uniform: uniform, "on the scale from 0"),
        ("alpha_sigma", lambda self, t: (t / 1000, 1 - t / 1000), "must fall"),
    ],
)
def test_a_process_that_contradicts_itself_is_refused(data, tmp_path, method, body, message):
    PROCESSES.register("mine")(dataclass(frozen=True)(type("Mine", (Flow,), {method: body})))
    with pytest.raises(UserError, match=message):
        command(*smoke(tmp_path, data, "--model.prediction", "mine"))


def test_a_statistic_reaches_the_log_as_a_mean_and_never_ends_the_run(data, tmp_path, capsys):
    flags = add_term(lambda inputs: {"loss": 0 * inputs.r - 5, "step": inputs.step, "broken": inputs.r * math.nan})
    command(*smoke(tmp_path, data, *flags, "--train.accumulate", 3))
    log = rows(tmp_path / "metrics.jsonl")
    assert [row["mine_step"] for row in log] == pytest.approx([3, 8, 13, 18])
    assert {row["mine_broken"] for row in log} == {None}
    assert capsys.readouterr().err == "warning: the loss term mine has no gradient, so it trains nothing\n"


def test_a_loss_that_is_not_reduced_to_one_value_an_example_is_refused(data, tmp_path):
    with pytest.raises(UserError, match=r"one loss for each example, not the shape \(8, 3, 16, 16\)"):
        command(*smoke(tmp_path, data, *add_term(lambda inputs: inputs.output.square())))


def test_an_incomplete_entry_is_refused_when_it_is_registered():
    @dataclass(frozen=True)
    class Undirected(Metric):
        label = "x"

        def load(self, context): ...

    class Plain(Policy):
        def beta(self, r, r_mean): ...

    with pytest.raises(UserError, match="must define lower_is_better and reduce"):
        METRICS.register("undirected")(Undirected)
    with pytest.raises(UserError, match=r"needs @dataclass\(frozen=True\)"):
        POLICIES.register("plain")(Plain)
    with pytest.raises(UserError, match="must inherit from Policy"):
        POLICIES.register("tiny")(TinyConfig)
    with pytest.raises(UserError, match="two classes are registered as 'icfg'"):
        POLICIES.register("icfg")(dataclass(frozen=True)(Plain))


def test_an_edited_metric_gets_new_statistics_and_a_new_protocol(tmp_path):
    source = (
        "import dataclasses\n"
        "from icfg.evaluation import METRICS, FrechetMetric\n"
        "@METRICS.register('mine')\n"
        "@dataclasses.dataclass(frozen=True)\n"
        "class Mine(FrechetMetric):\n"
        "    label = 'mine'\n"
        "    def load(self, context):\n"
        "        return lambda images, prompts: images.float().mean(dim=(2, 3)) / 255\n"
    )
    (plugin := tmp_path / "mine.py").write_text(source)
    run = tmp_path / "run"
    command("train", "--config", "smoke", "--run_dir", run, "--plugins", plugin, "--evaluation.metrics", "[mine]")
    plugin.write_text(f"# A comment changes nothing.\n{source}")
    Job(("evaluate", run, "--plugins", plugin), tmp_path / "log").succeed()
    assert len(rows(run / "evaluations.jsonl")) == 2
    plugin.write_text(source.replace("/ 255", "/ 2.55"))
    job = Job(("evaluate", run, "--plugins", plugin), tmp_path / "log")
    assert job.wait() == [1] and "rerun tools/prepare.py" in job.output


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model.lora_rank", 8], "model.lora_rank would have no effect"),
        ([*plugins("dit"), "--model.backbone", "dit", "--model.qk_norm", "true"], "model.qk_norm would have no effect"),
        ([*plugins("similarity_loss"), "--loss.similarity.weight", 1], "loss.similarity.weight would have no effect"),
        (["--model.backbone", "dit"], "give --plugins FILE.py"),
        (["--policy.exponent", 2], "give --plugins FILE.py"),
        (["--train.stepss", 2], "did you mean --train.steps?"),
        (["--plugins", "absent.py"], "absent.py is not a Python file"),
    ],
)
def test_a_flag_that_cannot_act_is_refused(data, tmp_path, flags, message):
    with pytest.raises(UserError, match=message):
        command(*smoke(tmp_path / "run", data, *flags))
    assert not list(tmp_path.iterdir())


def test_help_lists_a_plugins_settings_with_their_docstring(capsys):
    with pytest.raises(SystemExit):
        command("train", *plugins("power_policy"), "--help")
    text = " ".join(capsys.readouterr().out.split())
    assert "--policy.exponent VALUE The power k." in text and "icfg, cfg, proportional, power" in text


def test_a_plugin_that_fails_can_be_mended_and_imported_again(tmp_path):
    (plugin := tmp_path / "plugin.py").write_text("1 / 0")
    with pytest.raises(ZeroDivisionError):
        import_plugin(plugin)
    plugin.write_text(f"open({str(tmp_path / 'ran')!r}, 'a').write('x')")
    import_plugin(plugin)
    import_plugin(plugin)
    assert (tmp_path / "ran").read_text() == "x"


def test_a_text_cache_serves_only_the_settings_that_made_it(tmp_path):
    @TEXT_ENCODERS.register("scaled")
    @dataclass(frozen=True)
    class Scaled(TextEncoderConfig):
        factor: float = 1.0

        def load(self, encoders):
            encoder = encoders.clip_model.load_text_tower()  # It keeps the fingerprint of the shards' own CLIP.
            encoder.register_forward_hook(lambda module, inputs, states: states * self.factor)
            return encoder

    def loss(name, data, factor):
        command(*smoke(tmp_path / name, data, "--encoders.text=scaled", "--encoders.factor", factor))
        return rows(tmp_path / name / "metrics.jsonl")[-1]["loss"]

    plain, cached, prepare = tmp_path / "plain", tmp_path / "cached", ("prepare", "--config=smoke", "--source=scenes")
    command(*prepare, "--out", plain)
    for flags in ([], ["--encoders.text=scaled", "--encoders.factor=2"]):
        command(*prepare, "--out", cached, "--text_cache", *flags)
    assert loss("a", cached, 30) == loss("b", plain, 30) != loss("c", cached, 2)
    assert len({json.dumps(rows(tmp_path / run / "evaluations.jsonl")[0]["protocol"]) for run in "abc"}) == 1


def test_whole_times_may_be_integers(trained, data, tmp_path):
    @PROCESSES.register("whole")
    @dataclass(frozen=True)
    class Whole(NoisePrediction):
        def sample_time(self, uniform):
            return (uniform * 1000).long() + 1

    command(*smoke(tmp_path, data, "--model.prediction", "whole"))
    assert tensor_bytes(tmp_path, 20) == tensor_bytes(trained, 20)


def test_a_loss_term_that_predicts_at_another_time_compiles_whole(data, tmp_path, monkeypatch):
    process, real = NoisePrediction(), torch.compile

    def at_half_the_time(inputs):
        level = process.noise_level(inputs.level.t / 2)
        return inputs.backbone(process.add_noise(inputs.x0, inputs.noise, level), level.t, inputs.text_states).mean()

    monkeypatch.setattr(torch, "compile", lambda function, **_: real(function, backend="eager", fullgraph=True))
    torch.compiler.reset()
    command(*smoke(tmp_path, data, *add_term(at_half_the_time), "--compile", "true", "--train.steps", 2))
    assert rows(tmp_path / "metrics.jsonl")[0]["loss_mine"] != 0


def test_a_subclass_of_a_built_in_metric_gets_its_own_extractor_and_protocol(trained, tmp_path):
    @METRICS.register("doubled")
    @dataclass(frozen=True)
    class Doubled(FdPixels):
        def load(self, context):
            thumbnails = super().load(context)
            thumbnails.register_forward_hook(lambda module, inputs, features: 2 * features)
            return thumbnails

    @METRICS.register("root")
    @dataclass(frozen=True)
    class Root(FdPixels):
        def reduce(self, values, reference):
            return super().reduce(values, reference) ** 0.5

    command("train", "--config", "smoke", "--run_dir", tmp_path, "--evaluation.metrics", "[doubled,fd_pixels,root]")
    row, plain = rows(tmp_path / "evaluations.jsonl")[-1], rows(trained / "evaluations.jsonl")[-1]["fd_pixels"]
    assert [row["fd_pixels"], row["doubled"], row["root"]] == pytest.approx([plain, 4 * plain, plain**0.5])
    assert row["protocol"]["definitions"].keys() == {"evaluation doubled", "evaluation root"}
    assert row["protocol"]["references"].keys() == {"doubled", "pixels"}


def test_a_subclass_of_stable_diffusion_is_chosen_only_by_name():
    BACKBONES.register("mine")(dataclass(frozen=True)(type("Mine", (StableDiffusionConfig,), {})))
    assert load_config("sd15_lora").model.backbone == "stable_diffusion"
    moved = updated(load_config("sd15_lora", {"model": {"backbone": "mine"}}), {"model": {"stable_diffusion": "a/b"}})
    assert (moved.model.backbone, moved.model.options["stable_diffusion"]) == ("mine", "a/b")
    assert load_config("sd15_lora", {"model": {"stable_diffusion": None}}).model.backbone == "uvit"


def test_a_plugins_paths_stay_out_of_exports_and_reports_and_its_run_is_scored_without_it(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(
        "from __future__ import annotations\n"
        "import dataclasses\n"
        "from icfg.diffusion.solvers import SOLVERS, SingleStepDpmSolver\n"
        "from icfg.evaluation.metrics import METRICS, FdPixels\n"
        "from icfg.runtime.sections import LocalPath\n"
        "@SOLVERS.register('mine')\n"
        "@dataclasses.dataclass(frozen=True)\n"
        "class Solver(SingleStepDpmSolver):\n"
        "    tables: tuple[LocalPath, ...] = ()\n"
        "@METRICS.register('mine')\n"
        "@dataclasses.dataclass(frozen=True)\n"
        "class Mine(FdPixels):\n"
        "    HARMLESS = ('folder',)\n"
        "    folder: LocalPath = 'a'\n"
    )
    flags = ["--plugins=mine.py", "--sampler.solver=mine", "--sampler.tables=[t.npy]", "--evaluation.metrics=[mine]"]
    command(*smoke("run", data, *flags))
    assert load_config("run/config.yaml").sampler.options == {"tables": [str(tmp_path / "t.npy")]}
    command("evaluate", "run", "--plugins=mine.py", "--evaluation.mine.folder=moved")
    assert len(rows(tmp_path / "run/evaluations.jsonl")) == 2
    Job(
        ("evaluate", tmp_path / "run", "--evaluation.metrics=[fd_pixels]", "--sampler.solver=uvit"), tmp_path / "log"
    ).succeed()
    command("convert", "export", "run", "--out", "export")
    command("report", "run", "--out", "report.html")
    for name in ("export/config.json", "export/README.md", "report.md"):
        assert str(tmp_path) not in (tmp_path / name).read_text()


def test_a_random_tensor_that_a_checkpoint_would_lose_is_refused(data, tmp_path):
    @BACKBONES.register("lossy")
    @dataclass(frozen=True)
    class Lossy(BackboneConfig):
        def build(self, shapes):
            network = Tiny(shapes)
            network.layer.register_buffer("frequencies", torch.randn(4), persistent=False)
            return network

    with pytest.raises(UserError, match=r"layer\.frequencies is drawn at random"):
        command(*smoke(tmp_path, data, "--model.backbone", "lossy"))


def test_a_solver_with_times_from_0_to_1_is_refused():
    @SOLVERS.register("unit")
    @dataclass(frozen=True)
    class Unit(Solver):
        def solve(self, denoiser, x, steps):
            return x - denoiser.predict_noise(x, 1.0, 0.0)

    with pytest.raises(UserError, match="not from 0 to 1"):
        solve(lambda x, t: x, torch.ones(1, 1), solver="unit")


def test_an_edited_solver_is_scored_and_sampled_again_and_an_edited_process_gets_a_warning(data, tmp_path):
    source = (
        "import dataclasses\n"
        "from icfg.diffusion import PROCESSES, SOLVERS, Process, Solver\n"
        "SIGN = 1\n"
        "def shrink(x):\n"
        "    'A docstring.'\n"
        "    return 0.5 * x\n"
        "@SOLVERS.register('mine')\n"
        "@dataclasses.dataclass(frozen=True)\n"
        "class OneStep(Solver):\n"
        "    def solve(self, denoiser, x, steps):\n"
        "        return shrink(x - denoiser.predict_noise(x, 1000, 0))\n"
        "@PROCESSES.register('mine')\n"
        "@dataclasses.dataclass(frozen=True)\n"
        "class Signed(Process):\n"
        "    def target(self, x0, noise, level):\n"
        "        return SIGN * noise\n"
    )
    plugin, run, out = tmp_path / "mine.py", tmp_path / "run", tmp_path / "out"

    def use(text, log):
        plugin.write_text(text)
        Job(("evaluate", run, "--plugins", plugin), tmp_path / log).succeed()
        sample = ("sample", "--checkpoint", run, "--plugins", plugin, "--prompt", "a", "--out", out)
        warned = "has changed" in Job(sample, tmp_path / log).succeed()
        return len(rows(run / "evaluations.jsonl")), len(list(out.glob("*.png"))), warned

    plugin.write_text(source)
    command(*smoke(run, data, "--plugins", plugin, "--sampler.solver=mine", "--model.prediction=mine"))
    assert use(source.replace("A docstring.", "Another one."), "first") == (2, 1, False)
    assert use(source.replace("0.5", "0.25"), "second") == (4, 2, False)
    assert use(source.replace("SIGN = 1", "SIGN = -1.0"), "third") == (4, 2, True)


def test_a_study_gives_no_difference_across_schedules_or_data(tmp_path):
    PROCESSES.register("straight")(Flow)
    variants = {"base": {}, "flow": {"model": {"prediction": "straight"}}, "more": {"data": {"scenes": 128}}}
    plan = {"config": "smoke", "seeds": [0, 1], "settings": {"train": {"steps": 2}}, "variants": variants}
    (tmp_path / "study.yaml").write_text(json.dumps(plan))
    command("study", tmp_path / "study.yaml", "--out", tmp_path)
    text = (tmp_path / "study.md").read_text()
    assert re.search(r"\| flow \| default \| 2 \| does not compare \| [-+]\d", text)
    assert "| more | default | 2 | does not compare | does not compare |" in text and "too few samples" in text


def test_a_plugin_keeps_a_name_that_a_later_release_took(data, tmp_path):
    built_in, sampling = PROCESSES.entries["flow"], ("--prompt", "a circle", "--out", tmp_path / "images")
    PROCESSES.register("flow")(Flow)
    command(*smoke(tmp_path / "run", data, "--model.prediction", "flow", "--train.steps", 2))
    command("sample", "--checkpoint", tmp_path / "run", *sampling)
    PROCESSES.entries["flow"] = built_in
    with pytest.raises(UserError, match="trained with a plugin's model flow"):
        command("sample", "--checkpoint", tmp_path / "run", *sampling)
