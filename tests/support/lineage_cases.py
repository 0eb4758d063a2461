"""A parent run, and datasets with and without its training images in their validation splits."""

from types import SimpleNamespace

import numpy as np
from jobs import command, smoke
from PIL import Image

from icfg.datasets import manifest
from icfg.runtime.files import Format

UNSCORED = ("--evaluation.every", 0, "--train.validate_every", 0)


def write_photos(directory, indices, side=64, quality=95):
    """The pixels and the caption of a photo depend on its index alone."""
    directory.mkdir(parents=True)
    for index in indices:
        pixels = np.random.default_rng(index).integers(0, 255, (4, 4, 3), dtype=np.uint8)
        Image.fromarray(pixels).resize((side, side)).save(directory / f"{index}.jpg", quality=quality)
        (directory / f"{index}.txt").write_text(f"photo {index}")
    return directory


def prepare_data(source, output_directory, *flags):
    command("prepare", "--config", "smoke", "--source", source, "--out", output_directory, *flags)
    return output_directory


def read_captions(data_directory, split):
    records = manifest.Dataset(data_directory).split(split)
    return {records[index].captions[0] for index in range(len(records))}


def train_child(origin_flag, weights, data_directory, run, *flags):
    config = ("--config", "smoke") if origin_flag == "--init_from" else ()
    paths = (origin_flag, weights, "--data.path", data_directory, "--run_dir", run)
    command("train", *config, *paths, "--train.steps", 3, *flags)
    return run


def downgrade_dataset(directory):
    """Rewrite the manifest as version 3, which has no signatures."""
    content = manifest.FORMAT.read(directory / manifest.FILENAME)
    for key in ("signature_files", "dropped_copies", "kept_copies"):
        del content[key]
    Format("icfg-shards", 3).write(directory / manifest.FILENAME, content)


def build_case(root):
    """The overlapping source has the parent's photos renamed, resized and re-encoded, and a second batch."""
    case = SimpleNamespace(parent=root / "parent", parent_source=write_photos(root / "first", range(120)))
    case.parent_data = prepare_data(case.parent_source, root / "parent-data")
    command(*smoke(case.parent, case.parent_data, "--train.steps", 2, "--ema.widths", "[0.1]"))
    case.overlapping_source = write_photos(root / "both" / "batch1", range(120), side=48, quality=85).parent
    write_photos(case.overlapping_source / "batch2", range(120, 160))
    case.overlapping_data = prepare_data(case.overlapping_source, root / "overlapping-data")
    case.disjoint_data = prepare_data(write_photos(root / "other", range(200, 260)), root / "disjoint-data")
    renamed_source = write_photos(root / "renamed" / "batch1", range(120)).parent
    write_photos(renamed_source / "batch2", range(120, 160))
    case.renamed_data = prepare_data(renamed_source, root / "renamed-data")  # The same splits, with identical files.
    validation = read_captions(case.overlapping_data, "val")
    overlap = validation & read_captions(case.parent_data, "train")
    assert 0 < len(overlap) < len(validation)
    case.overlap_message = f"was trained on {len(overlap)} of the {len(validation)} validation images"
    return case
