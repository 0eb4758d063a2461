"""Scoring a folder of images from any model, and preparing the references for that alone."""

import json
import shutil

import numpy as np
import pytest
from jobs import Job, command, rows, smoke
from PIL import Image

from icfg.datasets.loader import Examples
from icfg.datasets.manifest import FILENAME, Dataset
from icfg.evaluation.image_folder import open_image_folder
from icfg.runtime.errors import UserError
from icfg.storage.records import Records

BOTH = ("--evaluation.metrics", "[fd_pixels,accuracy]")


def score(folder, data, *flags):
    out = folder.with_name("scores.json")
    command("evaluate", "--images", folder, "--data.path", data, "--json", out, *flags)
    return json.loads(out.read_text())


def sample_as_the_evaluator_does(run, data, out):
    examples = Examples(Dataset(data).split("val"), 0)
    prompts = [f"--prompt={examples.caption(number)}" for number in range(16)]
    command("sample", "--checkpoint", run, "--out", out, "--weights", "ema", "--batch_size", 8, *prompts)


@pytest.fixture(scope="module")
def sampled(trained, data, tmp_path_factory):
    out = tmp_path_factory.mktemp("sampled") / "samples"
    sample_as_the_evaluator_does(trained, data, out)
    return out


@pytest.fixture
def samples(sampled, tmp_path):
    return shutil.copytree(sampled, tmp_path / "samples")


@pytest.fixture(scope="module")
def with_clip(tiny_encoders, tmp_path_factory):
    """Toy data that was prepared with a CLIP model, and a run on it that has a CLIP score."""
    root = tmp_path_factory.mktemp("with_clip")
    flags = ["--encoders.clip", tiny_encoders["clip"], "--evaluation.metrics", "[fd_pixels,clip_score]"]
    command("prepare", "--config", "smoke", "--source", "scenes", "--out", root / "data", *flags)
    command(*smoke(root / "run", root / "data", "--train.steps", 1, *flags))
    sample_as_the_evaluator_does(root / "run", root / "data", root / "samples")
    return root


def test_a_folder_scores_as_the_checkpoint_that_made_it_with_the_metrics_that_the_data_has(with_clip):
    (expected,) = rows(with_clip / "run" / "evaluations.jsonl")
    scores = score(with_clip / "samples", with_clip / "data")
    assert scores["protocol"]["metrics"] == ["fd_pixels", "clip_score"] and scores["protocol"]["samples"] == 16
    assert scores["protocol"].items() <= expected["protocol"].items()
    assert scores["fd_pixels"] == pytest.approx(expected["fd_pixels"], rel=1e-6)
    assert scores["clip_score"] == pytest.approx(expected["clip_score"], rel=1e-6) and scores["clip_score"] > 0


@pytest.mark.parametrize("layout", ["metadata.jsonl", "metadata.csv", "captions.csv", "txt", "elsewhere", "saved"])
def test_prompts_may_come_from_any_caption_table(with_clip, tmp_path, layout):
    folder, flags = shutil.copytree(with_clip / "samples", tmp_path / "samples"), []
    expected, listed = score(folder, with_clip / "data"), rows(folder / "samples.jsonl")[::-1]
    (folder / "samples.jsonl").unlink()
    if layout == "txt":
        for row in listed:
            (folder / row["file"]).with_suffix(".txt").write_text(row["prompt"])
    elif layout == "saved":
        lines = [json.dumps({"file": f"./{row['file']}", "prompt": row["prompt"]}) for row in listed]
        (folder / "samples.jsonl").write_text("\r\n".join(lines), encoding="utf-8-sig")
    elif layout.endswith("jsonl"):
        lines = [json.dumps({"file_name": row["file"], "text": [row["prompt"], "other"]}) for row in listed]
        (folder / layout).write_text("\n".join(lines))
    else:
        table = tmp_path / "table.csv" if layout == "elsewhere" else folder / layout
        table.write_text("file_name,caption\n" + "".join(f"{row['file']},{row['prompt']}\n" for row in listed))
        flags = ["--captions", table] if layout == "elsewhere" else []
    assert score(folder, with_clip / "data", *flags) == expected


def test_without_prompts_the_clip_score_is_left_out_unless_it_is_asked_for(with_clip, tmp_path, capsys):
    folder = shutil.copytree(with_clip / "samples", tmp_path / "samples")
    (folder / "samples.jsonl").unlink()
    assert "clip_score" not in score(folder, with_clip / "data") and "It is left out" in capsys.readouterr().err
    with pytest.raises(UserError, match="clip_score needs prompts"):
        score(folder, with_clip / "data", "--evaluation.metrics", "[fd_pixels,clip_score]")
    (folder / "000003.txt").write_text("a red square")
    with pytest.raises(UserError, match=r"for 15 of the 16 images .* such as 000000\.png"):
        score(folder, with_clip / "data")


