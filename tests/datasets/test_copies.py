"""No image, known by its bytes, is both trained on and held out."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from icfg.datasets.sources import open_source
from icfg.datasets.sources.copies import HEAD_BYTES, identify
from icfg.datasets.sources.files import Span, find_file
from icfg.runtime.errors import UserError
from icfg.toy.listing import scene_source

from .listings import captions, coco, names, pack, pairs, sample, tarred, write

KINDS = ["caption files", "table", "tars", "tars with urls"]


def stored(kind, images):
    """A source of this kind with these images by stem. Each has its stem as its caption."""
    if kind == "table":
        rows = "\n".join(json.dumps({"file_name": f"{stem}.jpg", "text": stem}) for stem in images)
        return {f"{stem}.jpg": image for stem, image in images.items()} | {"metadata.jsonl": rows}
    if kind == "caption files":
        return pairs(*images) | {f"{stem}.jpg": image for stem, image in images.items()}
    return {
        f"{stem}.tar": tarred(sample("0", image, stem, stem if kind == "tars with urls" else None))
        for stem, image in images.items()
    }


def sides(source):
    return [{item.read() for item in listed} for listed in source.splits.values()]


@pytest.mark.parametrize("limit", [None, 1])
@pytest.mark.parametrize("kind", KINDS)
def test_copies_of_validation_and_test_images_are_left_out_of_training(tmp_path, kind, limit):
    images = {"train/a": "W", "train/b": "T", "train/c": "A", "val/d": "V", "val/e": "W", "test/f": "T", "test/g": "V"}
    source = open_source(write(tmp_path, stored(kind, images)), limit=limit)
    assert sides(source) == [{b"A"}, {b"V"} if limit else {b"V", b"W"}]
    assert "left out of training: 2, such as train/a" in source.report.notes[-1]


def test_a_test_image_needs_no_caption_to_be_kept_out_of_training(tmp_path):
    source = open_source(write(tmp_path, pairs("train/a", "train/b", "val/c") | {"test/x.jpg": "train/a"}))
    assert (names(source)["train"], source.skipped) == (["train/b.jpg"], {})


@given(st.sampled_from(KINDS), st.text("ABCDE", min_size=2, max_size=12).filter(lambda text: len(set(text)) > 1))
def test_the_seeded_choice_parts_no_copies_and_loses_no_image_or_caption(tmp_path_factory, kind, contents):
    images = {str(number): image for number, image in enumerate(contents)}
    root = write(tmp_path_factory.mktemp("copies"), stored(kind, images))
    source = open_source(root)
    train, val = sides(source)
    assert not train & val and train | val == {image.encode() for image in contents}
    assert sorted(caption for listed in captions(source).values() for caption in listed) == sorted(images)
    assert names(open_source(root, limit=1)) == {split: listed[:1] for split, listed in names(source).items()}


def test_a_link_to_a_sibling_folder_does_not_leak_or_enlarge_the_held_out_share(tmp_path):
    write(tmp_path, pairs(*(f"photos/{number}" for number in range(100))))
    (tmp_path / "latest").symlink_to(tmp_path / "photos")
    source = open_source(tmp_path)
    train, val = sides(source)
    assert (len(train), len(val), len(source.splits["val"]), train & val) == (95, 5, 5, set())
    assert "left out of training: 5" in source.report.notes[0]


def test_copies_on_one_side_change_nothing(tmp_path):
    before = open_source(write(tmp_path, pairs(*"abcdefgh")))
    after = open_source(write(tmp_path, {"b.jpg": "a"}))
    assert {"a.jpg", "b.jpg"} <= set(names(before)["train"])
    assert (names(after), captions(after)) == (names(before), captions(before))


def test_sources_that_are_nothing_but_copies_are_refused(tmp_path):
    write(tmp_path, pairs("linked/train/a", "linked/train/b"))
    (tmp_path / "linked/val").symlink_to(tmp_path / "linked/train")
    with pytest.raises(UserError, match=r"every training image .* such as train/a\.jpg, a copy of val/a\.jpg"):
        open_source(tmp_path / "linked")
    with pytest.raises(UserError, match="at least two different images"):
        open_source(write(tmp_path / "same", stored("table", {"1": "A", "1 (1)": "A"})))


@pytest.mark.parametrize("zips", [(), ("train2014",), ("train2014", "val2014")])
def test_coco_keeps_its_published_splits(tmp_path, zips):
    source = open_source(write(tmp_path, pack(coco() | {"train2014/9.jpg": "image 7"}, *zips)))
    assert [len(listed) for listed in source.splits.values()] == [3, 2]
    assert source.published_splits


def test_the_scenes_share_no_image():
    train, val = sides(scene_source(512, 16))
    assert len(val) == 64 and not train & val


def test_only_files_that_could_be_copies_are_read_and_all_their_bytes_decide(tmp_path, monkeypatch):
    head = "x" * HEAD_BYTES
    contents = {"a": head + "1", "copy": head + "1", "tail": head + "2", "head": "y" + head, "size": head + "11"}
    files = {name: find_file(write(tmp_path, contents) / name) for name in contents}
    reads, read = [], Span.__call__
    monkeypatch.setattr(Span, "__call__", lambda file, count=None: reads.append((file, count)) or read(file, count))
    assert identify(files.values()).keys() == {files["a"], files["copy"]}
    assert {file for file, count in reads if count is None} == {files[name] for name in ("a", "copy", "tail")}
    assert files["size"] not in dict(reads)
