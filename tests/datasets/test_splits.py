"""The splits that a source declares, the names that only look like splits, and the doubts that are refused."""

import hashlib
import json
import subprocess
import sys

import pytest

from icfg.datasets.sources import open_source
from icfg.runtime.errors import UserError

from .listings import items, names, pairs, tarred, write

# Where the training, validation and test images lie. Hugging Face's datasets divides each of these the same way.
PLACES = [
    ("train/", "dev/", "testing/"),
    ("training/", "valid/", "eval/"),
    ("images/train/", "images/validation/", "images/evaluation/"),
    ("train2017/", "val2017/", "test2017/"),
    ("cats_train/x/", "cats val/x/", "cats.test-1/x/"),
    ("a/train/", "b/c/val/", "test/"),
    ("train_", "val_", "test_"),
    ("photos/cat-train-", "photos/dog-dev-", "photos/cow-test-"),
]
# Hugging Face's datasets finds nothing in these, or puts an image into two splits.
NESTED = [
    ("Train/", "VAL/", "Test/"),
    ("training/train/", "training/val/", "training/test/"),
    ("train_test_split/train/", "train_test_split/val/", "train_test_split/test/"),
    ("train/test tube/", "val/train/", "test/train/"),
    ("train/", "train/val/", "train/test/"),
    ("train/test_", "val/train_", "test/val_"),
]


def divided(root, train, val, test):
    return write(root, pairs(f"{train}1", f"{train}2", f"{val}3", f"{test}4"))


def read(source):
    return {split: [item.read().decode() for item in listed] for split, listed in source.splits.items()}


def table(suffix, splits, folders=None):
    """Images 0.jpg, 1.jpg and so on, each holding its number, with a table that gives them these splits."""
    files = [f"{folder}{number}.jpg" for number, folder in enumerate(folders or [""] * len(splits))]
    rows = list(zip(files, splits, strict=True))
    if suffix == "csv":
        text = "file_name, Split ,text\n" + "".join(f"{name},{split},text\n" for name, split in rows)
    else:
        text = "\n".join(json.dumps({"file_name": name, "text": "text", "split": split}) for name, split in rows)
    return {name: str(number) for number, name in enumerate(files)} | {f"metadata.{suffix}": text}


@pytest.mark.parametrize(("train", "val", "test"), PLACES + NESTED)
def test_names_give_the_splits_and_test_images_are_counted(tmp_path, train, val, test):
    source = open_source(divided(tmp_path, train, val, test))
    assert names(source) == {"train": [f"{train}1.jpg", f"{train}2.jpg"], "val": [f"{val}3.jpg"]}
    assert source.report.notes == [f"test images left out: 1, such as {test}4.jpg"]
    assert "names (" in source.report.split_origin and source.report.warnings == []


HUGGING_FACE = """
import json, sys
try:
    from datasets.data_files import DataFilesDict, get_data_patterns
except ImportError:
    sys.exit(3)
found = [DataFilesDict.from_patterns(get_data_patterns(root), root, [".jpg"]) for root in sys.argv[1:]]
print(json.dumps([{str(split): files for split, files in splits.items()} for splits in found]))
"""


def test_hugging_face_finds_the_same_splits(tmp_path):
    """It runs apart from the checkout, where `datasets` would be our own folder."""
    roots = [divided(tmp_path / str(number), *places) for number, places in enumerate(PLACES)]
    result = subprocess.run([sys.executable, "-c", HUGGING_FACE, *roots], cwd=tmp_path, capture_output=True, text=True)
    if result.returncode == 3:
        pytest.skip("Hugging Face's datasets is not installed")
    assert result.returncode == 0, result.stderr
    for root, theirs in zip(roots, json.loads(result.stdout), strict=True):
        ours = [[str(root / name) for name in listed] for listed in names(open_source(root)).values()]
        assert ours == [sorted(set(theirs[split])) for split in ("train", "validation")]


def test_each_class_may_have_its_own_splits_even_the_trains(tmp_path):
    stems = [f"{subject}/{split}/1" for subject in ("bus", "test tube", "train") for split in ("train", "val")]
    assert read(open_source(write(tmp_path, pairs(*stems)))) == {"train": stems[::2], "val": stems[1::2]}


