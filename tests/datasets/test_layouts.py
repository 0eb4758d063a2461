"""Captions as public data sets keep them. Each layout holds the same two images."""

import json

import pytest

from icfg.datasets.sources import open_source, table_search
from icfg.datasets.sources.columns import Columns
from icfg.runtime.errors import UserError

from .listings import by_image, names, pairs, parquet, tarred, write, zipped

EXPECTED = {"A": ("a cat", "it's asleep"), "B": ("a dog, wet",)}
ONE, TWO = "a cat\nit's asleep\n", "a dog, wet"
IMAGES = {"1.jpg": "A", "2.jpg": "B"}
ROWS = [("1.jpg", "a cat"), ("1.jpg", "it's asleep"), ("2.jpg", "a dog, wet")]


def named(image, text=None):
    """The two images and their caption files, by patterns for their names."""
    files = {image.format(1): "A", image.format(2): "B"}
    return files | ({text.format(1): ONE, text.format(2): TWO} if text else {})


def extra(pattern, content="other"):
    return {pattern.format(number): f"{content} {number}" for number in (1, 2)}


def table(header, row):
    return header + "".join(row.format(name, text, stem=name[0]) + "\n" for name, text in ROWS)


def records(image, caption):
    return [{image: name, caption: text} for name, text in ROWS]


LAYOUTS = {
    "txt": named("{}.jpg", "{}.txt"),
    "caption": named("10_pets/{}.jpg", "10_pets/{}.CAPTION"),
    "jpg.txt": named("{}.jpg", "{}.jpg.txt"),
    "jpg.txt of one stem": {"1.jpg": "A", "1.jpg.txt": ONE, "1.png": "B", "1.png.txt": TWO},
    "caption and txt": IMAGES | {"1.caption": "a cat", "1.txt": "it's asleep", "2.txt": TWO},
    "python lists": IMAGES | {"1.txt": str(list(EXPECTED["A"])), "2.txt": json.dumps([TWO])},
    "cub": named("CUB_200/images/00{0}.Bird/{0}.jpg", "text/00{0}.Bird/{0}.txt") | {"CUB_200/classes.txt": "1 Bird"},
    "flowers": named("jpg/image_{}.jpg", "text_c10/class_00{0}/image_{0}.txt") | extra("segmim/segmim_{}.jpg"),
    "one name in each class": named("images/class{}/0.jpg", "captions/class{}/0.txt"),
    "folders in each class": named("class{}/images/0.jpg", "class{}/captions/0.jpg.txt"),
    "a subfolder": named("{}.jpg", "captions/{}.txt"),
    "parallel masks": named("images/{}.jpg", "captions/{}.txt") | extra("masks/{}.png"),
    "fields": named("s{}.input.jpg", "s{}.output.txt") | extra("s{}.cls"),
    "fields and masks": named("s{}.rgb.jpg", "s{}.en.txt") | extra("s{}.depth.png"),
    "rarer fields": named("s{}.image", "s{}.text"),
    "json": IMAGES | {"1.json": json.dumps({"captions": EXPECTED["A"]}), "2.json": json.dumps({"prompt": TWO})},
    "json field": IMAGES | {"1.meta.json": json.dumps(EXPECTED["A"]), "2.meta.json": json.dumps(TWO)},
    "mask suffixes": named("{}.jpg", "{}.txt") | extra("{}-masklabel.png") | {"mask_1.png": ""} | extra("{}.npz"),
    "any recurring suffix": named("{}.jpg", "{}.txt") | extra("{}_xyz.png") | extra("{}.tags.txt"),
    "mask folder": named("images/{}.jpg", "images/{}.txt") | extra("depth_maps/{}.png") | {"README.txt": "x"},
    "image and prompt": IMAGES | {"metadata.csv": table("image,prompt\n", '{},"{}"')},
    "open_clip": IMAGES | {"train.csv": table("title\tfilepath\n", "{1}\t{0}")},
    "flickr30k": named("flickr30k/{}.jpg")
    | {"results.csv": table("image_name| comment_number| comment\n", "{}| 0| {}")},
    "flickr8k": named("Flicker8k/{}.jpg") | {"Flickr8k.token.txt": table("", "{}#0\t{}"), "readme.txt": "Hello"},
    "kaggle": named("Images/{}.jpg") | {"captions.txt": table("image,caption\n", '{},"{}"')},
    "no suffixes": IMAGES | {"captions.tsv": table("image\tcaption\n", "{stem}\t{1}"), "labels.json": '{"0": "cat"}'},
    "numpy cell": IMAGES
    | {"metadata.csv": 'file_name,text\n1.jpg,"[\'a cat\'\n ""it\'s asleep""]"\n2.jpg,"a dog, wet"'},
    "json list": IMAGES | {"metadata.json": json.dumps(records("file_name", "text"), indent=1)},
    "json lines": IMAGES | {"metadata.json": "\n".join(map(json.dumps, records("image_path", "caption")))},
    "json by name": IMAGES | {"captions.json": json.dumps({"1.jpg": EXPECTED["A"], "2.jpg": [TWO]})},
    "kohya json": IMAGES | {"meta_cap.json": json.dumps({"1": {"caption": EXPECTED["A"]}, "2": {"caption": TWO}})},
    "parquet": IMAGES | {"metadata.parquet": parquet({"file_name": list(IMAGES), "text": list(EXPECTED.values())})},
    "fill50k": named("target/{}.png")
    | extra("source/{}.png")
    | {"train.jsonl": table("", '{{"image": "target/{stem}.png", "hint": "source/{stem}.png", "text": "{1}"}}')},
    "a table in another folder": named("images/{}.jpg") | {"annotations/all.csv": table("image,text\n", '{},"{}"')},
    "coco's format": {
        "0.jpg": "A",
        "1.jpg": "B",
        "captions.json": json.dumps(
            {
                "images": [{"id": 1, "file_name": "0.jpg"}, {"id": 2, "file_name": "1.jpg"}],
                "annotations": [{"image_id": int(name[0]), "caption": text} for name, text in ROWS],
            }
        ),
    },
    "parquet with masks": IMAGES
    | {"all.parquet": parquet({"file_name": list(IMAGES), "mask": [b"", b""], "text": list(EXPECTED.values())})},
    "a class that sounds like masks": {"cats/1.jpg": "A", "face_mask/2.jpg": "B", "text/1.txt": ONE, "text/2.txt": TWO},
    "controlnet": named("target/{}.png")
    | extra("conditioning_images/{}.png")
    | {"train.jsonl": table("", '{{"image": "target/{stem}.png", "text": "{1}"}}')},
}
PACKINGS = {
    "loose": lambda root, files: write(root, files),
    "zip": lambda root, files: write(root, {"a.zip": zipped(files)}) / "a.zip",
    "zip in a folder": lambda root, files: write(root, {"a.zip": zipped(files)}),
    "tar": lambda root, files: write(root, {"a.tar": tarred(files)}),
}


