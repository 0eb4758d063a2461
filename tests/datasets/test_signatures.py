"""Recall and false matches of the perceptual signatures."""

import hashlib
import io

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageDraw, ImageOps

from icfg.datasets.signatures import SIGNATURE_BYTES, SIGNATURE_DTYPE, compute_signature, find_matches
from icfg.datasets.thumbnails import THUMBNAIL_BYTES, ThumbnailIndex
from icfg.runtime.errors import UserError
from icfg.toy import scenes
from icfg.toy.listing import scene_source


def create_image(seed, size=(400, 300)):
    """Return an image with detail at three scales."""
    random = np.random.default_rng(seed)
    layers = [Image.fromarray(random.integers(256, size=(side, side, 3), dtype=np.uint8)) for side in (4, 16, 64)]
    coarse, medium, fine = (layer.resize(size) for layer in layers)
    return Image.blend(Image.blend(coarse, medium, 0.3), fine, 0.15)


def encode_image(image, file_format="JPEG", **options):
    buffer = io.BytesIO()
    image.save(buffer, file_format, **options)
    return buffer.getvalue()


def compute_signatures(files):
    return np.stack([compute_signature(data) for data in files])


def match_files(queries, references):
    return find_matches(compute_signatures(queries), compute_signatures(references)).tolist()


TRANSFORMS = {
    "jpeg_30": lambda image: encode_image(image, quality=30),
    "progressive_jpeg": lambda image: encode_image(image, progressive=True),
    "cmyk_jpeg": lambda image: encode_image(image.convert("CMYK")),
    "png": lambda image: encode_image(image, "PNG", compress_level=0),
    "webp": lambda image: encode_image(image, "WEBP", quality=50, method=0),
    "quarter_nearest": lambda image: encode_image(ImageOps.scale(image, 0.25, Image.Resampling.NEAREST)),
    "half_lanczos": lambda image: encode_image(ImageOps.scale(image, 0.5, Image.Resampling.LANCZOS)),
    "double_bilinear": lambda image: encode_image(ImageOps.scale(image, 2, Image.Resampling.BILINEAR)),
    "stretched": lambda image: encode_image(image.resize((256, 256))),
    "center_crop": lambda image: encode_image(ImageOps.fit(image, (256, 256))),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transformed_copy_matches_only_original(transform):
    images = [create_image(seed) for seed in range(6)]
    originals = compute_signatures(encode_image(image, quality=95) for image in images[:4])
    copies = compute_signatures(map(TRANSFORMS[transform], images))
    assert find_matches(copies, originals).tolist() == [0, 1, 2, 3, -1, -1]
    assert find_matches(originals, copies).tolist() == [0, 1, 2, 3]


def test_small_saturated_images_match_only_copies():
    pixels = np.random.default_rng(0).integers(256, size=(300, 4, 4, 3), dtype=np.uint8)
    images = [Image.fromarray(values).resize((32, 32)) for values in pixels]
    queries = [encode_image(image, quality=50) for image in images[:20]]
    queries += [encode_image(image.resize((16, 16))) for image in images[20:]]
    references = [encode_image(image, quality=90) for image in images[:40]]
    assert match_files(queries, references) == [*range(40)] + [-1] * 260


@pytest.mark.parametrize("orientation", range(2, 9))
def test_exif_orientation_applied_or_discarded(orientation):
    exif, image = Image.Exif(), create_image(0)
    exif[ExifTags.Base.Orientation] = orientation
    tagged = encode_image(image, exif=exif)
    applied, discarded = encode_image(ImageOps.exif_transpose(Image.open(io.BytesIO(tagged)))), encode_image(image)
    assert match_files([applied, discarded], [tagged]) == [0, 0]
    assert match_files([tagged], [discarded]) == [0]
    assert match_files([applied], [discarded]) == [-1]


def test_padded_copy_matches_original():
    image = create_image(0)
    padded = encode_image(ImageOps.pad(image, (256, 256), color="white"), quality=95)
    signature = compute_signature(padded, original_size=image.size)
    assert find_matches(signature[None], compute_signatures([encode_image(image)])).tolist() == [0]


@pytest.mark.parametrize(("scene_count", "resolution"), [(64, 16), (4096, 24)])
def test_smoke_and_demo_scenes_have_no_copies(scene_count, resolution):
    train, val = ([item.read() for item in items] for items in scene_source(scene_count, resolution).splits.values())
    recompressed = encode_image(Image.open(io.BytesIO(val[3])), "PNG", compress_level=9)
    assert match_files([*train, recompressed], val) == [-1] * scene_count + [3]


def test_jpeg_scenes_with_different_attributes_do_not_match():
    random = np.random.default_rng(0)
    drawn = [scenes.random_scene(random) for _ in range(400)]
    files = [encode_image(Image.fromarray(scenes.draw(scene, random, 64))) for scene in drawn]
    matches = match_files(files[100:], files[:100])
    assert all(index == -1 or drawn[index] == scene for scene, index in zip(drawn[100:], matches, strict=True))


def test_low_detail_images_with_small_objects_do_not_match():
    def draw_sky(left):
        sky = ImageOps.colorize(Image.linear_gradient("L").resize((640, 480)), (90, 140, 220), (130, 170, 230))
        ImageDraw.Draw(sky).ellipse((left, 200, left + 24, 224), "black")
        return sky

    queries = [encode_image(draw_sky(left), quality=50) for left in (300, 200, 400)]
    assert match_files(queries, [encode_image(draw_sky(300))]) == [0, -1, -1]


def test_uniform_images_match_by_color():
    queries = [encode_image(Image.new("RGB", (50, 40), (level,) * 3)) for level in (100, 108)]
    assert match_files(queries, [encode_image(Image.new("RGB", (1, 1), (100,) * 3), "PNG")]) == [0, -1]


def test_index_returns_one_of_many_identical_thumbnails():
    thumbnails = np.full((5000, THUMBNAIL_BYTES), 128, np.uint8)
    rows, candidates = ThumbnailIndex(thumbnails).find_candidates(thumbnails)
    assert rows.tolist() == [*range(5000)] and not candidates.any()


def test_find_matches_across_query_batches():
    random = np.random.default_rng(0)
    records = np.zeros(6000, SIGNATURE_DTYPE)
    records["thumbnails"] = random.integers(256, size=records["thumbnails"].shape)
    records["exif_orientation"], records["size"] = 1, (640, 480)
    signatures = records.view(np.uint8).reshape(-1, SIGNATURE_BYTES)
    expected = [-1 if index % 3 else index // 3 for index in range(6000)]
    assert find_matches(signatures, signatures[::3]).tolist() == expected
    assert find_matches(signatures[:2], signatures[:0]).tolist() == [-1, -1]
    assert find_matches(signatures[:0], signatures).tolist() == []


def test_signature_layout_is_stable():
    """Stored signatures must stay comparable with new ones. The expected values are JFIF's YCbCr of the color."""
    content = encode_image(Image.new("RGB", (300, 200), (200, 100, 50)), "TIFF")
    signature, file_checksum = compute_signature(content), hashlib.sha256(content).digest()[7::-1]
    thumbnail = [124] * 100 + [86] * 25 + [182] * 25
    assert signature.tolist() == [*thumbnail, *thumbnail, 1, 44, 1, 200, 0, *bytes(8), *file_checksum]


def test_truncated_file_raises_user_error():
    with pytest.raises(UserError, match="cannot be decoded"):
        compute_signature(encode_image(create_image(0))[:-2000])