@pytest.mark.parametrize("pattern", ["balls-{}-0000.tar", "data/{}-00000-of-00001.tar", "{}/0.tar", "train/{}.tar"])
def test_shard_names_give_the_splits(tmp_path, pattern):
    shards = {pattern.format(split): tarred(pairs(split[::-1])) for split in ("train", "validation", "test")}
    assert read(open_source(write(tmp_path, shards))) == {"train": ["niart"], "val": ["noitadilav"]}


def test_folders_inside_a_shard_give_the_splits(tmp_path):
    write(tmp_path, {"all.tar": tarred(pairs("train/a", "val/b", "test/c"))})
    assert read(open_source(tmp_path / "all.tar")) == {"train": ["train/a"], "val": ["val/b"]}


@pytest.mark.parametrize("pattern", ["{}.csv", "metadata_{}.csv", "{}-metadata.CSV"])
def test_table_names_give_the_splits(tmp_path, pattern):
    for image, split in zip("abc", ("train", "dev", "test"), strict=True):
        write(tmp_path, {pattern.format(split): f"file_name,text\nx/{image}.jpg,text", f"x/{image}.jpg": image})
    assert read(open_source(tmp_path)) == {"train": ["a"], "val": ["b"]}


def test_a_column_may_divide_train_csv_but_takes_nothing_out_of_test_csv(tmp_path):
    header = "file_name,text,split\n"
    tables = {"train.csv": f"{header}a.jpg,x,train\nb.jpg,x,val", "test.csv": f"{header}c.jpg,x,train"}
    write(tmp_path, tables | {f"{image}.jpg": image for image in "abc"})
    assert read(open_source(tmp_path)) == {"train": ["a"], "val": ["b"]}


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
@pytest.mark.parametrize("given", ["folder", "table"])
def test_a_split_column_gives_the_splits(tmp_path, suffix, given):
    write(tmp_path, table(suffix, ["Validation", "train", "test", " train ", "dev"]))
    source = open_source(tmp_path if given == "folder" else tmp_path / f"metadata.{suffix}")
    assert read(source) == {"train": ["1", "3"], "val": ["0", "4"]}
    assert source.report.notes == ["test images left out: 1, such as 2.jpg"]


@pytest.mark.parametrize("form", ["tar", "files"])
def test_a_split_field_gives_the_splits(tmp_path, form):
    splits = {"a": "val", "b": "train", "c": "test"}
    files = pairs(*splits) | {f"{stem}.json": json.dumps({"split": split}) for stem, split in splits.items()}
    source = open_source(write(tmp_path, {"0.tar": tarred(files)} if form == "tar" else files))
    assert read(source) == {"train": ["b"], "val": ["a"]}


@pytest.mark.parametrize(
    ("splits", "folders"),
    [
        (["train", "val", ""], ["train/", "train/", "test/"]),
        (["", "val", ""], ["train/", "val/", "test/"]),
        (["train", "train", "train"], ["train/", "val/", "test/"]),
        (["train", "val", "test"], ["bus/", "train/", "train/"]),
    ],
)
def test_a_column_and_folders_work_together(tmp_path, splits, folders):
    assert read(open_source(write(tmp_path, table("csv", splits, folders)))) == {"train": ["0"], "val": ["1"]}


def test_an_image_listed_in_two_splits_is_not_trained_on(tmp_path):
    files = table("csv", ["train", "train", "train", "val"])
    files["metadata.csv"] += "0.jpg,val,more\n1.jpg,test,more\n"
    source = open_source(write(tmp_path, files))
    assert read(source) == {"train": ["2"], "val": ["0", "3"]}
    assert "listed in several splits, so not trained on: 2, such as 0.jpg" in source.report.notes


def test_without_a_validation_split_one_is_held_out_from_the_training_images(tmp_path):
    source = open_source(write(tmp_path, table("jsonl", ["train", "test", "train"])))
    assert [item.name for item in items(source)] == ["0.jpg", "2.jpg"]
    assert source.report.split_origin.startswith("a seeded choice from the training images")


