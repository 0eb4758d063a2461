"""What preparation shows of a source, and the images that it crops from img2dataset's borders."""

import io
import json

import numpy as np
import pytest
from jobs import command
from PIL import Image, ImageOps, PngImagePlugin

from icfg.datasets.images import crop_image
from icfg.datasets.manifest import Dataset
from icfg.datasets.sources import open_source
from icfg.runtime.errors import UserError

from .listings import items, parquet, tarred, write

COLOURS = [(200, 0, 0), (0, 150, 0), (0, 0, 200), (90, 90, 0)]


def encoded(image, kind="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def photos(text="a photo, number {}"):
    files = {f"{n}.png": encoded(Image.new("RGB", (30, 20), colour)) for n, colour in enumerate(COLOURS)}
    return files | {f"{n}.txt": text.format(n) for n in range(4)}


def prepare(source, out, *flags):
    command("prepare", "--config", "smoke", "--source", source, "--out", out, *flags)


def test_the_source_is_described_before_the_encoders_load(tmp_path, capsys):
    source = write(tmp_path / "source", photos() | {"0-mask.png": "", "1-mask.png": "", "notes.md": ""})
    with pytest.raises(UserError, match="not a folder"):
        prepare(source, tmp_path / "out", "--encoders.autoencoder", tmp_path / "vae")
    train, val = open_source(source).splits.values()
    assert capsys.readouterr().out.splitlines() == [
        "layout: caption files, such as 0.txt for 0.png",
        "2 training and 2 validation images; split: a seeded choice from all images",
        *(f'  {item.name}: "a photo, number {item.name[0]}"' for item in [*train, val[0]]),
        "files passed over: 2 .png (0-mask.png, …), notes.md",
    ]


def test_the_contact_sheet_shows_each_crop(tmp_path):
    prepare(write(tmp_path / "source", photos()), tmp_path / "out")
    counts = {colour: count for count, colour in Image.open(tmp_path / "out/contact_sheet.png").getcolors(2**16)}
    assert [counts[colour] for colour in COLOURS] == [160 * 160] * 4


@pytest.mark.parametrize(("folder", "label"), [("", "{} 0.5 0.4 0.2 0.3"), ("labels/", "Car 0.5 {} -1.58 587.0 1.7")])
def test_detection_labels_are_refused_and_a_flag_finds_the_captions(tmp_path, folder, label):
    files = photos(label) | {"0.txt": "0 0.5 1e-05 0.2 0.3"}
    source = write(tmp_path / "source", {folder * name.endswith("txt") + name: file for name, file in files.items()})
    with pytest.raises(UserError, match=r'3 of the 4 captions hold no letter.* such as "\w+ 0\.5'):
        prepare(source, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    write(source, {f"captions/{n}.txt": "一只猫" for n in range(4)})
    prepare(source, tmp_path / "out", "--data.caption_column", "captions")
    assert Dataset(tmp_path / "out").split("train")[0].captions == ["一只猫"]


def noise(size, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(200, size=(size[1], size[0], 3), dtype=np.uint8))


def padded(image, side=48):
    """As img2dataset pads: the smaller half of an odd remainder is at the top or the left."""
    square = Image.new("RGB", (side, side), "white")
    square.paste(image, ((side - image.width) // 2, (side - image.height) // 2))
    return square


def record(size, side=48):
    return {"width": side, "height": side, "original_width": 10 * size[0], "original_height": 10 * size[1]}


def download(images, sizes, form="tar", kind="PNG"):
    data = [encoded(image, kind, quality=95) for image in images]
    records = [record(size) | {"url": str(n), "caption": "a photo"} for n, size in enumerate(sizes)]
    if form == "parquet":
        return {"0.parquet": parquet({key: [each[key] for each in records] for key in records[0]} | {"jpg": data})}
    if form == "table":
        lines = [json.dumps(each | {"file_name": f"{n}.jpg"}) for n, each in enumerate(records)]
        return {f"{n}.jpg": each for n, each in enumerate(data)} | {"metadata.jsonl": "\n".join(lines)}
    files = {}
    for n, each in enumerate(records):
        files |= {f"{n}.jpg": data[n], f"{n}.txt": "a photo", f"{n}.json": json.dumps(each)}
    return {"0.tar": tarred(files)} if form == "tar" else files


SIZES = [(48, 32), (31, 48), (48, 47), (48, 48), (48, 9)]


@pytest.mark.parametrize("form", ["tar", "files", "parquet", "table"])
def test_a_padded_image_gives_the_crop_of_the_original(tmp_path, form):
    originals = [noise(size) for size in SIZES]
    source = open_source(write(tmp_path, download(map(padded, originals), SIZES, form)))
    for item, original in zip(items(source), originals, strict=True):
        assert np.array_equal(crop_image(item.read(), 16, item.original_size), crop_image(encoded(original), 16))
    assert source.report.notes == ["images whose white borders from img2dataset are cropped: 4"]


def test_borders_are_found_through_the_ringing_of_jpeg(tmp_path):
    source = open_source(write(tmp_path, download([padded(noise(size)) for size in SIZES], SIZES, kind="JPEG")))
    for item in items(source):
        assert crop_image(item.read(), 16, item.original_size).mean(axis=2).max() < 200


def test_centre_crops_with_the_same_records_stay_whole_even_on_white(tmp_path):
    images = [noise((48, 48), seed) for seed in range(3)] + [ImageOps.expand(noise((16, 16)), 16, "white")]
    source = open_source(write(tmp_path, download(images, [(48, 32)] * 4)))
    assert [item.original_size for item in items(source)] == [None] * 4 and source.report.notes == []


def test_shards_hold_the_crops_and_are_never_mixed_with_bordered_ones(tmp_path):
    originals = [noise(size) for size in SIZES]
    files = download(map(padded, originals), SIZES, "files")
    prepare(write(tmp_path / "padded", files), tmp_path / "cropped")
    plain = {name: content for name, content in files.items() if not name.endswith("json")}
    prepare(write(tmp_path / "unmarked", plain), tmp_path / "bordered")
    prepare(
        write(tmp_path / "originals", plain | {f"{n}.jpg": encoded(each) for n, each in enumerate(originals)}),
        tmp_path / "expected",
    )
    cropped, bordered, expected = (
        Dataset(tmp_path / name).manifest.splits["train"] for name in ("cropped", "bordered", "expected")
    )
    assert cropped.files == expected.files != bordered.files and cropped.content != bordered.content
    prepare(tmp_path / "padded", tmp_path / "cropped")
    with pytest.raises(UserError, match="prepared from other images"):
        prepare(tmp_path / "padded", tmp_path / "bordered")


@pytest.mark.parametrize("chunk", ["profile", "text"])
def test_a_png_with_megabytes_of_metadata_is_read(chunk):
    text = PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", " " * 2**22, zip=True)
    options = {"icc_profile": bytes(2**22)} if chunk == "profile" else {"pnginfo": text}
    assert np.array_equal(crop_image(encoded(noise((8, 8)), **options), 8), noise((8, 8)))