def test_a_plugins_metric_cannot_read_prompts_that_are_not_there(samples, data, tmp_path):
    (tmp_path / "length.py").write_text(
        "import dataclasses, torch\nfrom icfg.evaluation import METRICS, Metric\n"
        "@METRICS.register('length')\n@dataclasses.dataclass(frozen=True)\nclass Length(Metric):\n"
        "    label, lower_is_better = 'length', False\n"
        "    def load(self, context): return lambda images, prompts: torch.tensor([len(p) for p in prompts[:]])\n"
        "    def reduce(self, values, reference): return float(values.sum())\n"
    )
    flags = ["--plugins", tmp_path / "length.py", "--evaluation.metrics", "[length]"]
    assert score(samples, data, *flags)["length"] == sum(len(row["prompt"]) for row in rows(samples / "samples.jsonl"))
    (samples / "samples.jsonl").unlink()
    with pytest.raises(UserError, match=r"reads the prompts, and 000000\.png has none"):
        score(samples, data, *flags)


def test_two_processes_and_any_batch_size_give_the_same_scores(samples, data, tmp_path):
    expected = score(samples, data, *BOTH)
    flags = ["--data.path", data, "--json", tmp_path / "two.json", "--evaluation.batch_size", 3, *BOTH]
    Job(("evaluate", "--images", samples, *flags), tmp_path / "log", 2).succeed()
    assert json.loads((tmp_path / "two.json").read_text()) == expected


def test_a_runs_config_brings_its_data_and_metrics_and_the_count_is_the_folders(samples, trained, capsys):
    command("evaluate", "--images", samples, "--config", trained / "config.yaml")
    assert f"fd_pixels {rows(trained / 'evaluations.jsonl')[-1]['fd_pixels']:.4g}" in capsys.readouterr().out
    command("evaluate", "--images", samples, "--config", trained / "config.yaml", "--evaluation.samples", 5)
    assert "scoring 5 images" in capsys.readouterr().out


def test_a_grid_among_the_samples_is_left_out(samples, data, capsys):
    expected = score(samples, data)
    Image.new("RGB", (300, 200)).save(samples / "grid.png")
    assert score(samples, data) == expected and "left out: 1, such as grid.png" in capsys.readouterr().err


def test_a_folder_that_mixes_settings_is_refused(samples, trained, data):
    command("sample", "--checkpoint", trained, "--out", samples, "--weights=ema", "--prompt=a", "--guidance.w", 3)
    with pytest.raises(UserError, match=r"mixes .* 000000\.png and 000016\.png \(guidance\.w: 1\.0 → 3"):
        score(samples, data)


def test_a_caption_table_lets_in_neither_a_grid_nor_a_mixture(samples, tmp_path, capsys):
    listed, table = rows(samples / "samples.jsonl"), tmp_path / "table.csv"
    table.write_text("file_name,caption\n" + "".join(f"{number:06d}.png,new\n" for number in range(18)))
    Image.new("RGB", (300, 200)).save(samples / "grid.png")
    assert [item.captions for item in open_image_folder(samples, table).items] == [("new",)] * 16
    assert "lacks 2 of the images that table.csv lists, such as 000016.png" in capsys.readouterr().err
    Records(samples / "samples.jsonl").append(listed[0] | {"file": "grid.png", "step": 10})
    with pytest.raises(UserError, match=r"mixes .*step: 20 → 10"):
        open_image_folder(samples, table)


def test_folders_of_samples_count_together_only_if_they_have_one_origin(sampled, tmp_path):
    for name in "ab":
        shutil.copytree(sampled, tmp_path / name)
    expected = [(row["prompt"],) for row in rows(sampled / "samples.jsonl")] * 2
    assert [item.captions for item in open_image_folder(tmp_path).items] == expected
    index = tmp_path / "b/samples.jsonl"
    index.write_text(index.read_text().replace('"step": 20', '"step": 10'))
    with pytest.raises(UserError, match=r"mixes .* a/000000\.png and b/000000\.png"):
        open_image_folder(tmp_path)
    shutil.copy(sampled / "000000.png", tmp_path / "other.png")
    with pytest.raises(UserError, match=r"samples in a/, and other images such as other\.png"):
        open_image_folder(tmp_path)


def test_no_image_is_lost_to_a_line_that_cannot_be_read(samples):
    index = samples / "samples.jsonl"
    whole = index.read_text()
    index.write_text(whole + '{"file": "000016.p')  # A kill leaves this, and no image.
    assert len(open_image_folder(samples).items) == 16
    index.write_text(whole.replace('"prompt": "', '"prompt": "café ', 1), encoding="cp1252")
    with pytest.raises(UserError, match=r"samples\.jsonl, line 1 is not a JSON object in UTF-8"):
        open_image_folder(samples)


def test_joined_indexes_that_disagree_on_an_image_are_refused(samples):
    Records(samples / "samples.jsonl").append({"file": "000003.png", "prompt": "another"})
    with pytest.raises(UserError, match=r"lists 000003\.png twice"):
        open_image_folder(samples)


