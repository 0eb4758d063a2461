"""Evidence of a declared split is applied in full or refused, and `--data.split` resolves each refusal.

Each source has the images 0 to 11, whose bytes are their indices. The images 8 to 11 are declared test images.
"""

import json

import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st

from icfg.datasets.config import DataConfig
from icfg.datasets.sources import open_source
from icfg.runtime.errors import UserError
from icfg.tools import cli, prepare

from .listings import coco, names, pairs, parquet, tarred, write, zipped

ALL, TRAIN, TEST = range(12), range(8), range(8, 12)


def make_pairs(train="images/", test="images/"):
    stems = {index: f"{test if index in TEST else train}{index}" for index in ALL}
    return {f"{stem}.jpg": str(i) for i, stem in stems.items()} | {f"{stem}.txt": "a photo" for stem in stems.values()}


def make_lines(pattern, indices):
    return "".join(pattern.format(index, index + 1) + "\n" for index in indices)


def make_rows(train, test):
    return make_lines(train, TRAIN) + make_lines(test, TEST)


def make_table(title, train, test):
    rows = make_rows("{0}.jpg,a photo," + train, "{0}.jpg,a photo," + test)
    return {f"{index}.jpg": str(index) for index in ALL} | {"metadata.csv": f"file_name,text,{title}\n{rows}"}


def make_records(train, test):
    return make_pairs() | {f"images/{i}.json": json.dumps(test if i in TEST else train) for i in ALL}


def make_shard(indices, class_names=None, has_captions=True, **columns):
    columns |= {"image": [b"%d" % i for i in indices]} | ({"text": ["a photo"] * len(indices)} if has_captions else {})
    features = {"split": {"names": class_names, "_type": "ClassLabel"}} if class_names else {}
    schema = pyarrow.table(columns).schema.with_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    return parquet(pyarrow.table(columns, schema=schema))


def open_with_split(path, split=None, **options):
    return open_source(path, split=DataConfig(split=split).parse_split(), **options)


def get_indices(items):
    return sorted(int(item.read()) for item in items)


def assert_test_images_held_out(source):
    assert get_indices(source.splits["train"] + source.splits["val"]) == list(TRAIN)
    assert get_indices(source.test_images) == list(TEST)


