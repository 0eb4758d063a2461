import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jobs import checkpoint, command
from PIL import Image

from icfg.diffusion import Guidance
from icfg.pipeline import Pipeline
from icfg.runtime.errors import UserError
from icfg.storage import sheets

PROMPTS = ["a red circle in the top left", r"a $\blue$ café"]
SIGNATURES = {".png": b"\x89PNG", ".JPG": b"\xff\xd8\xff", ".pdf": b"%PDF", ".svg": b"<?xml"}


def draw(out, *flags):
    command("grid", "--out", out, *(f"--prompt={prompt}" for prompt in PROMPTS), *flags)
    return json.loads(out.with_suffix(".json").read_text())["columns"]


def assert_shows(path, columns):
    """The images are 16 pixels wide, shown at 160 with gaps of 4, and end at the sheet's bottom right."""
    sheet = np.asarray(Image.open(path))[-(2 * 164 - 4) :, -(len(columns) * 164 - 4) :]
    for column, images in enumerate(columns):
        for row, image in enumerate(images):
            assert np.array_equal(sheet[164 * row :, 164 * column :][:160:10, :160:10], image)


def test_a_row_shares_its_noise_across_a_guidance_value_and_labels_can_be_turned_off(trained, tmp_path):
    flags = ["--checkpoint", trained, "--seed", 7, "--guidance.w", 3, "--across", "guidance.v", -0.5, 0, "1e-1"]
    assert [column["label"] for column in draw(tmp_path / "a.png", *flags)] == ["v = -0.5", "v = 0", "v = 1e-1"]
    draw(tmp_path / "b.png", *flags, "--labels", "false")
    pipeline = Pipeline.from_pretrained(trained)
    for name in ("a.png", "b.png"):
        assert_shows(tmp_path / name, [pipeline(PROMPTS, 7, guidance=Guidance(w=3, v=v)) for v in (-0.5, 0, 0.1)])
    assert Image.open(tmp_path / "a.png").width > Image.open(tmp_path / "b.png").width == 3 * 164 - 4


def test_seeds_go_across_by_default(trained, tmp_path):
    draw(tmp_path / "grid.png", "--checkpoint", trained, "--seed", 2)
    pipeline = Pipeline.from_pretrained(trained)
    assert_shows(tmp_path / "grid.png", [pipeline(PROMPTS, [seed, seed]) for seed in (2, 3, 4, 5)])


@pytest.mark.parametrize("values", [[], [10, "last"]])
def test_checkpoints_go_across(trained, tmp_path, values):
    columns = draw(tmp_path / "grid.png", "--checkpoint", trained, "--across", "step", *values)
    assert [column["label"] for column in columns] == ["step 10", "step 20"]
    assert_shows(tmp_path / "grid.png", [Pipeline.from_pretrained(checkpoint(trained, n))(PROMPTS) for n in (10, 20)])


@pytest.mark.parametrize(
    ("across", "section", "key", "expected"),
    [
        (["guidance.negative", "no", "a: b"], "guidance", "negative", ["no", "a: b"]),
        (["guidance.interval", "[0,0.5]", "[0.5, 1]"], "guidance", "interval", [[0, 0.5], [0.5, 1]]),
        (["sampler.solver", "ddim", "heun"], "sampler", "solver", ["ddim", "heun"]),
        (["sampler.steps", 3, 4], "sampler", "steps", [3, 4]),
        (["weights", "ema", "model"], None, "weights", ["ema", "model"]),
    ],
)
def test_any_setting_goes_across(trained, tmp_path, across, section, key, expected):
    columns = draw(tmp_path / "grid.png", "--checkpoint", trained, "--across", *across)
    assert [column.get(section, column)[key] for column in columns] == expected


