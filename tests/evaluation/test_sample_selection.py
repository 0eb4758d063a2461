"""Which images of a directory are scored: seeded subsets, and the exclusion of grids and figures."""

import shutil

import numpy as np
import pytest
from image_scoring import make_images, score_images, write_images, write_numbered_images
from PIL import Image
from scipy.stats import chisquare

from icfg.evaluation.image_folder import list_images
from icfg.evaluation.subsets import select_subset
from icfg.runtime.errors import UserError


def list_names(directory, size_filter="auto"):
    return [item.name for item in list_images(directory, size_filter).items]


def make_grid(images, column_count, padding, border):
    _, height, width, _ = images.shape
    row_count = -(-len(images) // column_count)
    shape = [
        count * (side + padding) - padding + 2 * border for count, side in ((row_count, height), (column_count, width))
    ]
    grid = np.zeros((*shape, 3), np.uint8)
    for index, pixels in enumerate(images):
        row, column = divmod(index, column_count)
        top, left = border + row * (height + padding), border + column * (width + padding)
        grid[top : top + height, left : left + width] = pixels
    return grid


def test_subset_is_uniform_and_nested():
    subsets = [select_subset(range(20), 5, seed) for seed in range(1000)]
    assert chisquare(np.bincount(np.ravel(subsets))).pvalue > 0.01
    assert all(len(set(subset)) == 5 and subset == sorted(subset) for subset in subsets)
    assert set(subsets[7]) < set(select_subset(range(20), 9, 7))


def test_subset_spans_categories_and_is_recorded(data, tmp_path):
    names = [f"{category}/{index}.png" for category in "abcd" for index in range(10)]
    images = make_images(40)
    directory = write_images(tmp_path / "samples", names, images)
    flags = ["--data.path", data, "--evaluation.samples", 10]
    actual = score_images(directory, *flags)
    assert (actual["protocol"]["samples"], actual["protocol"]["subset"]) == (10, {"seed": 0, "total": 40})
    indices = select_subset(range(40), 10, 0)
    assert len({index // 10 for index in indices}) >= 3
    expected = score_images(write_numbered_images(tmp_path / "subset", images[indices]), *flags)
    assert actual["fd_pixels"] == expected["fd_pixels"] and "subset" not in expected["protocol"]
    assert score_images(write_images(tmp_path / "moved", names[::-1], images[::-1]), *flags) == actual
    assert score_images(directory, *flags, "--evaluation.seed", 1)["fd_pixels"] != actual["fd_pixels"]


@pytest.mark.parametrize("suffix", ["png", "jpg"])
@pytest.mark.parametrize(("column_count", "padding", "border"), [(4, 0, 0), (2, 0, 0), (1, 2, 2), (3, 5, 0)])
def test_grids_are_excluded(tmp_path, capsys, suffix, column_count, padding, border):
    images = make_images(12, (32, 24))
    expected = list_names(write_numbered_images(tmp_path, images))
    grids = [make_grid(images[start : start + 4], column_count, padding, border) for start in (0, 4, 8)]
    write_images(tmp_path, [f"overview/{index}.{suffix}" for index in range(3)], grids)
    assert list_names(tmp_path) == expected and len(expected) == 12
    assert f"are left out: 3, such as overview/0.{suffix}" in capsys.readouterr().err


def test_grids_do_not_change_score(data, tmp_path):
    images = make_images(8)
    directory = write_numbered_images(tmp_path / "samples", images)
    expected = score_images(directory, "--data.path", data)
    write_images(directory, ["all.png"], [make_grid(images, 4, 2, 2)])
    assert score_images(directory, "--data.path", data) == expected


@pytest.mark.parametrize("size", [(64, 64), (64, 32), (50, 37), (16, 16)])
def test_size_outlier_is_refused(data, tmp_path, size):
    """The first two sizes are those of grids, but their content is not."""
    directory = write_numbered_images(tmp_path / "samples", make_images(8))
    write_images(directory, ["other.png"], make_images(1, size, seed=1))
    with pytest.raises(UserError, match=rf"1 of {size[0]}x{size[1]} \(such as other.png\).* --image_size 32x32"):
        score_images(directory, "--data.path", data)
    for value, expected_count in (("32x32", 8), ("32", 8), ("any", 9)):
        assert (
            score_images(directory, "--data.path", data, "--image_size", value)["protocol"]["samples"] == expected_count
        )


def test_one_comparison_for_each_sample_is_refused(tmp_path):
    samples, inputs = make_images(3), make_images(3, seed=1)
    expected = list_names(write_numbered_images(tmp_path, samples))
    write_images(tmp_path, [f"pairs/{index}.png" for index in range(3)], np.concatenate([inputs, samples], axis=2))
    with pytest.raises(UserError, match="Pass --image_size 32x32"):
        list_names(tmp_path)
    assert list_names(tmp_path, (32, 32)) == expected


@pytest.mark.parametrize("name", ["00001/grid.png", "Grid-0001.jpg", "12_samples_grid.png", "contact sheet.png"])
def test_resized_grid_is_refused_by_name(tmp_path, name):
    assert len(list_names(write_images(tmp_path, ["a power grid.png", "grid/0.png", "ingrid.png"]))) == 3
    write_images(tmp_path, [name])
    for size_filter in ("auto", (32, 32)):
        with pytest.raises(UserError, match=f"named as grids, such as {name}"):
            list_names(tmp_path, size_filter)
    assert len(list_names(tmp_path, "any")) == 4


@pytest.mark.parametrize(("value", "message"), [("big", "expected WIDTHxHEIGHT"), ("9x9", "it has 2 of 32x32")])
def test_invalid_image_size_is_refused(data, tmp_path, value, message):
    with pytest.raises(UserError, match=message):
        score_images(write_images(tmp_path / "samples", ["a.png", "b.png"]), "--data.path", data, "--image_size", value)


@pytest.mark.parametrize(
    "sizes", [[(40, 30)] * 5 + [(80, 60), (80, 30), (33, 47), (50, 50)], [(40, 30)] * 8 + [(30, 40)]]
)
def test_mixed_size_photos_are_kept(tmp_path, capsys, sizes):
    images = [make_images(1, size, seed)[0] for seed, size in enumerate(sizes)]
    assert len(list_names(write_numbered_images(tmp_path, images))) == 9
    assert "All of them are used" in capsys.readouterr().err


def test_geneval_grid_of_one_sample_is_excluded(tmp_path):
    for index, pixels in enumerate(make_images(2)):
        directory = write_images(tmp_path / f"{index:05d}", ["grid.png", "samples/00000.png"], [pixels, pixels])
        (directory / "metadata.jsonl").write_text('{"prompt": "a cow"}')
    assert list_names(tmp_path) == ["00000/samples/00000.png", "00001/samples/00000.png"]


def test_own_figures_are_refused(trained, data, tmp_path):
    shutil.copytree(trained, tmp_path / "runs/a")
    write_images(tmp_path / "sweep", ["sweep-images/a.png", "sweep-images/b.png"])
    cases = {"runs": "a run", "runs/a/previews": "a run", "sweep/sweep-images": "a sweep", data: "a prepared dataset"}
    for name, owner in cases.items():
        with pytest.raises(UserError, match=f"is a figure of {owner}"):
            list_names(tmp_path / name)
    assert list_names(write_images(tmp_path / "runs/a/mine", ["0.png", "1.png"])) == ["0.png", "1.png"]


def test_foreign_run_json_is_ignored(tmp_path):
    write_images(tmp_path, ["a/0.png", "a/1.png"])
    (tmp_path / "a/run.json").write_text("{}")
    assert len(list_names(tmp_path)) == 2


def test_unreadable_header_is_refused(tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    (tmp_path / "b.png").write_text("text")
    with pytest.raises(UserError, match=r"b\.png is not an image in a supported format"):
        list_names(tmp_path)