@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_captions_however_it_is_packed(tmp_path, layout, packing):
    source = open_source(PACKINGS[packing](tmp_path, LAYOUTS[layout]))
    assert (by_image(source), source.skipped, source.report.warnings) == (EXPECTED, {}, [])


@pytest.mark.parametrize(
    "files",
    [
        {"images.zip": zipped(named("x/{}.jpg")), "metadata.csv": table("file_name,text\n", '{},"{}"'), "logo.png": ""},
        {"images.tar": tarred(IMAGES), "metadata.csv": table("file_name,text\n", '{},"{}"')},
        {"jpg.tar": tarred(IMAGES), "text.tar": tarred({"1.txt": ONE, "2.txt": TWO})},
        {"jpg.zip": zipped(IMAGES), "text/1.txt": ONE, "text/2.txt": TWO},
    ],
    ids=range(4),
)
def test_images_and_captions_may_be_packed_apart(tmp_path, files):
    assert by_image(open_source(write(tmp_path, files))) == EXPECTED


def test_a_zipped_folder_holds_out_the_same_images_as_the_folder(tmp_path):
    files = pairs(*(f"photos/é{number}" for number in range(60)))
    archive = zipped(files).replace(b"\x14\x00\x00\x08", b"\x14\x00\x00\x00")  # As on a Mac, UTF-8 is not marked.
    write(tmp_path, files | {"photos.zip": archive})
    assert names(open_source(tmp_path / "photos.zip")) == names(open_source(tmp_path / "photos"))


@pytest.mark.parametrize(
    "patterns", [("{}/images", "{}/text"), ("images/{}", "text/{}"), ("{}_images", "{}_captions"), ("{}", "text/{}")]
)
def test_equal_names_in_two_splits_keep_their_own_captions(tmp_path, patterns):
    for split in ("train", "val"):
        write(tmp_path, {f"{patterns[0].format(split)}/0.jpg": split, f"{patterns[1].format(split)}/0.txt": split})
    source = open_source(tmp_path)
    assert by_image(source) == {"train": ("train",), "val": ("val",)} and source.splits["val"][0].read() == b"val"