PAIRS = make_pairs()
CODES = [2 * (index in TEST) for index in ALL]
TEST_LIST = make_lines("{}.jpg", TEST)
CUB = {"images.txt": make_lines("{1} {0}.jpg", ALL), "train_test_split.txt": make_rows("{1} 1", "{1} 0")}
APPLIED = {
    "camel_case": make_pairs("TrainImages/", "TestImages/"),
    "compound": make_pairs("trainset/", "testset/"),
    "holdout": make_pairs("train/", "held_out/"),
    "camel_case_files": make_pairs("imgTrain", "imgTest"),
    "column_title": make_table("data_split", "train", "test"),
    "column_values": make_table("usage", "Training", "PublicTest"),
    "path_column": make_table("origin", "a/train/{0}.png", "a/test/{0}.png"),
    "nested_field": make_records({"meta": {"phase": "train"}}, {"meta": {"phase": "test"}}),
    "class_label": {"data.parquet": make_shard(ALL, ["train", "validation", "test"], split=CODES)},
    "uncaptioned_parquet": {"train.parquet": make_shard(range(10)), "test.parquet": make_shard(TEST, None, False)},
    "unmarked_parquet": {"data.parquet": make_shard(ALL), "test.parquet": make_shard(TEST, None, False)},
    "unread_zip": PAIRS | {"test.zip": zipped({f"{index}.jpg": str(index) for index in TEST})},
    "list_suffix_case": PAIRS | {"test.txt": "8.jpg\n9.JPG\n10.png\nIMAGES\\11.jpeg"},
    "list_absolute": PAIRS | {"test.lst": "# held out\n" + make_lines("/mnt/old/images/{}.jpg 3", TEST)},
    "list_in_directory": PAIRS | {"splits/test/ids.txt": make_lines("{}", TEST)},
    "list_with_header": PAIRS | {"test.csv": ",image_id,label\n" + make_lines("{1},{0},cat", TEST)},
    "list_of_ids": PAIRS | {"images.txt": CUB["images.txt"], "test_ids.txt": make_lines("{1}", TEST)},
    "list_beside_trainval": PAIRS | {"test.txt": TEST_LIST, "trainval.txt": make_lines("{0} {1}", TRAIN)},
    "list_beside_directories": make_pairs("train/", "train/") | {"test.txt": TEST_LIST},
    "json_groups": PAIRS | {"info.json": json.dumps({"train": list(TRAIN), "test": [f"{i}.jpg" for i in TEST]})},
    "json_nested_groups": PAIRS
    | {"info.json": json.dumps({"seed": 0, "x": {"train": [*TRAIN], "test": [{"id": i} for i in TEST]}})},
    "json_keys": PAIRS | {"info.json": json.dumps({f"{i}.jpg": "test" if i in TEST else "train" for i in ALL})},
    "other_table": PAIRS | {"info.tsv": "phase\timage\n" + make_rows("train\t{}.jpg", "test\t{}.jpg")},
    "spaced_keyword": make_pairs("trn/", "Held Out/"),
    "unseen": make_pairs("train/", "unseen/"),
    "sentence_values": make_table("purpose", "used for training", "held out for testing"),
    "name_with_hash": make_pairs("#", "#") | {"test.txt": make_lines("#{}.jpg", TEST)},
    "json_by_class": PAIRS | {"meta/test.json": json.dumps({"pie": ["images/8", "9"], "tart": ["10", "11"]})},
    "json_numbers": PAIRS | {"test_ids.json": json.dumps([*TEST])},
    "json_tuples": PAIRS | {"info.json": json.dumps({"test": [[f"{i}.jpg", 0] for i in TEST], "train": [*TRAIN]})},
    "json_columns": PAIRS | {"test.json": json.dumps({"label": [0, 1, 0, 1], "image": [f"{i}.jpg" for i in TEST]})},
    "json_unannotated": PAIRS
    | {"test.json": json.dumps({"annotations": [{"image_id": 8}], "images": [{"id": i} for i in TEST]})},
    "yaml_groups": PAIRS | {"info.yaml": f"train: {[*TRAIN]}\ntest: {[*TEST]}"},
    "list_on_one_line": PAIRS | {"test.txt": TEST_LIST.replace("\n", " ")},
    "list_with_class_names": PAIRS | {"images_variant_test.txt": make_lines("{} Boeing jumbo jet", TEST)},
    "list_of_renamed_directory": make_pairs("a/x", "a/x") | {"test.txt": make_lines("obj/x{}.jpg", TEST)},
    "uncaptioned_val_zip": PAIRS | {"val/a.zip": zipped({f"{index}.jpg": str(index) for index in TEST})},
    "headerless_table": PAIRS | {"groups.txt": make_rows("{}.jpg train", "{}.jpg test")},
}
# The files, the evidence that the error names, and the value of --data.split that resolves it.
REFUSED = {
    "partial_directory": (make_pairs("photos/", "TestImages/"), "'TestImages'", "test=TestImages"),
    "directory_with_subject": (make_pairs("birds/", "birds_test/"), "'birds_test'", "test=birds_test/"),
    "run_together": (make_pairs("birdtrain/", "birdtest/"), "'birdtest'", "train=/birdtrain,test=*"),
    "file_names": (make_pairs("", "test_"), "image names", "test=test_*.jpg"),
    "boolean": (make_table("is_train", "True", "False"), "column is_train", "test=is_train:False"),
    "sparse_flag": (make_table("inTestSet", "", "x"), "column inTestSet", "test=inTestSet:x"),
    "fold": (make_table("fold", "{0}", "-1"), "column fold", "test=fold:-1"),
    "numbered_set": (make_table("set", "1", "3"), "column set", "test=set:3"),
    "unknown_values": (make_table("split", "seen", "unseen"), "'unseen'", "test=split:unseen"),
    "partial_values": (make_table("group", "main", "test"), "column group", "test=group:test"),
    "json_field": (make_records({"isTest": False}, {"isTest": True}), "isTest", "test=isTest:True"),
    "integers": ({"data.parquet": make_shard(ALL, split=CODES)}, "column split", "test=split:2"),
    "cub": (PAIRS | CUB, "train_test_split.txt", "test=train_test_split.txt:0"),
    "celeba": (
        PAIRS | {"list_eval_partition.txt": make_rows("{}.jpg 0", "{}.jpg 2")},
        "list_eval_partition.txt",
        "test=list_eval_partition.txt:2",
    ),
    "unmatched_entry": (PAIRS | {"test.txt": TEST_LIST + "99.jpg"}, "'99.jpg' in test.txt", "train=*,test=test.txt"),
    "training_list_alone": (PAIRS | {"train.txt": make_lines("{}", TRAIN)}, "train.txt", "train=train.txt,test=*"),
    "foreign_ids": (make_pairs("a/", "b/") | {"info.csv": "id,split\nx,0\ny,1"}, "info.csv", "test=b"),
    "undecodable_table": (make_pairs("a/", "b/") | {"x.csv": "image,split".encode("utf-16")}, "x.csv", "test=b"),
    "usage_without_test": (make_table("usage", "train", "query"), "column usage", "test=usage:query"),
    "training_beside_other": (make_table("x", "training", "benchmark"), "column x", "test=x:benchmark"),
    "plural_directory": (make_pairs("train/", "tests/"), "'tests'", "train=train,test=tests"),
    "fold_directories": (make_pairs("fold0/", "fold1/"), "'fold1'", "train=fold0,test=fold1"),
    "hub_split_name": (
        {"train-00000-of-00001.parquet": make_shard(TRAIN), "ood-00000-of-00001.parquet": make_shard(TEST)},
        "'ood-00000",
        "test=ood-*",
    ),
    "list_of_directories": (make_pairs("a/", "b/") | {"x.json": '{"test": ["b"]}'}, "x.json", "train=a,test=b"),
    "cross_validation": (
        PAIRS | {"train1.txt": "0\n1", "test1.txt": TEST_LIST, "train2.txt": TEST_LIST, "test2.txt": "0\n1"},
        "several splits",
        "train=*,test=test1.txt",
    ),
    "flowers": (make_pairs("a/", "b/") | {"setid.mat": ""}, "setid.mat", "test=b"),
    "pickle_in_directory": (make_pairs("a/", "b/") | {"test/filenames.pickle": ""}, "filenames.pickle", "test=b"),
    "abbreviations": (make_table("mode", "tr", "te"), "column mode", "test=mode:te"),
    "query_directory": (make_pairs("train/", "query/"), "'query'", "train=train,test=query"),
    "archive_of_lists": (make_pairs("a/", "b/") | {"splits.zip": b"PK\x05\x06" + bytes(18)}, "splits.zip", "test=b"),
    "table_of_scores": (PAIRS | {"test_scores.txt": TEST_LIST}, "test_scores.txt", "test=test_scores.txt"),
    "binary_list": (make_pairs("a/", "b/") | {"test_idx.npy": ""}, "test_idx.npy", "test=b"),
    "undecodable_list": (
        make_pairs("a/", "b/") | {"test.txt": TEST_LIST.encode("utf-16")},
        "test.txt",
        "train=a,test=b",
    ),
}
UNDECLARED = {
    "label": make_table("label", "bus", "train"),
    "class_with_keyword": make_table("category", "pill", "pregnancy_test"),
    "model_name": make_pairs("sdxl/", "flux-dev/"),
    "photo_named_training": PAIRS | {"images/training.jpg": "0"},
    "preparation_log": PAIRS | {"out.txt": "such as images/0.jpg\n8 training images\nmean 0.3\nval 4\n4 val\nend\nend"},
    "set_number": make_table("set", "10179", "75192"),
    "user_name": make_records({}, {})
    | {f"images/{i}.json": json.dumps({"user": f"joe{i}" if i else "dev1"}) for i in ALL},
    "configs": PAIRS | {"eval.yaml": "steps: 5", "eval/stats.npz": ""},
    "second_caption": make_table("notes", "a training photo {0}", "a test photo {0}"),
    "status": make_table("status", "valid", "invalid"),
    "url": make_table("url", "http://example.com/a/{0}", "http://example.com/test/{0}"),
    "subset": make_table("subset", "birds", "train"),
    "constant": make_table("split", "0", "0"),
    "captions": PAIRS | {"images/0.txt": "test", "images/1.txt": "train"},
    "other_files": PAIRS | {"test.py": "", "validation_prompts.txt": "cat", "test.txt": "a cat on a mat"},
    "prepared_data": PAIRS | {"out/val-000000.index.npy": "", "out/receipts/val-000000.json": '{"plan": "a"}'},
}


