import copy
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from jobs import Job, checkpoint, command, flip_a_bit, rows, smoke
from PIL import Image

from icfg.diffusion import Guidance, SamplerConfig, solve
from icfg.pipeline import Pipeline
from icfg.runtime.errors import UserError

PROMPTS = ["a red circle", "a blue square in the top left", "a red circle"]


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory, data):
    """Trained a little, at a latent scale that leaves the images unsaturated and would show if it were ignored."""
    run = tmp_path_factory.mktemp("scaled")
    command(*smoke(run, data, "--encoders.latent_scale", 40, "--optimizer.lr", 0.02))
    return Pipeline.from_pretrained(run)


def difference(ours, theirs):
    return np.abs(np.asarray(ours, dtype=int) - np.asarray(theirs, dtype=int)).max()


def sample(trained, out, *flags):
    command("sample", "--checkpoint", trained, "--out", out, *flags)
    return rows(out / "samples.jsonl")


@pytest.mark.parametrize("solver", ["uvit", "dpmpp_2m", "unipc", "pndm", "ddim"])
@torch.no_grad()
def test_the_pipeline_is_algorithm_3_in_three_calls(pipeline, solver):
    w, v, m, network = 2.0, 30.0, 1.5, pipeline.network
    c, c0 = (pipeline.text_encoder(pipeline.text_encoder.token_batch(texts, 16)) for texts in (PROMPTS, [""] * 3))

    def epsilon(z, t):
        e0, e1, em = network(z, t, c0), network(z, t, c), network(z, t, c0 + m * (c - c0))
        return e1 + w * (e1 - e0) + v / (m * (1 - m)) * ((1 - m) * e0 + m * e1 - em)

    noise = torch.randn(3, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    expected = ((solve(epsilon, noise, 8, solver) / 40 + 1) * 127.5).clamp(0, 255).round().permute(0, 2, 3, 1)
    options = {"steps": 8, "solver": solver, "noise": noise}
    assert difference(pipeline(PROMPTS, guidance=Guidance(w=w, v=v, m=m), **options), expected) <= 1
    assert difference(pipeline(PROMPTS, guidance=Guidance(w=w), **options), expected) > 1


@pytest.mark.parametrize(("words", "places"), [((), [3, 6]), (("Red",), [2, 5])])
@torch.no_grad()
def test_in_the_nouns_space_other_tokens_stay_and_the_unconditional_point_is_plain(pipeline, words, places):
    prompt, network = "a red circle and red dogs", pipeline.network
    c, c0 = (pipeline.text_encoder(pipeline.text_encoder.token_batch([text], 16)) for text in (prompt, ""))
    expected, seen = c.clone(), []
    expected[:, places] = (c0 + 1.5 * (c - c0))[:, places]
    with network.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[2])):
        pipeline(prompt, steps=1, guidance=Guidance(v=0.5, m=1.5, space="nouns", words=words))
    torch.testing.assert_close(seen[0], torch.cat([c0, c, expected]))


def test_a_prompt_without_a_noun_is_scaled_whole_and_reported(pipeline, capsys):
    prompts = ["very red", "a red circle"]
    nouns, whole = (pipeline(prompts, guidance=Guidance(v=30, m=1.5, space=space)) for space in ("nouns", "all"))
    assert difference(nouns[0], whole[0]) <= 1 < difference(nouns[1], whole[1])
    assert "no noun is read in 'very red'" in capsys.readouterr().err


def test_words_and_higher_orders_are_given_by_flags_and_recorded(trained, tmp_path):
    flags = ["--guidance.space", "nouns", "--guidance.words", "[café, stop sign]", "--guidance.higher_m", "[0.5]"]
    guidance = sample(trained, tmp_path, "--prompt", "a café", *flags, "--guidance.newton", "true")[0]["guidance"]
    assert (guidance["space"], guidance["words"], guidance["higher_m"]) == ("nouns", ["café", "stop sign"], [0.5])


def test_auto_precision_leaves_fp16_for_a_stencil_that_amplifies_rounding(pipeline):
    on_cuda, steep = copy.copy(pipeline), Guidance(w=2, higher_m=(1.2,), strict=True)
    on_cuda.device = torch.device("cuda")
    papers = [Guidance(w=5), Guidance(w=1, v=1), Guidance(w=2, v=0.5, m=1.05)]
    assert {on_cuda.precision(guidance) for guidance in papers} == {"fp16"}
    assert on_cuda.precision(steep) == pipeline.precision() == "fp32"
    assert on_cuda.precision(steep, SamplerConfig(precision="fp16")) == "fp16"


def test_an_image_depends_on_its_prompt_and_seed_not_on_the_batch(pipeline):
    together = pipeline(PROMPTS, seed=5)
    assert difference(together, pipeline(PROMPTS, seed=5, batch_size=2)) <= 1
    assert difference(together[::-1], pipeline(PROMPTS[::-1], seed=[7, 6, 5])) <= 1
    assert difference(together[2], pipeline(PROMPTS[2], seed=7)[0]) <= 1 < difference(together[0], together[2])


def test_the_network_sees_three_scales_only_inside_the_interval(pipeline):
    sizes = []
    with pipeline.network.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0]))):
        pipeline(["a"], steps=10, guidance=Guidance(v=1, interval=(0, 0.9), second_order_interval=(0.2, 0.8)))
    assert sizes == [2, 2, 3, 3, 3, 3, 3, 3, 2, 1]


