import io
import struct
import warnings
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from icfg.datasets.images import crop_image
from icfg.runtime.errors import UserError


def noise(height, width):
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), dtype=np.uint8)


def encode(image, format="PNG", **options):
    buffer = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(buffer, format, **options)
    return buffer.getvalue()


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 32))
def test_the_centre_square_is_cut_before_the_lanczos_resize(height, width, resolution):
    pixels, side = noise(height, width), min(height, width)
    square = pixels[(height - side) // 2 : (height + side) // 2, (width - side) // 2 : (width + side) // 2]
    expected = np.asarray(Image.fromarray(square).resize((resolution, resolution), Image.Resampling.LANCZOS))
    np.testing.assert_array_equal(crop_image(encode(pixels), resolution), expected, strict=True)


def palette_image():
    image = Image.new("P", (8, 8), 1)
    image.putpalette([0, 0, 0, 10, 200, 30])
    return image


GRAY_16 = np.full((8, 8), 100 * 257, np.uint16)
COLOURS = {
    "gray": (encode(Image.new("L", (8, 8), 90), "JPEG"), (90, 90, 90)),
    "one bit": (encode(Image.new("1", (8, 8), 1)), (255, 255, 255)),
    "cmyk": (encode(Image.new("CMYK", (8, 8), (255, 0, 0, 0)), "JPEG"), (0, 255, 255)),
    "cmyk, damaged profile": (
        encode(Image.new("CMYK", (8, 8), (255, 0, 0, 0)), "JPEG", icc_profile=b"no profile"),
        (0, 255, 255),
    ),
    "palette": (encode(palette_image()), (10, 200, 30)),
    "transparent palette": (encode(palette_image(), transparency=1), (255, 255, 255)),
    "half-transparent palette": (encode(palette_image(), transparency=b"\xff\x80"), (132, 227, 142)),
    "transparent gif": (encode(palette_image(), "GIF", transparency=1), (255, 255, 255)),
    "colour key": (encode(Image.new("RGB", (8, 8), (1, 2, 3)), transparency=(1, 2, 3)), (255, 255, 255)),
    "alpha": (encode(Image.new("RGBA", (8, 8), (255, 0, 0, 51))), (255, 204, 204)),
    "gray with alpha": (encode(Image.new("LA", (8, 8), (0, 51))), (204, 204, 204)),
    "16-bit png": (encode(GRAY_16), (100, 100, 100)),
    "16-bit colour key": (encode(GRAY_16, transparency=100 * 257), (255, 255, 255)),
    "16-bit big-endian tiff": (encode(GRAY_16.astype(">u2"), "TIFF"), (100, 100, 100)),
    "webp": (encode(Image.new("RGB", (8, 8), (1, 2, 3)), "WEBP", lossless=True), (1, 2, 3)),
    "bmp": (encode(Image.new("RGB", (8, 8), (1, 2, 3)), "BMP"), (1, 2, 3)),
    "damaged exif": (encode(Image.new("RGB", (8, 8), (1, 2, 3)), exif=b"Exif\0\0not a tiff"), (1, 2, 3)),
}


@pytest.mark.parametrize("case", COLOURS)
def test_colours_are_those_a_viewer_shows(case):
    data, colour = COLOURS[case]
    np.testing.assert_array_equal(crop_image(data, 16), np.full((16, 16, 3), colour, np.uint8), strict=True)


def test_a_cmyk_profile_is_applied():
    # A printer profile that shows black ink as black, and every mix without it as L* = 50.2, which is 119 in sRGB.
    ramp, identity = bytes(range(256)), struct.pack(">9i", 65536, 0, 0, 0, 65536, 0, 0, 0, 65536)
    corners = bytes([128, 128, 128, 0, 128, 128]) * 8
    table = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + identity + ramp * 4 + corners + ramp * 3
    header = struct.pack(">I4xI12s12x4s88x", 144 + len(table), 0x02100000, b"prtrCMYKLab ", b"acsp")
    profile = header + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table
    data = encode(Image.new("CMYK", (8, 8), (255, 0, 0, 0)), "JPEG", icc_profile=profile)
    np.testing.assert_allclose(crop_image(data, 8).astype(int), 119, atol=2)


SHOWN = {  # by EXIF orientation
    1: lambda a: a,
    2: lambda a: a[:, ::-1],
    3: lambda a: a[::-1, ::-1],
    4: lambda a: a[::-1],
    5: lambda a: a.swapaxes(0, 1),
    6: lambda a: np.rot90(a, -1),
    7: lambda a: a[::-1, ::-1].swapaxes(0, 1),
    8: lambda a: np.rot90(a),
}


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF"])
@pytest.mark.parametrize("orientation", SHOWN)
def test_exif_orientation_is_applied_once_and_before_the_crop(format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = np.asarray(Image.open(io.BytesIO(encode(noise(8, 11), format))))
    shown = SHOWN[orientation](stored)
    expected = shown[:, 1:9] if orientation < 5 else shown[1:9]
    np.testing.assert_array_equal(crop_image(encode(noise(8, 11), format, exif=exif), 8), expected)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF"])
def test_half_a_file_is_refused(format):
    data = encode(noise(64, 64), format)
    with pytest.raises(UserError, match="cannot be decoded"):
        crop_image(data[: len(data) // 2], 8)


@pytest.mark.parametrize("data", [b"", b"<html>Not found</html>", encode(noise(8, 8), "EPS")], ids=len)
def test_other_formats_are_refused(data):
    with pytest.raises(UserError, match="not an image in a supported format"):
        crop_image(data, 8)


def test_floating_point_samples_are_refused():
    with pytest.raises(UserError, match="no fixed range"):
        crop_image(encode(Image.new("F", (8, 8), 0.5), "TIFF"), 8)


@pytest.mark.parametrize("side", [9_000, 11_000, 60_000])
def test_too_many_pixels_are_refused_from_the_header_without_a_warning(side):
    data = encode(noise(1, 1))
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    data = data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]
    with warnings.catch_warnings(action="error"), pytest.raises(UserError, match="the limit is 80 megapixels"):
        crop_image(data, 8)


@pytest.mark.filterwarnings("ignore::UserWarning")
@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.sampled_from(["JPEG", "PNG", "WEBP"]), st.integers(0, 10_000), st.integers(0, 255))
def test_a_damaged_file_gives_a_image_or_a_user_error(format, position, value):
    data = bytearray(encode(noise(8, 8), format))
    data[position % len(data)] = value
    try:
        assert crop_image(bytes(data), 4).shape == (4, 4, 3)
    except UserError as error:
        assert "decoded" in str(error) or "format" in str(error) or "limit" in str(error)