@pytest.mark.parametrize("case", APPLIED)
def test_complete_evidence_is_applied(tmp_path, case):
    assert_test_images_held_out(open_with_split(write(tmp_path, APPLIED[case])))


@pytest.mark.parametrize("case", REFUSED)
def test_incomplete_evidence_needs_flag(tmp_path, case):
    files, evidence, split = REFUSED[case]
    with pytest.raises(UserError, match=f"{evidence}.*--data.split none"):
        open_with_split(write(tmp_path, files))
    assert_test_images_held_out(open_with_split(tmp_path, split))
    source = open_with_split(tmp_path, "none")
    assert get_indices(source.splits["train"] + source.splits["val"]) == list(ALL)


@pytest.mark.parametrize("case", UNDECLARED)
def test_ordinary_values_are_no_evidence(tmp_path, case):
    source = open_with_split(write(tmp_path, UNDECLARED[case]))
    assert get_indices(source.splits["train"] + source.splits["val"]) == list(ALL)


@pytest.mark.parametrize(
    ("files", "source"),
    [
        (make_table("label", "a", "b") | {"Flickr_8k.testImages.txt": TEST_LIST}, "metadata.csv"),
        (PAIRS | {"test.txt": TEST_LIST}, "images"),
        (PAIRS | {"ImageSets/Main/test.txt": make_lines("images/{}", TEST)}, "images"),
        ({"a.zip": zipped(PAIRS), "test.txt": TEST_LIST}, "a.zip"),
        ({"train.parquet": make_shard(ALL), "test.parquet": make_shard(TEST, None, False)}, "train.parquet"),
        ({"train.tar": tarred(PAIRS), "test.tar": tarred({f"{i}.jpg": str(i) for i in TEST})}, "train.tar"),
        (PAIRS | {"train.csv": "image,text\n" + make_lines("{}.jpg,a", TRAIN), "val.csv": TEST_LIST}, "train.csv"),
        (PAIRS | {"Flickr8k_text/test.txt": make_lines("/images/{}.jpg", TEST)}, "images"),
        (make_pairs("data/images/", "data/images/") | {"test.txt": TEST_LIST}, "data/images"),
        ({"train.parquet": make_shard(ALL), "validation.parquet": make_shard(TEST)}, "train.parquet"),
        (make_pairs("train/", "train/") | {f"test/x{i}.jpg": str(i) for i in TEST}, "train"),
    ],
    ids=range(11),
)
def test_evidence_beside_source_is_applied(tmp_path, files, source):
    assert_test_images_held_out(open_with_split(write(tmp_path, files) / source))


