"""Inception's published weights, in torch's cache."""

import shutil
import urllib.request
from http.client import HTTPException
from pathlib import Path

import torch

from icfg.runtime.errors import UserError, describe, require, warn
from icfg.runtime.files import checksum, lock, replacing

TIMEOUT_SECONDS = 20  # A download gives up after this long a silence from the server.
SHA256 = {
    "pt_inception-2015-12-05-6726825d.pth": "6726825d0af5f729cebd5821db510b11b1cfad8faad88a03f1befd49fb9129b2",
    "inception-2015-12-05.pt": "f58cb9b6ec323ed63459aa4fb441fe750cfe39fafad6da5cb504a16f19e958f4",
}


def inception_weights(url: str) -> tuple[Path, str]:
    """Return the cached file of `url` and its checksum. The file is downloaded if it is missing."""
    path = Path(torch.hub.get_dir(), "checkpoints", url.rpartition("/")[2])
    if not path.exists():
        try:
            _download(url, path)
        except (OSError, HTTPException, UserError) as error:
            raise UserError(
                f"these metrics need Inception's weights, and the download failed ({describe(error)}); save {url} as "
                f"{path}, or do without them: --evaluation.metrics '[fd_dinov2,clip_score]'"
            ) from None
    if (found := checksum(path)) != SHA256[path.name]:
        warn(f"{path} is not the published file, so its scores are not FID; delete it to download the right one")
    return path, found


def _download(url: str, path: Path) -> None:
    """`path` appears only if it is whole and has the published checksum. Of several processes, one downloads."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with lock(path.with_name(f".{path.name}.lock")):
        if path.exists():
            return
        with replacing(path) as partial:
            with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response, partial.open("wb") as file:
                shutil.copyfileobj(response, file)
            require(checksum(partial) == SHA256[path.name], "what arrived does not have the published checksum")
