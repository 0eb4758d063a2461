"""What a rerun keeps, redoes and refuses when the source has changed, and what preparation says and records."""

import json

import numpy as np
import pytest
from jobs import command, flip_a_bit
from PIL import Image

from icfg.datasets.arrays import ArrayFolder
from icfg.datasets.manifest import Dataset
from icfg.runtime.errors import UserError
from icfg.runtime.files import Format
from icfg.toy.listing import scene_source


@pytest.fixture
def source(tmp_path):
    """40 + 4 BMP files, all of one size."""
    for split, count in (("train", 40), ("val", 4)):
        (tmp_path / "source" / split).mkdir(parents=True)
        for number in range(count):
            draw(tmp_path / "source" / split / f"{number:02d}.bmp", seed=100 * count + number)
            (tmp_path / "source" / split / f"{number:02d}.txt").write_text(f"a red photo, number {number}")
    return tmp_path / "source"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def draw(path, seed=0):
    Image.fromarray(np.random.default_rng(seed).integers(256, size=(16, 16, 3), dtype=np.uint8)).save(path)


def spoil(path):
    path.write_bytes(bytes(path.stat().st_size))


def prepare(source, out, *flags):
    command("prepare", "--config", "smoke", "--source", source, "--out", out, *flags)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def refused(source, out, message):
    before = contents(out)
    with pytest.raises(UserError, match=message):
        prepare(source, out)
    assert contents(out) == before


def as_version_1(out):
    content = json.loads((out / "manifest.json").read_text())
    for key in ("format", "version", "digest", "limit", "split_origin", "notes", "layout"):
        del content[key]
    for key in ("signature_files", "dropped_copies", "kept_copies"):
        del content[key]
    Format("icfg-shards", 1).write(out / "manifest.json", content)


@pytest.mark.parametrize("name", ["train/03.bmp", "val/01.bmp"])
@pytest.mark.parametrize(("before", "after"), [(None, draw), (spoil, draw), (None, spoil)])
def test_a_change_of_the_same_size_is_refused_when_finished_and_redone_when_not(source, out, name, before, after):
    if before:
        before(source / name)
    prepare(source, out, "--text_cache")
    after(source / name)
    split = name.partition("/")[0]
    refused(source, out, f"an image of the {split} split between {split}/00.bmp and .* was replaced, mended")

    (out / "manifest.json").unlink()
    untouched = (out / "train-000001.tar").stat().st_mtime_ns
    prepare(source, out, "--text_cache")
    prepare(source, out.with_name("fresh"), "--text_cache")
    assert contents(out) == contents(out.with_name("fresh"))
    assert (out / "train-000001.tar").stat().st_mtime_ns == untouched


def test_a_redone_shard_leaves_no_text_states_for_training_to_find(source, out):
    spoil(source / "train/03.bmp")
    prepare(source, out, "--text_cache")
    assert ArrayFolder.of_text_states(Dataset(out), 16, Dataset(out).manifest.fingerprints["clip"]).open()
    draw(source / "train/03.bmp")
    (out / "manifest.json").unlink()
    prepare(source, out)
    assert ArrayFolder.of_text_states(Dataset(out), 16, Dataset(out).manifest.fingerprints["clip"]).open() is None


@pytest.mark.parametrize("damaged", ["train-000000.tar", "receipts/train-000000.json", "manifest.json"])
def test_damage_is_repaired_only_from_the_same_images(source, out, damaged):
    spoil(source / "train/05.bmp")
    prepare(source, out, "--text_cache")
    whole, image = contents(out), (source / "train/03.bmp").read_bytes()
    flip_a_bit(out / damaged)
    draw(source / "train/03.bmp")
    refused(source, out, "prepared from other images")
    (source / "train/03.bmp").write_bytes(image)
    prepare(source, out)
    assert contents(out) == whole


def test_a_trial_records_its_limit_and_is_not_taken_for_the_whole_source(source, out, capsys):
    prepare(source, out, "--limit", 2)
    assert "2 training and 2 validation images, cut by --limit 2" in capsys.readouterr().out
    assert Dataset(out).manifest.limit == 2
    refused(source, out, "holds a trial that was prepared with --limit 2")
    prepare(source, out.with_name("whole"), "--limit", 40)
    assert Dataset(out.with_name("whole")).manifest.limit is None
    assert [scene_source(64, 16, limit).limit for limit in (None, 63, 64)] == [None, 63, None]


def test_the_split_and_what_was_left_out_are_said_before_the_encoders_load_and_recorded(source, out, capsys):
    (source / "train/00.bmp").write_bytes((source / "val/02.bmp").read_bytes())
    (source / "more.zip").touch()
    (source / "vae").mkdir()
    with pytest.raises(UserError, match="vae"):
        prepare(source, out, "--encoders.autoencoder", source / "vae")
    printed = capsys.readouterr()
    assert "39 training and 4 validation images; split: folder or shard names ('train', 'val')" in printed.out
    assert "train/00.bmp, a copy of val/02.bmp" in printed.out and "more.zip" in printed.err
    prepare(source, out)
    manifest = Dataset(out).manifest
    assert manifest.split_origin == "folder or shard names ('train', 'val')" and len(manifest.notes) == 2


def test_a_folder_with_a_version_1_manifest_opens_and_is_repaired(source, out):
    prepare(source, out)
    whole = contents(out)
    as_version_1(out)
    assert (Dataset(out).manifest.limit, Dataset(out).manifest.split_origin) == (None, None)
    flip_a_bit(out / "val-000000.tar")
    prepare(source, out)
    assert contents(out) == whole


def test_a_refusal_says_when_an_earlier_release_may_have_read_the_source_differently(source, out):
    prepare(source, out)
    (source / "train/00.bmp").write_bytes((source / "val/02.bmp").read_bytes())
    refused(source, out, r"holds 40 \+ 4 images, and the source lists 39 \+ 4\. It is left")
    as_version_1(out)
    refused(source, out, "an earlier release prepared it: .* now read differently")
    (source / "train").rename(source / "photos")
    refused(source, out, "may declare a split.* An earlier release prepared .* now read differently")