@pytest.mark.parametrize(
    "files",
    [
        {
            "i/1.jpg": "A",
            "i/2.jpg": "B",
            "i/3.jpg": "T",
            "text/train/1.txt": "a",
            "text/val/2.txt": "b",
            "captions_test/3.txt": "t",
        },
        IMAGES | {"3.jpg": "T", "metadata.csv": "image,text,subset\n1.jpg,a,train\n2.jpg,b,val\n3.jpg,t,test"},
        IMAGES | {"train.csv": "image,text\n1.jpg,a", "val.json": '[{"image": "2.jpg", "text": "b"}]'},
        {"train/1.jpg": "A", "val/1.jpg": "B", "train.csv": "image,text\n1.jpg,a", "val.csv": "image,text\n1.jpg,b"},
    ],
    ids=range(4),
)
def test_a_split_may_be_stated_with_the_captions(tmp_path, files):
    source = open_source(write(tmp_path, files))
    assert [[(item.read(), *item.captions) for item in split] for split in source.splits.values()] == [
        [(b"A", "a")],
        [(b"B", "b")],
    ]
    assert not source.report.held_out_by_seed


def test_lists_of_images_state_the_splits(tmp_path):
    lists = {
        "Flickr_8k.testImages.txt": "a.jpg\n",
        "val.txt": "b\r\n",
        "sets/train.txt": "./c.jpg",
    }
    source = open_source(write(tmp_path, pairs("a", "b", "c", "d") | lists))
    assert names(source) == {"train": ["c.jpg", "d.jpg"], "val": ["b.jpg"]} and not source.skipped


def test_each_of_very_many_folders_may_have_its_table(tmp_path, monkeypatch):
    monkeypatch.setattr(table_search, "MAX_MISSES", 2)
    for name in "abcde":
        write(tmp_path / name, {"1.jpg": name, "captions.csv": f"image,text\n1.jpg,{name}"})
    assert by_image(open_source(tmp_path)) == {name: (name,) for name in "abcde"}


def test_an_image_never_takes_the_captions_of_another_class(tmp_path):
    files = named("images/cats/{}.jpg", "text/cats/{}.txt") | {"images/dogs/1.jpg": "C", "text/birds/1.txt": "a bird"}
    source = open_source(write(tmp_path, files))
    assert (by_image(source), source.skipped) == (EXPECTED, {"images/dogs/1.jpg": "the image has no caption"})


@pytest.mark.parametrize(("images", "texts"), [("cats", "dogs"), ("images/cats", "text/dogs"), ("a/cats", "b/dogs")])
def test_unrelated_directories_pair_only_by_flag(tmp_path, images, texts):
    write(tmp_path, named(images + "/{}.jpg", texts + "/{}.txt"))
    with pytest.raises(UserError, match=r"dogs/1\.txt is in an unrelated directory.*--data.caption_column"):
        open_source(tmp_path)
    assert by_image(open_source(tmp_path, columns=Columns.named(caption="txt"))) == EXPECTED


def test_a_photo_without_a_caption_is_not_taken_for_a_companion(tmp_path):
    lost = ["1_2.jpg", "2_2.jpg", "1 (copy).jpg", "other/1.jpg", "yoga pose/3.jpg", "mask.jpg"]
    source = open_source(write(tmp_path, named("{}.jpg", "{}.txt") | dict.fromkeys(lost, "")))
    assert source.skipped == dict.fromkeys(lost, "the image has no caption")


def test_a_table_may_give_absolute_names_below_its_folder(tmp_path):
    write(tmp_path, IMAGES | {"mine.csv": table("filepath\ttitle\n", f"{tmp_path}/{{}}\t{{}}")})
    assert by_image(open_source(tmp_path / "mine.csv")) == EXPECTED


@pytest.mark.parametrize("packing", ["loose", "tar"])
@pytest.mark.parametrize(
    ("files", "question", "image", "caption"),
    [
        (IMAGES | {"metadata.csv": table("file_name,blip\n", '{},"{}"')}, "'file_name', 'blip'", None, "blip"),
        (IMAGES | {"metadata.csv": table("photo,text\n", '{},"{}"')}, "'photo', 'text'", "photo", None),
        (IMAGES | {"mine.json": json.dumps(records("a", "b"))}, "'a', 'b'", "a", "b"),
        (IMAGES | {"x.csv": table("image,text,prompt\n", '{},x,"{}"')}, "both text and prompt", None, "prompt"),
        (named("s{}.jpg", "s{}.en.txt") | extra("s{}.de.txt"), "de.txt and en.txt", None, "en"),
        (named("i/{}.jpg", "long/{}.txt") | extra("tags/{}.txt"), "long and tags", None, "long"),
        (named("s{}.b.jpg", "s{}.txt") | extra("s{}.a.jpg"), "a.jpg or b.jpg", "b.jpg", None),
        (named("{}.jpg", "{}.txt") | extra("{}.png"), "jpg or png", "jpg", None),
        (
            named("{}.jpg")
            | extra("{}.url.txt")
            | {"1.json": json.dumps({"caption": EXPECTED["A"]}), "2.json": json.dumps({"caption": TWO})},
            "url.txt and caption",
            None,
            "caption",
        ),
        (named("{}.pic", "{}.cap"), r"2 \.cap .* 2 \.pic", "pic", "cap"),
        (IMAGES | {"1.json": json.dumps({"p": EXPECTED["A"]}), "2.json": json.dumps({"p": TWO})}, "'p'", None, "p"),
    ],
    ids=range(11),
)
def test_a_doubt_is_a_question_that_a_flag_answers(tmp_path, packing, files, question, image, caption):
    path = PACKINGS[packing](tmp_path, files)
    with pytest.raises(UserError, match=f"{question}.*--data.{'image' if image else 'caption'}_column"):
        open_source(path)
    source = open_source(path, columns=Columns.named(image, caption))
    assert (by_image(source), source.skipped) == (EXPECTED, {})