@pytest.mark.parametrize(
    "stems",
    [
        ["train_01", "train_02", "bus_01", "car_01"],
        ["train_01", "train_02", "train_03", "train_04"],
        ["train/1", "train/2", "bus/1", "car/1"],
        ["latest/1", "contest/1", "medieval/1", "trainers/1"],
        ["images/train/1", "images/train/2", "images/train/3", "images/train/4"],
        ["test tube", "train_01", "cat", "dog"],
        ["test", "train", "cat", "dog"],
        ["train/1", "test tube/1", "bus/1", "car/1"],
        ["train/1", "test_tube/1", "bus/1", "car/1"],
    ],
)
def test_names_that_only_look_like_splits_change_nothing(tmp_path, stems):
    source = open_source(write(tmp_path, pairs(*stems)))
    ranked = sorted((f"{stem}.jpg" for stem in stems), key=lambda n: hashlib.sha256(f"icfg-0{n}".encode()).digest())
    assert names(source) == {"train": sorted(ranked[2:]), "val": sorted(ranked[:2])}
    assert source.report.split_origin == "a seeded choice from all images"


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (pairs("images/train/a", "images/val/b", "c"), r"'val'.* images/val/b\.jpg would be trained on"),
        (pairs("train/a", "test/b", "more/c"), r"'test'.* test/b\.jpg would be trained on"),
        (pairs("images/a", "val_images/b"), "'val_images'"),
        (pairs("cats_train/a", "cats_test/b", "more/c"), "'cats_test'"),
        (pairs("train_1", "train_2", "val_1", "cover"), r"val_1\.jpg would be trained on"),
        (pairs("train_val/a", "test/b"), "'test', 'train_val'"),
        ({"0.tar": tarred(pairs("a")), "cats-val-0.tar": tarred(pairs("b"))}, r"'cats-val-0\.tar'"),
        (table("csv", ["train", "val", "restval"]), "column Split .*'restval'"),
        (table("csv", ["train", "val", ""]), r"no split to 2\.jpg"),
        (table("jsonl", ["val", None, None]), r"no split to 1\.jpg"),
        (table("csv", ["val", "train"], ["train/", "val/"]), r"val/1\.jpg would be trained on"),
    ],
)
def test_doubtful_and_contradictory_layouts_are_refused(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        open_source(write(tmp_path, files))


@pytest.mark.parametrize(("limit", "recorded"), [(None, None), (2, 2), (3, None), (4, None)])
def test_a_limit_is_recorded_only_if_it_cuts(tmp_path, limit, recorded):
    write(tmp_path, pairs("train/a", "train/b", "train/c", "val/d") | {"train/uncaptioned.jpg": "x"})
    assert open_source(tmp_path, limit=limit).limit == recorded


@pytest.mark.parametrize(
    "places",
    [
        ("training/train/", "training/val/", "testing/"),
        ("train/train_", "train/val_", "test/"),
        ("train/bus/", "train/val/", "test/"),
        ("train/train/", "val/", "train/test/"),
    ],
)
def test_splits_inside_the_training_folder_are_honoured_too(tmp_path, places):
    train, val, _ = places
    assert read(open_source(divided(tmp_path, *places))) == {"train": [f"{train}1", f"{train}2"], "val": [f"{val}3"]}


def test_a_split_column_that_names_only_the_training_rows_is_refused(tmp_path):
    rows = "file_name,text,split\n1.jpg,a,train\n2.jpg,b,train\n3.jpg,c,\n"
    write(tmp_path, {"metadata.csv": rows} | {f"{number}.jpg": str(number) for number in (1, 2, 3)})
    with pytest.raises(UserError, match=r"no split to 3\.jpg"):
        open_source(tmp_path)


CARD = """---
configs:
- config_name: default
  data_files:
  - split: train
    path: a/**
  - split: validation
    path: ["b/*"]
  - split: test
    path: c/4.*
---
# Cats
"""


@pytest.mark.parametrize("card", [CARD, "\ufeff" + CARD.replace("\n", "\r\n")], ids=["plain", "from Windows"])
def test_a_dataset_card_declares_splits(tmp_path, card):
    write(divided(tmp_path, "a/x/", "b/", "c/"), {"README.md": card})
    assert read(open_source(tmp_path)) == {"train": ["a/x/1", "a/x/2"], "val": ["b/3"]}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [("c/4.*", "d/*", r"no split to c/4"), ("c/4.*", "../*", "leaves the folder"), ("path: a", "pth: a", "`path`")],
)
def test_a_dataset_card_that_leaves_a_doubt_is_refused(tmp_path, old, new, message):
    write(divided(tmp_path, "a/", "b/", "c/"), {"README.md": CARD.replace(old, new)})
    with pytest.raises(UserError, match=message):
        open_source(tmp_path)