def test_list_of_sibling_directory_is_ignored(tmp_path):
    write(tmp_path, make_pairs("train/", "test/") | {"test.txt": "0.jpg\ntest/1.jpg", "val.txt": "other.jpg"})
    source = open_with_split(tmp_path / "train")
    assert get_indices(source.splits["train"] + source.splits["val"]) == list(TRAIN)


def test_list_of_sibling_with_equal_file_names_is_ignored(tmp_path):
    write(tmp_path, make_pairs("a/x", "a/x") | make_pairs("b/x", "b/x") | {"test.txt": "b/x8.jpg\nb/x9.jpg"})
    source = open_with_split(tmp_path / "a")
    assert get_indices(source.splits["train"] + source.splits["val"]) == list(ALL)


@pytest.mark.parametrize(
    ("image_directory", "text_directory", "is_related"),
    [
        ("cat_images", "dog_images", False),
        ("cats/images", "dogs/captions", False),
        ("cats/train", "dogs/train", False),
        ("pickup", "captain", False),
        ("pokemon", "blip_captions", True),
        ("jpg", "text_c10/class_1", True),
        ("images/birds", "text/birds", True),
    ],
)
def test_captions_of_another_class_are_refused(tmp_path, image_directory, text_directory, is_related):
    files = {f"{image_directory}/{i}.jpg": str(i) for i in ALL} | {f"{text_directory}/{i}.txt": "a photo" for i in ALL}
    if is_related:
        assert len(open_with_split(write(tmp_path, files)).splits["train"]) == 10
    else:
        with pytest.raises(UserError, match="is in an unrelated directory"):
            open_with_split(write(tmp_path, files))


