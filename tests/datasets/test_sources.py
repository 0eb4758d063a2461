"""Listing decodes nothing, so each stand-in image here is a few telling bytes."""

import csv
import io
import json
import os
import unicodedata
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from icfg.datasets.sources import open_source, splits
from icfg.runtime.errors import UserError

from .listings import captions, coco, contents, items, names, pack, pairs, sample, tarred, write, zipped

quick = settings(derandomize=True, deadline=None, max_examples=30)


# COCO


COCO_LAYOUTS = {
    "folders": coco(),
    "images folder": {name if "json" in name else f"images/{name}": content for name, content in coco().items()},
    "a folder for each zip": {
        f"{'annotations_trainval2014' if 'json' in name else name.split('/')[0]}/{name}": content
        for name, content in coco().items()
    },
    "zips": pack(coco(), "annotations", "train2014", "val2014"),
    "mixed": pack(coco(), "train2014"),
    "half unpacked": pack(coco(), "train2014") | {"train2014/9.jpg": "image 9"},
    "unneeded broken zips": coco() | {"train2014.zip": "PK", "annotations_trainval2014.zip": "PK"},
}


@pytest.mark.parametrize("layout", COCO_LAYOUTS)
def test_every_coco_layout_gives_the_same_items_by_image_id(tmp_path, layout):
    source = open_source(write(tmp_path, COCO_LAYOUTS[layout]))
    assert contents(source) == {
        split: [(f"{split}2014/{i}.jpg", ("Z z", "A", "A"), len(f"image {i}"), b"image %d" % i) for i in ids]
        for split, ids in (("train", (9, 10, 200)), ("val", (3, 7)))
    }
    assert source.skipped == {}


def test_two_coco_years_need_a_choice_that_does_not_overlap(tmp_path):
    write(tmp_path, coco() | coco(2017, train=(9, 10, 200, 7), val=(3,)))
    with pytest.raises(UserError, match=r"--data.coco_splits '\[train2014,val2014\]' or .*train2017,val2017"):
        open_source(tmp_path)
    with pytest.raises(UserError, match="train2017 and val2014 share 1 image ids, such as 7"):
        open_source(tmp_path, coco_splits=("train2017", "val2014"))
    with pytest.raises(UserError, match=r"lacks annotations/captions_val2015\.json"):
        open_source(tmp_path, coco_splits=("train2014", "val2015"))
    assert names(open_source(tmp_path, coco_splits=("train2017", "val2017")))["val"] == ["val2017/3.jpg"]


@pytest.mark.parametrize("absent", ["train2014/", "train2014"], ids=["images", "images and captions"])
def test_coco_without_its_training_images_is_a_source_of_validation_images(tmp_path, absent):
    write(tmp_path, {name: content for name, content in coco().items() if absent not in name})
    assert names(open_source(tmp_path)) == {"train": [], "val": ["val2014/3.jpg", "val2014/7.jpg"]}
    with pytest.raises(UserError, match="lacks annotations/captions_trian2014"):
        open_source(tmp_path, coco_splits=("trian2014", "val2014"))


@pytest.mark.parametrize("others", [(), ("test/c",)])
def test_a_validation_folder_needs_no_training_folder(tmp_path, others):
    source = open_source(write(tmp_path, pairs("val/a", "val/b", *others)))
    assert names(source) == {"train": [], "val": ["val/a.jpg", "val/b.jpg"]}


def test_a_limit_works_on_a_partly_downloaded_coco(tmp_path):
    write(tmp_path, coco(train=range(10, 20)))
    for i in (11, *range(13, 20)):
        (tmp_path / f"train2014/{i}.jpg").unlink()
    source = open_source(tmp_path, limit=2)
    assert names(source)["train"] == ["train2014/10.jpg", "train2014/12.jpg"]
    assert source.skipped == {"train2014/11.jpg": "the image file is missing"}
    assert len(open_source(tmp_path).skipped) == 8


