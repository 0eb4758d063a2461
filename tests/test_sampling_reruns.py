"""A sampling command that is run again makes what is missing, and nothing twice."""

import shutil

import pytest
from jobs import Job, checkpoint, command, rows
from PIL import Image

from icfg.pipeline import Pipeline
from icfg.runtime.errors import UserError

FIVE = ("--prompt", "a red circle", "--repeat", 5, "--batch_size", 1)


def sample(weights, out, *flags):
    command("sample", "--checkpoint", weights, "--out", out, *flags)
    return state(out)


def state(out):
    index = sorted(rows(out / "samples.jsonl"), key=lambda row: row["file"])
    return index, {path.name: path.read_bytes() for path in out.glob("*.png*")}


def test_a_finished_command_generates_nothing_wherever_its_weights_now_lie(trained, tmp_path, monkeypatch, capsys):
    flags = (*FIVE, "--grid", tmp_path / "grid.png")
    first = sample(trained, tmp_path / "out", *flags)
    monkeypatch.setattr(Pipeline, "generate", lambda *_: pytest.fail("generated again"))
    assert sample(shutil.copytree(trained, tmp_path / "moved"), tmp_path / "out", *flags) == first
    assert "has all 5 of these images already" in capsys.readouterr().out


@pytest.mark.parametrize("failing_image", [0, 3])
def test_a_stop_in_the_middle_of_a_file_is_finished_as_if_unbroken(trained, tmp_path, monkeypatch, failing_image):
    def save(image, path, *arguments, original=Image.Image.save, **options):
        if f"{failing_image:06d}" in path.name:
            path.write_bytes(b"\x89PNG")
            raise KeyboardInterrupt
        original(image, path, *arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Image.Image, "save", save)
        sample(trained, tmp_path / "broken", *FIVE)
    assert sample(trained, tmp_path / "broken", *FIVE) == sample(trained, tmp_path / "whole", *FIVE)


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda content: b"",
        lambda content: content[:20],
        lambda content: content[:100],
        lambda content: content[:-13],
        lambda content: content[:100] + bytes(len(content) - 100),
        lambda content: content[:100] + bytes([content[100] ^ 1]) + content[101:],
    ],
    ids=["empty", "header", "truncated", "no_end_chunk", "zero_filled", "bit_flip"],
)
def test_rerun_regenerates_corrupt_png(trained, tmp_path, corrupt):
    expected = sample(trained, tmp_path, *FIVE)
    path = tmp_path / "000001.png"
    path.write_bytes(corrupt(path.read_bytes()))
    assert sample(trained, tmp_path, *FIVE) == expected


@pytest.mark.parametrize("batch_size", [0, 16_385, 10**12])
@pytest.mark.parametrize("tool", ["sample", "grid"])
def test_batch_size_limit(trained, tmp_path, tool, batch_size):
    flags = ["--checkpoint", trained, "--prompt", "a circle", "--out", tmp_path / "output.png"]
    with pytest.raises(UserError, match=f"--batch_size must be between 1 and 16,384, not {batch_size}"):
        command(tool, *flags, "--batch_size", batch_size, *(["--across", "seed", 0] if tool == "grid" else []))
    assert not any(tmp_path.iterdir())


def test_the_gaps_that_one_of_several_processes_left_are_filled(trained, tmp_path):
    whole, index = sample(trained, out := tmp_path / "out", *FIVE), out / "samples.jsonl"
    index.write_text("".join(index.read_text().splitlines(keepends=True)[1::2]))
    for number in (0, 2, 3, 4):
        (out / f"{number:06d}.png").unlink()
    Job(("sample", "--checkpoint", trained, "--out", out, *FIVE), tmp_path / "log", 2).succeed()
    assert state(out) == whole


def test_other_weights_settings_or_seeds_are_other_images(trained, tmp_path):
    one = ("--prompt", "a red circle")
    sample(trained, tmp_path, *one)
    sample(checkpoint(trained, 10), tmp_path, *one)
    for flags in (("--weights", "model"), ("--guidance.w", 3), ("--sampler.steps", 2), ("--repeat", 2)):
        index, files = sample(trained, tmp_path, *one, *flags)
    assert [row["seed"] for row in index] == [0, 0, 0, 0, 0, 1] and len(files) == 6


def test_a_grid_of_other_images_is_never_replaced(trained, tmp_path):
    out, grid = tmp_path / "out", tmp_path / "grid.png"
    first = sample(trained, out, *FIVE, "--grid", grid)
    drawn = grid.read_bytes()
    for other in (("--seed", 9), ("--repeat", 2)):
        with pytest.raises(UserError, match="choose another --grid"):
            sample(trained, out, *FIVE, *other, "--grid", grid)
    assert state(out) == first and grid.read_bytes() == drawn


def test_a_stopped_command_is_not_finished_with_the_newer_weights_of_its_run(trained, tmp_path, capsys):
    stopped = sample(checkpoint(trained, 10), tmp_path, "--prompt", "a red circle", "--repeat", 2)
    with pytest.raises(UserError, match=r"2 of these 5 .*Finish them with --checkpoint .*step-000000010"):
        sample(trained, tmp_path, *FIVE)
    assert state(tmp_path) == stopped
    sample(checkpoint(trained, 10), tmp_path, *FIVE)
    index, _ = sample(trained, tmp_path, *FIVE)
    assert [row["step"] for row in index] == [10] * 5 + [20] * 5 and "are added to them" in capsys.readouterr().err
