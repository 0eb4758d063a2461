"""Importing the .npz statistics of pytorch-fid and clean-fid."""

import re
import zipfile
from pathlib import Path

import numpy as np
import torch

from icfg.evaluation.reference import Reference
from icfg.runtime.errors import UserError, require

INCEPTION_FEATURES = 2048
# clean-fid names its files NAME_MODE_SPLIT_RESOLUTION.npz. The resolution of a user's own statistics is "na".
_CLEAN_FID_NAME = re.compile(r"_(?P<mode>clean|legacy_pytorch|legacy_tensorflow)_[a-z0-9]+_((?P<side>[0-9]+)|na)$")


def import_statistics(source: Path, out: Path, mode: str | None, resolution: int | None) -> None:
    """Write a file for `evaluation.reference`. A mode or a resolution of None is taken from the file's name."""
    try:
        with np.load(source, allow_pickle=False) as arrays:
            mean, covariance = (torch.from_numpy(arrays[key].astype(np.float64)) for key in ("mu", "sigma"))
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile):
        raise UserError(f"{source} is not an .npz file with the numeric arrays mu and sigma") from None
    shapes = (INCEPTION_FEATURES,), (INCEPTION_FEATURES, INCEPTION_FEATURES)
    require((mean.shape, covariance.shape) == shapes, f"{source} is not of Inception's {INCEPTION_FEATURES} features")
    require(mean.isfinite().all() and covariance.isfinite().all(), f"{source} holds numbers that are not finite")

    named = _CLEAN_FID_NAME.search(source.stem)
    mode = _choose_mode(source, mode, named["mode"] if named else None)
    if resolution is None:
        resolution = int(named["side"]) if named and named["side"] else 256
    require(resolution > 0, f"--resolution must be above 0, not {resolution}")
    origin = {"extractor": f"inception-{mode}", "resolution": resolution}
    Reference({"mean": mean, "covariance": covariance}, origin, count=None).write(out)
    print(f"these statistics are labelled for --evaluation.fid_mode {mode}, at resolution {resolution}")


def _choose_mode(source: Path, given: str | None, named: str | None) -> str:
    if named is None:
        hint = re.search("clean|tensorflow", source.stem.lower())
        if hint and not given:
            raise UserError(
                f"the name of {source} has `{hint[0]}` in it, so pytorch-fid may not have made it; say how it was made "
                "with --fid_mode clean or --fid_mode legacy_pytorch"
            )
        return given or "legacy_pytorch"
    require(
        named != "legacy_tensorflow",
        f"by its name, {source} is of clean-fid's mode legacy_tensorflow, which icfg does not compute; take the "
        "statistics of the mode clean or legacy_pytorch",
    )
    require(
        given in (None, named),
        f"--fid_mode is {given}, but by its name {source} is of clean-fid's mode {named}; leave out the flag, or "
        "rename the file if its name is wrong",
    )
    return named