def test_coco_records_without_a_partner_are_skipped(tmp_path):
    document = {
        "images": [{"id": 3, "file_name": "3.jpg"}, {"id": 7, "file_name": "7.jpg"}],
        "annotations": [{"image_id": 3, "caption": "A"}, {"image_id": 8, "caption": "B"}],
    }
    source = open_source(write(tmp_path, coco() | {"annotations/captions_val2014.json": json.dumps(document)}))
    assert list(source.skipped) == ["val2014/7.jpg", "val2014/image id 8"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"images": [],\n"annotations": [', r"captions_val2014\.json, line 2, column 17 is not valid JSON"),
        ("[" * 100_000, "nests too deeply"),
        ("[]", 'no "annotations" list'),
        ('{"annotations": [{"image_id": 1, "bbox": []}]}', r'annotations\[0\] needs .* a string "caption"'),
        ('{"annotations": [], "images": [{"id": 1, "file_name": "../x.jpg"}]}', "leaves the folder"),
        ('{"annotations": [], "images": [{"id": 1, "file_name": "a"}, {"id": 1, "file_name": "b"}]}', "second file"),
        ('{"annotations": [], "images": [{"id": 1, "file_name": "a"}, {"id": 2, "file_name": "a"}]}', "two image ids"),
    ],
    ids=range(7),
)
def test_malformed_coco_annotations_are_named(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        open_source(write(tmp_path, coco() | {"annotations/captions_val2014.json": text}))


def test_missing_and_half_downloaded_coco_images_are_named(tmp_path):
    write(tmp_path, pack(coco(), "val2014"))
    os.truncate(tmp_path / "val2014.zip", 100)
    with pytest.raises(UserError, match=r"val2014\.zip is not a whole zip file"):
        open_source(tmp_path)
    (tmp_path / "val2014.zip").unlink()
    with pytest.raises(UserError, match=r"no val2014/, images/val2014/ or val2014\.zip"):
        open_source(tmp_path)


def test_a_damaged_zip_member_fails_alone(tmp_path):
    archive = zipped({"val2014/3.jpg": "image 3", "val2014/7.jpg": "image 7"}, zipfile.ZIP_STORED)
    write(tmp_path, pack(coco(), "val2014") | {"val2014.zip": archive.replace(b"image 3", b"IMAGE 3")})
    damaged, whole = open_source(tmp_path).splits["val"]
    with pytest.raises(UserError, match="CRC"):
        damaged.read()
    assert whole.read() == b"image 7"


def test_threads_read_one_zip_together(tmp_path):
    train = open_source(write(tmp_path, pack(coco(train=range(10, 410)), "train2014"))).splits["train"]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda item: item.read(), train)) == [b"image %d" % i for i in range(10, 410)]


# Captions in .txt files


def test_each_line_of_a_txt_file_is_a_caption(tmp_path):
    files = {"a b.v2.JPG": "", "a b.v2.TXT": "\ufeffone\r\n\r\n two  words \rone", "x/y/c.png": "", "x/y/c.txt": "é"}
    hidden = pairs("._a", ".cache/b", "__MACOSX/c") | {"notes.md": ""}
    source = open_source(write(tmp_path, files | hidden))
    assert captions(source) == {"a b.v2.JPG": ("one", "two words", "one"), "x/y/c.png": ("é",)}
    assert source.skipped == {}


@pytest.mark.parametrize(
    ("files", "name", "reason"),
    [
        ({"x.jpg": ""}, "x.jpg", "no caption"),
        ({"x.jpg": "", "x.txt": " \n"}, "x.jpg", "no caption"),
        ({"x.txt": "text"}, "x.txt", "no image"),
        ({"x.jpg": "", "x.txt": "é".encode("cp1252")}, "x.jpg", "x.txt is not UTF-8"),
        ({"x.jpg": "", "x.txt": "a" * 10_001}, "x.jpg", "the limit is 10,000"),
        ({"x.jpg": "", "x.txt": "a\n" * 2**20}, "x.jpg", "the limit is 1 MiB"),
        ({"x.jpg": "", "x.png": "", "x.txt": "text"}, "x.png", "share one caption file"),
        ({"x.jpg": "", "x.txt": "text", "x.json": "{"}, "x.jpg", "x.json, line 1"),
    ],
)
def test_bad_pairs_are_skipped_with_a_reason(tmp_path, files, name, reason):
    source = open_source(write(tmp_path, pairs("a", "b") | files))
    assert list(captions(source)) == ["a.jpg", "b.jpg"]
    assert reason in source.skipped[name]


def test_an_oversized_image_is_skipped(tmp_path):
    os.truncate(write(tmp_path, pairs("a", "b", "c")) / "c.jpg", 2**28 + 1)
    assert "the limit is 256 MiB" in open_source(tmp_path).skipped["c.jpg"]