@pytest.mark.parametrize(("mark", "end"), [("", "\n"), ("\ufeff", "\r\n"), ("", "\r")])
def test_each_line_of_a_prompt_file_gives_one_numbered_image(trained, tmp_path, mark, end):
    lines = ["../a/b", "", "twice", "twice", "  cafe\u0301 \t au lait ", " ", "null"]
    (tmp_path / "prompts.txt").write_bytes((mark + end.join(lines)).encode())
    written = sample(trained, tmp_path / "out", "--prompts", tmp_path / "prompts.txt", "--seed", 3, "--batch_size", 2)
    assert [row["prompt"] for row in written] == ["../a/b", "twice", "twice", "café au lait", "null"]
    assert [(row["file"], row["seed"]) for row in written] == [(f"{n:06d}.png", 3 + n) for n in range(5)]
    again = Pipeline.from_pretrained(trained)("twice", seed=5)[0]
    assert difference(Image.open(tmp_path / "out" / "000002.png"), again) <= 1


@pytest.mark.parametrize("prompt", ["null", "123", "{a: b}", "[1, 2]", "${oc.env:HOME}", "yes # no", "", "- a"])
def test_a_prompt_on_the_command_line_stays_text(trained, tmp_path, prompt):
    assert [row["prompt"] for row in sample(trained, tmp_path, "--prompt", prompt)] == [prompt]


def test_old_images_stay_and_the_settings_are_recorded(trained, tmp_path):
    (tmp_path / "000004.png").write_bytes(b"mine")
    sample(trained, tmp_path, "--prompt", "a")
    flags = ["--guidance.v", 0.25, "--sampler.solver", "ddim", "--grid", tmp_path / "grid.png"]
    first, second = sample(checkpoint(trained, 10), tmp_path, "--prompt", "b", *flags)
    assert (tmp_path / "000004.png").read_bytes() == b"mine" and (tmp_path / "grid.png").exists()
    assert (first["file"], first["step"], second["file"], second["step"]) == ("000005.png", 20, "000006.png", 10)
    assert (second["guidance"]["v"], second["sampler"]["solver"], second["sampler"]["steps"]) == (0.25, "ddim", 6)


def test_two_processes_share_the_prompts(trained, tmp_path):
    flags = ("--prompt", "a", "--repeat", 5, "--batch_size", 2)
    Job(("sample", "--checkpoint", trained, "--out", tmp_path / "two", *flags), tmp_path / "log", 2).succeed()
    alone = sample(trained, tmp_path / "one", *flags)
    assert sorted(rows(tmp_path / "two" / "samples.jsonl"), key=lambda row: row["seed"]) == alone
    assert (tmp_path / "two" / "000003.png").read_bytes() == (tmp_path / "one" / "000003.png").read_bytes()


def test_a_damaged_newest_checkpoint_gives_way_aloud(trained, tmp_path, capsys):
    run = shutil.copytree(trained, tmp_path / "run")
    flip_a_bit(checkpoint(run, 20) / "ema.safetensors")
    assert sample(run, tmp_path / "out", "--prompt", "word " * 20)[0]["step"] == 10
    warnings = capsys.readouterr().err
    assert "step-000000010 instead" in warnings and "only the first 14 tokens" in warnings
    with pytest.raises(UserError, match="damaged"):
        Pipeline.from_pretrained(checkpoint(run, 20))


def test_other_encoders_than_the_checkpoints_are_refused(trained, tiny_encoders):
    with pytest.raises(UserError, match="other weights than in training"):
        Pipeline.from_pretrained(trained, clip=tiny_encoders["clip"])


_SETTINGS_ARE_LEFT_ALONE = """
import sys, torch
from icfg.pipeline import Pipeline

backends, cudnn = torch.backends, torch.backends.cudnn
levels = backends, backends.cudnn, backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul

def settings():  # also under each generic setting, to see which levels inherit it
    found, own = [cudnn.enabled, cudnn.benchmark, cudnn.deterministic], backends.fp32_precision
    for generic in ("ieee", "tf32", own):
        backends.fp32_precision = generic
        found += [level.fp32_precision for level in levels]
    return found, torch.get_rng_state().tolist()

def compiling(network):
    negative = torch.compile(lambda x: -x, backend="eager")
    return lambda x, *rest: network(negative(x), *rest)

pipeline, within = Pipeline.from_pretrained(sys.argv[1]), set()
pipeline.network.register_forward_hook(
    lambda *_: within.add((cudnn.conv.fp32_precision, backends.cuda.matmul.fp32_precision, cudnn.benchmark))
)
backends.cudnn.benchmark = True
for line in sys.argv[2:]:
    exec(line)
    before = settings()
    pipeline("a red circle")
    assert settings() == before, line
assert within == {("ieee", "ieee", True)}, within
"""


def test_sampling_computes_in_full_precision_and_leaves_torchs_settings_alone(trained):
    """In a process of its own, since torch cannot take these settings back."""
    callers = [
        "pass",
        "backends.fp32_precision = 'tf32'",
        "pipeline._forward = compiling(pipeline.network)",
        "backends.cudnn.fp32_precision = 'tf32'",
        "torch.set_float32_matmul_precision('high')",
        "backends.cudnn.allow_tf32 = True",
    ]
    subprocess.run([sys.executable, "-c", _SETTINGS_ARE_LEFT_ALONE, trained, *callers], check=True)