def test_a_flag_chooses_a_key_of_the_records_over_the_text_files(tmp_path):
    write(tmp_path, named("{}.jpg", "{}.txt") | {f"{n}.json": json.dumps({"llava": f"long {n}"}) for n in (1, 2)})
    assert by_image(open_source(tmp_path, columns=Columns.named(caption="llava"))) == {
        "A": ("long 1",),
        "B": ("long 2",),
    }
    with pytest.raises(UserError, match=r"no column named lava.* 'llava'"):
        open_source(tmp_path, columns=Columns.named(caption="lava"))


def test_a_phones_photo_is_named_for_its_format(tmp_path):
    source = open_source(write(tmp_path, pairs("a", "b") | {"c.HEIC": "", "c.txt": "text", "a.heic": ""}))
    assert source.skipped == {"c.HEIC": "HEIC is not a supported image format; convert it to JPEG or PNG"}
    assert source.report.passed_over == "a.heic, c.txt"


KARPATHY = {"images": [{"filename": "1.jpg", "cocoid": 1, "sentences": [{"raw": "a cat"}], "split": "train"}]}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (
            named("train/{}.jpg") | {"train/metadata.csv": table("file_name,text\n", 'train/{},"{}"')},
            r"points to train/train/1\.jpg, which is missing",
        ),
        (
            named("a/{}.jpg") | extra("b/{}.jpg") | {"metadata.csv": table("file_name,text\n", '{},"{}"')},
            r"may mean a/1\.jpg or b/1\.jpg",
        ),
        (IMAGES | {"dataset_coco.json": json.dumps(KARPATHY)}, r"dataset_coco\.json holds Karpathy's.* metadata"),
        ({"empty_context.npy": "", "train/0.npy": "", "train/0_0.npy": ""}, r"extracted \.npy features"),
        (
            named("i/{}.jpg", "ocr/{}.txt") | {"all.csv": "image,text\ni/1.jpg,a"},
            "--data.source caption_files or metadata",
        ),
        (IMAGES | {"train.csv": "image,text\n1.jpg,a", "val.csv": "image,text\n2.jpg,a, b"}, r"val\.csv, line 2"),
        (named("train/{}.jpg", "text/val/{}.txt"), "holds no captioned images"),
        ({"0.tfrecord": "", "0_stats.json": '{"a": {}, "b": []}'}, r"0\.tfrecord is an archive"),
        (named("test/{}.jpg") | {"train.csv": "image,text\n1.jpg,a\n2.jpg,b"}, r"but there is only test/1\.jpg"),
        ({"images.tgz": "", "metadata.csv": "image,text\n1.jpg,a"}, r"images\.tgz is compressed"),
        ({"data-00000-of-00001.arrow": "", "state.json": "{}"}, "to_parquet"),
        (named("{}.heic", "{}.txt"), r"1\.heic is in an image format that is not supported; convert"),
        (IMAGES | {"captions.xlsx": ""}, r"captions\.xlsx is a spreadsheet"),
        ({"laion.parquet": parquet({"URL": ["https://x"], "TEXT": ["a"]})}, "download the images with img2dataset"),
        ({"metadata.csv": "image,text\nhttps://x/1.jpg,a"}, "holds an address.* img2dataset"),
        (IMAGES | dict.fromkeys(["en.csv", "de.csv"], "image,text\n1.jpg,a"), r"both de\.csv and en\.csv list images"),
        ({"a.zip": zipped({"data/0.parquet": parquet({"image": [b"A"], "text": ["a"]})})}, "unpack the archive"),
    ],
    ids=range(17),
)
def test_a_refusal_names_the_cause_and_the_way_in(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        open_source(write(tmp_path, files))