def test_symbolic_links_are_followed_but_not_in_circles(tmp_path):
    write(tmp_path, pairs("source/a", "elsewhere/b") | {"source/broken.txt": "text"})
    (tmp_path / "source/more").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "source/again").symlink_to(tmp_path / "source")
    (tmp_path / "source/broken.jpg").symlink_to(tmp_path / "nowhere")
    source = open_source(tmp_path / "source")
    assert list(captions(source)) == ["a.jpg", "more/b.jpg"]
    assert source.skipped == {"broken.jpg": "the image file is missing"}


# Tables

IMAGES = {"a.jpg": "A", "x/café.jpg": "B"}
TABLES = {
    "plain.csv": 'file_name,text\na.jpg,"one, two"\nx/café.jpg,é\na.jpg,three',
    "excel.csv": "\ufeffsep=;\r\nMy set;\r\n;\r\n File Name ;CAPTION\r\n"
    'a.jpg;"one,\r\ntwo"\r\n;\r\nx\\café.jpg;é\r\n\r\na.jpg;three\r\n',
    "tabs.csv": "id\tprompt\tfile_name\n1\tone, two\t./a.jpg\n2\tthree\ta.jpg\n3\te\u0301\tx/cafe\u0301.jpg\n",
    "spare cells.csv": 'file_name, text,,\na.jpg, "one, two",,\nfile_name,text,,\nx/café.jpg,é\na.jpg,three,\n',
    "lists.jsonl": '{"file_name": "x/café.jpg", "captions": ["é"]}\r\n\r\n'
    '{"Captions": ["one,\u2028two", "", "three"], "file_name": "a.jpg"}',
    "rows.jsonl": '\ufeff{"file_name": "a.jpg", "text": "one, two"}\n{"file_name": "x/café.jpg", "text": "é"}\n'
    '{"file_name": "a.jpg", "text": null}\n{"file_name": "a.jpg"}\n{"file_name": "a.jpg", "text": "three"}\n',
}


@pytest.mark.parametrize("form", ["NFC", "NFD"])
@pytest.mark.parametrize("table", TABLES)
def test_tables_as_people_save_them(tmp_path, table, form):
    images = {unicodedata.normalize(form, name): content for name, content in IMAGES.items()}
    source = open_source(write(tmp_path, images | {f"metadata.{table.split('.')[1]}": TABLES[table]}))
    assert [(item.name, item.captions, item.read()) for item in items(source)] == [
        ("a.jpg", ("one, two", "three"), b"A"),
        ("x/café.jpg", ("é",), b"B"),
    ]
    assert source.skipped == {}


@pytest.mark.parametrize(
    ("suffix", "text", "message"),
    [
        ("csv", "file_name,text\na.jpg,one, two", "line 2 does not match the header"),
        ("csv", "file_name,text,,\na.jpg,one, two,", "line 2 does not match the header"),
        ("csv", "file_name,text,notes\na.jpg,one, two,", "line 2 does not match the header"),
        ("csv", "file_name,text,notes\na.jpg,one, two\nb.jpg,three", "line 3 does not match the header"),
        ("csv", 'Title\nfile_name,text\na.jpg,"one\nb.jpg,two', "line 3 is not valid CSV"),
        ("csv", "file_name,text\na.jpg,\"['it's', 'two']\"", "line 2 holds a list whose quotes"),
        ("csv", "file_name,text,Prompt\na.jpg,one,two", "has both text and Prompt"),
        ("csv", "file_name,label\na.jpg,one", "no column named text .* 'file_name', 'label'; .* --data.caption_column"),
        ("csv", "a.jpg,one", "add a header row"),
        ("csv", "file_name,text\n,one", "line 2 has no file name"),
        ("csv", "file_name,text\na.jpg,one".encode("utf-16"), "not UTF-8"),
        *[
            ("csv", f"file_name,text\n{name},one", "line 2: .* leaves")
            for name in ("/a", "x/../../a", "..\\a", "C:\\a")
        ],
        ("jsonl", '{"file_name": "a.jpg", "text": "one"}\n\n{"file_name"', "line 3, column 13 is not valid JSON"),
        ("jsonl", "[1]\n[2]", "line 1 is not a JSON object"),
        ("jsonl", '{"file_name": "a.jpg", "text": [1]}', "1: .* list of strings"),
        ("jsonl", '{"file_name": "a.jpg", "text": "one", "caption": "two"}', "has both text and caption"),
        ("jsonl", '{"file_name": "a.jpg", "label": "one"}', "no column named text"),
    ],
)
def test_malformed_or_ambiguous_tables_are_named(tmp_path, suffix, text, message):
    with pytest.raises(UserError, match=rf"metadata\.{suffix}.*{message}"):
        open_source(write(tmp_path, IMAGES | {f"metadata.{suffix}": text}))