def test_ambiguous_entry_is_refused(tmp_path):
    write(tmp_path, pairs("cats/1", "dogs/1", "dogs/2") | {"test.txt": "1.jpg"})
    with pytest.raises(UserError, match=r"no single image matches '1\.jpg' in test\.txt"):
        open_with_split(tmp_path)


def test_flag_without_train_term_keeps_other_evidence(tmp_path):
    write(tmp_path, make_pairs("train/", "test/") | {"info.csv": "image,fold\n" + make_lines("{0}.jpg,{0}", TRAIN)})
    with pytest.raises(UserError, match=r"test/10\.jpg would be trained on"):
        open_with_split(tmp_path, "val=fold:0")
    source = open_with_split(tmp_path, "val=fold:0, val=fold:1, test=test")
    assert_test_images_held_out(source)
    assert get_indices(source.splits["val"]) == [0, 1]


@pytest.mark.parametrize(
    ("split", "message"),
    [
        ("test=tests", "'tests' matches no path"),
        ("test=fold:9", "'fold:9' matches no path"),
        ("test=ids.txt", "'99' in ids.txt"),
        ("train=a,test=b/8.jpg", "gives no split to b/10.jpg"),
        ("fold", "must be none, or terms"),
        ("test=", "must be none, or terms"),
    ],
)
def test_invalid_flag_is_refused(tmp_path, split, message):
    with pytest.raises(UserError, match=message):
        open_with_split(write(tmp_path, make_pairs("a/", "b/") | {"ids.txt": "8\n99"}), split)


@pytest.mark.parametrize("directory", ["test/", "images/val2017/"])
def test_held_out_source_is_not_trained_on(tmp_path, directory):
    source = open_with_split(write(tmp_path, make_pairs(directory, directory)))
    assert (source.splits["train"], get_indices(source.splits["val"])) == ([], list(ALL))
    assert len(open_with_split(tmp_path, "none").splits["train"]) == 10


def test_limit_moves_validation_images_to_test_images(tmp_path):
    source = open_with_split(write(tmp_path, make_pairs("train/", "val/")), limit=1)
    assert get_indices(source.splits["val"] + source.test_images) == list(TEST) and len(source.test_images) == 3


@pytest.mark.parametrize("is_parquet", [True, False])
@pytest.mark.parametrize("second", ["b", "a/b"])
def test_card_subsets_with_data_dir_stay_apart(tmp_path, is_parquet, second):
    first = {"data_dir": "a"} if second == "b" else {"data_files": "a/*" if is_parquet else "a/*.*"}
    header = json.dumps({"configs": [{"config_name": "one", **first}, {"config_name": "two", "data_dir": second}]})
    shards = {"a/0.parquet": make_shard(TRAIN), f"{second}/0.parquet": make_shard(TEST)}
    write(tmp_path, (shards if is_parquet else make_pairs("a/", f"{second}/")) | {"README.md": f"---\n{header}\n---"})
    with pytest.raises(UserError, match="'one', 'two'; choose one"):
        open_with_split(tmp_path)
    for subset, expected in (("one", TRAIN), ("two", TEST)):
        source = open_with_split(tmp_path, subset=subset)
        assert get_indices(source.splits["train"] + source.splits["val"]) == list(expected)


@given(st.lists(st.sampled_from(["{}.jpg", "{}.JPG", "{}", "./images/{}.png", "img{}", "{}_a.jpg"]), min_size=4))
def test_listed_image_is_never_trained_on(tmp_path_factory, spellings):
    lines = [spelling.format(index) for spelling, index in zip(spellings, TEST, strict=False)]
    root = write(tmp_path_factory.mktemp("lists"), PAIRS | {"test.txt": "\n".join(lines)})
    if any(line.startswith("img") or "_a" in line for line in lines):
        with pytest.raises(UserError, match="no single image matches"):
            open_with_split(root)
    else:
        assert_test_images_held_out(open_with_split(root))


@pytest.mark.parametrize("value", ["none", "val=fold:3,test=*"])
def test_flag_parses_as_typed(value):
    assert cli.Parser("prepare", "", ("data",)).read(["--data.split", value])[1] == {"data": {"split": value}}


def test_flag_is_refused_for_coco(tmp_path):
    source = write(tmp_path / "coco", coco())
    assert names(open_source(source))["val"]
    with pytest.raises(UserError, match="this source has fixed splits"):
        prepare.main(["--config", "smoke", "--source", str(source), "--out", str(tmp_path), "--data.split", "none"])