def test_runs_go_across_and_a_difference_in_their_defaults_is_named(trained, data, tmp_path, capsys):
    runs = [shutil.copytree(trained, tmp_path / "icfg" / "seed0"), tmp_path / "cfg" / "seed0"]
    flags = ["--data.path", data, "--policy.name", "cfg", "--train.steps", 1, "--evaluation.every", 0]
    command("train", "--config", "smoke", "--run_dir", runs[1], *flags)
    assert [column["label"] for column in draw(tmp_path / "a.png", "--checkpoint", *runs)] == [
        "icfg/seed0",
        "cfg/seed0",
    ]
    assert "guidance.v: -0.25 → 0.0" in capsys.readouterr().err
    assert_shows(tmp_path / "a.png", [Pipeline.from_pretrained(run)(PROMPTS) for run in runs])
    draw(tmp_path / "b.png", "--checkpoint", *runs, "--guidance.v", 0)
    assert "their own defaults" not in capsys.readouterr().err


def test_columns_that_default_to_different_weights_are_named(trained, tmp_path, capsys):
    command("convert", "export", trained, "--weights", "model", "--out", tmp_path / "raw")
    command("convert", "export", trained, "--weights", "ema", "--out", tmp_path / "averaged")
    draw(tmp_path / "a.png", "--checkpoint", tmp_path / "raw", tmp_path / "averaged")
    assert "(weights: model → ema)" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--across", "w", 1], "such as guidance.w, and not 'w'"),
        (["--across", "train.steps", 1], "and not 'train.steps'"),
        (["--across", "guidance.w"], "needs its values"),
        (["--across", "guidance.w", "1,2"], "guidance.w 1,2"),
        (["--across", "guidance.w", "[1"], r"guidance.w \[1"),
        (["--across", "guidance.m", 2, 1], "other than 1"),
        (["--across", "sampler.solver", "ddim", "typo"], "typo"),
        (["--across", "guidance.w", 1, "--guidance.w", 2], "leave out --guidance.w"),
        (["--across", "seed", 1, "--across", "step"], "only once"),
        (["--across", "seed", -1], "not negative"),
        (["--across", "seed", *range(17)], "up to 16"),
        (["--across", "step", 15], "it has 10, 20"),
        (["--across", "step", "--step", 10], "leave out --step"),
        (["--across", "seed", "--checkpoint", "other"], "already go across"),
    ],
)
def test_senseless_requests_are_refused(trained, tmp_path, flags, message):
    with pytest.raises(UserError, match=message):
        draw(tmp_path / "grid.png", "--checkpoint", trained, *flags)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("suffix", SIGNATURES)
def test_a_files_suffix_decides_its_format(trained, tmp_path, suffix):
    flags = ["--checkpoint", trained, "--prompt", PROMPTS[1]]
    command("grid", *flags, "--out", tmp_path / f"grid{suffix}")
    command("figures", "norms", *flags, "--out", tmp_path / f"norms{suffix}")
    command("figures", "inner", *flags, "--out", tmp_path / f"inner{suffix}")
    for _ in range(2):  # The rerun must know the grid for its own.
        command("sample", *flags, "--out", tmp_path / "samples", "--grid", tmp_path / f"samples{suffix}")
    contents = [path.read_bytes() for path in tmp_path.glob(f"*{suffix}")]
    assert len(contents) == 4 and all(content.startswith(SIGNATURES[suffix]) for content in contents)
    assert not any(b"/Type3" in content for content in contents)


def test_an_unknown_suffix_is_refused_before_any_image_is_made(trained, tmp_path):
    with pytest.raises(UserError, match=r"--grid must name a file that ends in \.png"):
        command(
            "sample", "--checkpoint", trained, "--prompt=a", "--out", tmp_path / "out", "--grid", tmp_path / "g.doc"
        )
    assert not any(tmp_path.iterdir())


@given(st.text("aW é-\n", max_size=200), st.integers(1, 4))
def test_wrapped_text_fits_its_box(text, max_lines):
    lines = sheets.wrap(text, 160, 11, max_lines)
    assert len(lines) <= max_lines and all(sheets._font(11).getlength(line) <= 160 for line in lines)
    if len(lines) < max_lines and "…" not in "".join(lines):
        assert "".join("".join(lines).split()) == "".join(text.split())