def test_a_broken_image_is_named_and_never_skipped(samples, data):
    (samples / "000007.png").write_bytes((samples / "000007.png").read_bytes()[:60])
    with pytest.raises(UserError, match=r"000007\.png cannot be decoded"):
        score(samples, data)
    assert not samples.with_name("scores.json").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--guidance.w", 2], "--guidance.w has no effect"),
        (["--step", "best"], "--step has no effect"),
        (["--evaluation.samples", 17], "has 16 images, not 17"),
        (["--captions", "none.csv"], "none.csv is not a"),
        (["a_run"], "either runs or --images"),
        (["--evaluation.metrics", "[]"], "nothing to score"),
    ],
)
def test_senseless_requests_are_refused(samples, data, flags, message):
    with pytest.raises(UserError, match=message):
        score(samples, data, *flags)


def test_only_earlier_scores_are_replaced(samples, data):
    samples.with_name("scores.json").write_text('{"mine": 1}')
    with pytest.raises(UserError, match="holds no earlier scores"):
        score(samples, data)
    assert samples.with_name("scores.json").read_text() == '{"mine": 1}'


def test_a_runs_only_row_of_scores_is_not_taken_for_earlier_scores(samples, trained, data, tmp_path):
    log = Records(tmp_path / "evaluations.jsonl")
    log.append(row := rows(trained / "evaluations.jsonl")[0])
    with pytest.raises(UserError, match="holds no earlier scores"):
        command("evaluate", "--images", samples, "--data.path", data, "--json", log.path)
    assert log.read() == [row]


def prepare(source, out, *flags):
    command("prepare", "--config", "smoke", "--source", source, "--out", out, *flags)
    return out


@pytest.mark.parametrize("source", ["val alone", "flag", "no splits"])
def test_validation_images_alone_give_the_references_of_the_whole_source(photos, tmp_path, source):
    whole, images = prepare(photos, tmp_path / "whole"), shutil.copytree(photos / "train", tmp_path / "images")
    if source == "val alone":
        shutil.rmtree(photos / "train")
    flags = [] if source == "val alone" else ["--validation_only"]
    for _ in range(2):
        alone = prepare(photos / "val" if source == "no splits" else photos, tmp_path / "alone", "--text_cache", *flags)
    assert not list(alone.glob("train-*")) and score(images, alone) == score(images, whole)
    with pytest.raises(UserError, match="validation images alone"):
        command(*smoke(tmp_path / "run", alone))
    assert not (tmp_path / "run").exists()


def test_the_reference_images_themselves_are_at_distance_zero_whatever_their_size(photos, tmp_path):
    assert np.asarray(Image.open(photos / "val/00.jpg")).shape == (24, 30, 3)
    assert score(photos / "val", prepare(photos, tmp_path / "data"))["fd_pixels"] == pytest.approx(0, abs=1e-6)


def test_imported_weights_are_scored_on_validation_images_alone(trained, tmp_path):
    alone = prepare("scenes", tmp_path / "data", "--validation_only")
    source = ["import", trained / "checkpoints/step-000000020/ema.safetensors", "--config", "smoke"]
    command("convert", *source, "--out", tmp_path / "run", "--data.path", alone)
    command("evaluate", tmp_path / "run")
    (row,) = rows(tmp_path / "run" / "evaluations.jsonl")
    assert row["fd_pixels"] == rows(trained / "evaluations.jsonl")[-1]["fd_pixels"]


def test_run_is_scored_on_validation_only_data(trained, tmp_path):
    run, alone = shutil.copytree(trained, tmp_path / "run"), prepare("scenes", tmp_path / "data", "--validation_only")
    (run / "evaluations.jsonl").unlink()
    command("evaluate", run, "--step", "last", "--data.path", alone)
    assert rows(run / "evaluations.jsonl") == rows(trained / "evaluations.jsonl")[-1:]


def test_validation_images_alone_do_not_replace_the_shards_of_a_stopped_preparation(photos, tmp_path):
    out = prepare(photos, tmp_path / "data")
    (out / FILENAME).unlink()
    shards = sorted(out.glob("train-*.tar"))
    with pytest.raises(UserError, match="holds shards of training images"):
        prepare(photos, out, "--validation_only")
    assert shards and sorted(out.glob("train-*.tar")) == shards


def test_unusable_training_images_do_not_count_against_the_validation_images(photos, tmp_path):
    for number in range(20):
        (photos / f"train/{number:02d}.txt").unlink()
    (photos / "val/00.txt").unlink()
    manifest = Dataset(prepare(photos, tmp_path / "data", "--validation_only")).manifest
    assert list(manifest.skipped) == ["val/00.jpg"] and manifest.splits["val"].images == 5


def test_a_folder_of_validation_images_is_not_replaced_by_the_whole_source(photos, tmp_path):
    prepare(photos, tmp_path / "data", "--validation_only")
    with pytest.raises(UserError, match="holds validation images alone, and this source has training images too"):
        prepare(photos, tmp_path / "data")
