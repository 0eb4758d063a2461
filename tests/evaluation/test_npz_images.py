"""Samples in an .npz file, against the same images as PNG files."""

import tracemalloc
import zipfile

import numpy as np
import pytest
from image_scoring import make_images, score_images, write_numbered_images
from jobs import flip_a_bit

from icfg.evaluation.image_folder import list_images, open_image_folder
from icfg.evaluation.npz_images import NpzImageReader
from icfg.runtime.errors import UserError

IMAGES = make_images(24, (31, 22))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("flags", [[], ["--evaluation.samples", 7, "--evaluation.batch_size", 2]])
def test_npz_score_equals_png_score(data, tmp_path, save, flags):
    save(tmp_path / "samples.npz", IMAGES, np.arange(24))
    expected = score_images(write_numbered_images(tmp_path / "samples", IMAGES), "--data.path", data, *flags)
    assert score_images(tmp_path / "samples.npz", "--data.path", data, *flags) == expected


def test_npz_takes_prompt_list(tmp_path):
    np.savez(tmp_path / "samples.npz", images=IMAGES[:3])
    (tmp_path / "prompts.txt").write_text("a\nb\nc\n")
    images = open_image_folder(tmp_path / "samples.npz", tmp_path / "prompts.txt")
    assert [item.captions for item in images.items] == [("a",), ("b",), ("c",)]


def test_interleaved_passes_open_one_stream_each(tmp_path, monkeypatch):
    np.savez_compressed(tmp_path / "samples.npz", IMAGES)
    reader, calls, open_member = NpzImageReader(tmp_path / "samples.npz"), [], zipfile.ZipFile.open
    monkeypatch.setattr(zipfile.ZipFile, "open", lambda *arguments: calls.append(1) or open_member(*arguments))
    for start in range(0, 24, 4):
        for index in 2 * list(range(start, start + 4)):
            assert reader.read_pixels(index) == IMAGES[index].tobytes()
    assert len(calls) == 2


def test_npz_memory_is_bounded(tmp_path):
    images = np.zeros((400, 128, 128, 3), np.uint8)
    np.savez_compressed(tmp_path / "samples.npz", images)
    tracemalloc.start()
    try:
        list_images(tmp_path / "samples.npz").items[-1].read()
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < images.nbytes / 8


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"arr_0": IMAGES / 255}, r"got float64 of shape \(24, 22, 31, 3\); scale"),
        ({"arr_0": IMAGES.transpose(0, 3, 1, 2)}, r"transpose\(0, 2, 3, 1\)"),
        ({"arr_0": IMAGES[..., 0]}, r"got uint8 of shape \(24, 22, 31\)"),
        ({"arr_0": IMAGES[:0]}, r"shape \(0, 22, 31, 3\)"),
        ({"arr_0": np.asfortranarray(IMAGES)}, "Fortran order"),
        ({"arr_0": np.array([{}], object)}, "got object"),
        ({"mu": np.zeros(2), "sigma": np.eye(2)}, "convert statistics"),
    ],
)
def test_invalid_array_is_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "samples.npz", **arrays)
    with pytest.raises(UserError, match=message):
        list_images(tmp_path / "samples.npz")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("corrupt", [flip_a_bit, lambda path: path.write_bytes(path.read_bytes()[:-100])])
def test_corrupt_npz_is_refused(tmp_path, save, corrupt):
    save(tmp_path / "samples.npz", IMAGES)
    corrupt(tmp_path / "samples.npz")
    with pytest.raises(UserError, match="corrupt"):
        list_images(tmp_path / "samples.npz")