def test_bad_rows_and_unlisted_images_are_skipped(tmp_path):
    rows = '{"file_name": "gone.jpg", "text": "x"}\n{"file_name": "half.jpg", "text": "\\ud83d"}'
    files = IMAGES | {"metadata.jsonl": TABLES["rows.jsonl"] + rows, "unlisted.png": "", "half.jpg": ""}
    assert open_source(write(tmp_path, files)).skipped == {
        "gone.jpg": "the image file is missing",
        "half.jpg": "a caption holds control characters, or bytes that are not UTF-8",
        "unlisted.png": "no row of the table lists the image",
    }


def test_a_table_given_as_the_source_settles_an_ambiguous_folder(tmp_path):
    files = {"metadata.csv": TABLES["plain.csv"], "metadata.jsonl": TABLES["rows.jsonl"], "unlisted.png": ""}
    with pytest.raises(UserError, match=r"both .*metadata\.csv and .*metadata\.jsonl"):
        open_source(write(tmp_path, IMAGES | files))
    source = open_source(tmp_path / "metadata.csv")
    assert (list(captions(source)), source.skipped) == (list(IMAGES), {})


@quick
@given(
    st.lists(st.text("ab ,;\t|\"'\n\r", max_size=12).map(lambda text: text + "z"), min_size=2, max_size=4),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_a_csv_writer_writes_is_read_back(tmp_path_factory, texts, separator, quoting):
    assume(separator != "\t" or not any("\t" in text and {*text} & {*"\r\n"} for text in texts))  # As a stray quote.
    rows, table = {f"{number}.jpg": text for number, text in enumerate(texts)}, io.StringIO()
    csv.writer(table, delimiter=separator, quoting=quoting).writerows([("file_name", "text"), *rows.items()])
    root = write(tmp_path_factory.mktemp("csv"), {name: name for name in rows} | {"metadata.csv": table.getvalue()})
    assert captions(open_source(root)) == {name: (" ".join(text.split()),) for name, text in rows.items()}


# img2dataset


@pytest.mark.parametrize(("form", "urls"), [("tars", "uvu"), ("tars", [None] * 3), ("files", "uvu")])
def test_repeats_of_an_image_are_grouped_across_shards(tmp_path, form, urls):
    shards = {
        "00000": sample("01", "B", "other", urls[1]) | sample("00", "A", "one\nline", urls[0]),
        "00001": sample("10", "A", "two", urls[2]),
    }
    for shard, files in shards.items():
        write(tmp_path / shard, files) if form == "files" else write(tmp_path, {f"{shard}.tar": tarred(files)})
    source = open_source(write(tmp_path, {"00000.parquet": "", "00000_stats.json": "{}"}))
    first = "00000" if form == "files" else "00000.tar"
    assert [(item.name, item.captions, item.read()) for item in items(source)] == [
        (f"{first}/00.jpg", ("one line", "two"), b"A"),
        (f"{first}/01.jpg", ("other",), b"B"),
    ]
    assert source.skipped == {}


@pytest.mark.parametrize("form", ["tar", "files"])
def test_different_images_that_share_a_url_stay_different(tmp_path, form):
    files = {}
    for key, image in enumerate("ABCA"):
        files |= sample(key, image, f"caption {key}", "one url")
    source = open_source(write(tmp_path, {"0.tar": tarred(files)} if form == "tar" else files))
    assert {item.read(): item.captions for item in items(source)} == {
        b"A": ("caption 0", "caption 3"),
        b"B": ("caption 1",),
        b"C": ("caption 2",),
    }
    assert source.report.notes == ["repeats merged into their first copy, which keeps all the captions: 1"]


def test_one_tar_is_a_source(tmp_path):
    files = pairs("./a.1", "./a.2", "./._a.1") | {"c.webp": "C", "a.1.pkl": "never read"}
    source = open_source(write(tmp_path, {"set.tar": tarred(files)}) / "set.tar")
    assert captions(source) == {"set.tar/a.1.jpg": ("./a.1",), "set.tar/a.2.jpg": ("./a.2",)}
    assert source.skipped == {"set.tar/c.webp": "the image has no caption"}


@pytest.mark.parametrize("size", [0, 100, 512, 513, 4096, 4200, 6144])
def test_a_truncated_tar_is_named_wherever_it_is_cut(tmp_path, size):
    write(tmp_path, {"0.tar": tarred(pairs("a", "b")), "1.tar": tarred(pairs("c", "d", "e"))[:size]})
    with pytest.raises(UserError, match=r"1\.tar is truncated"):
        open_source(tmp_path)


def test_a_tar_cut_after_listing_fails_on_reading(tmp_path):
    source = open_source(write(tmp_path, {"0.tar": tarred(pairs("a", "b"))}))
    os.truncate(tmp_path / "0.tar", 1024)
    with pytest.raises(UserError, match="shorter"):
        items(source)[1].read()


# Splits


@pytest.mark.parametrize(("count", "held_out"), [(2, 1), (3, 1), (4, 2), (59, 2), (200, 10)])
def test_a_twentieth_is_held_out(tmp_path, count, held_out):
    source = open_source(write(tmp_path, pairs(*map(str, range(count)))))
    assert len(source.splits["val"]) == held_out
    assert list(captions(source)) == sorted(f"{number}.jpg" for number in range(count))
    assert all(listed == sorted(listed) for listed in names(source).values())


def test_the_held_out_split_has_a_ceiling(tmp_path, monkeypatch):
    monkeypatch.setattr(splits, "MAX_HELD_OUT", 2)
    assert len(open_source(write(tmp_path, pairs(*map(str, range(80))))).splits["val"]) == 2


@quick
@given(st.permutations("abcdefgh"), st.integers(1, 8))
def test_the_split_depends_on_names_alone_and_a_limit_takes_its_start(tmp_path_factory, order, limit):
    table = "file_name,text\n" + "".join(f"{stem}.jpg,text\n" for stem in order)
    root = write(tmp_path_factory.mktemp("order"), {f"{stem}.jpg": "" for stem in order} | {"metadata.csv": table})
    # The two lowest of `printf icfg-0a.jpg | sha256sum` and so on.
    assert names(open_source(root, limit=limit)) == {
        "train": [f"{stem}.jpg" for stem in "abcfgh"][:limit],
        "val": [f"{stem}.jpg" for stem in "de"][:limit],
    }


@pytest.mark.parametrize("val", ["val", "valid", "Validation"])
def test_split_folders_are_kept_and_test_is_left_out(tmp_path, val):
    for folder in ("train", val, "test"):
        write(tmp_path / folder, {"a.jpg": "", "metadata.csv": f"file_name,text\na.jpg,in {folder}"})
    source = open_source(tmp_path)
    assert names(source) == {"train": ["train/a.jpg"], "val": [f"{val}/a.jpg"]}
    assert source.splits["val"][0].captions == (f"in {val}",)


@pytest.mark.parametrize(
    ("stems", "used"),
    [(["test/a", "train/a", "train/b"], ["train/a", "train/b"]), (["bus/a", "train/a"], ["bus/a", "train/a"])],
)
def test_without_a_validation_folder_one_is_held_out(tmp_path, stems, used):
    assert list(captions(open_source(write(tmp_path, pairs(*stems))))) == [f"{stem}.jpg" for stem in used]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "is empty. A source is"),
        ({"a.jpg": "", "b.jpg": "", "README.txt": ""}, r"holds no captioned images\. It has 2 \.jpg .* README\.txt"),
        (pairs("a", "b") | {"metadata.csv": ""}, r"mixes kinds of source, with a\.txt and metadata\.csv"),
        (pairs("a") | {"b.jpg": ""}, r"at least two usable images, and has 1 .*b\.jpg: the image has no caption"),
        (pairs("train/a", "train/b") | {"val/c.jpg": ""}, r"no usable image for the val split .*val/c\.jpg"),
        (pairs("val/a", "val/b") | {"train/c.jpg": ""}, r"no usable image for the train split .*train/c\.jpg"),
        (pairs("train/a", "val/b", "more/c"), r"val/b\.jpg would be trained on"),
    ],
)
def test_unusable_folders_are_explained(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        open_source(write(tmp_path, files))


def test_unusable_arguments_are_explained(tmp_path):
    write(tmp_path, pairs("a", "b"))
    with pytest.raises(UserError, match=r"does not exist\. A source is"):
        open_source(tmp_path / "nowhere")
    with pytest.raises(UserError, match=r"is not a source\. A source is"):
        open_source(tmp_path / "a.jpg")
    with pytest.raises(UserError, match="coco_splits is set, but"):
        open_source(tmp_path, coco_splits=("train2014", "val2014"))
    with pytest.raises(UserError, match="at least 1"):
        open_source(tmp_path, limit=0)
