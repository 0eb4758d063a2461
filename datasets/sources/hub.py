"""Downloads a data set in Parquet from the Hugging Face hub, into Hugging Face's cache."""

import re
from pathlib import Path
from typing import Any

from icfg.datasets.sources.cards import CARD, Card
from icfg.datasets.sources.files import find_file
from icfg.runtime.errors import UserError, describe, require, warn_for_all
from icfg.runtime.files import naming_write_errors
from icfg.runtime.hub_errors import describe_hub_error

TIMEOUT_SECONDS = 10


def is_hub_name(path: Path) -> bool:
    """Tell whether `path` may be OWNER/NAME. If OWNER is a folder, it is a mistyped path."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", str(path))) and not Path(path.parts[0]).exists()


def download(name: Path, subset: str | None) -> Path:
    """Download the card of a data set and the Parquet files of one subset, and return the folder that holds them.

    If the hub cannot be reached, the cached revision is used.
    """
    repository = str(name)
    hub_error = _probe_hub(repository)
    card = Card({CARD: find_file(_download(repository, [CARD], hub_error) / CARD)}, subset, f"{repository}/{CARD}")
    # The hub's patterns are looser than a card's, so listing applies the card again.
    declared = [pattern.replace("**/", "*") for pattern in card.chosen_patterns()]
    patterns = [pattern if pattern.endswith(".parquet") else f"{pattern}*.parquet" for pattern in declared]
    path = _download(repository, [CARD, *(patterns or ["*.parquet"])], hub_error)
    require(
        any(path.rglob("*.parquet")),
        f"{name} has no Parquet files on the hub; run `hf download {repository} --repo-type dataset --local-dir DIR`, "
        "and give that folder",
    )
    if hub_error is not None:
        warn_for_all(f"using the cached revision of {repository}: the hub request failed ({describe(hub_error)[:120]})")
    return path


def _probe_hub(repository: str) -> Exception | None:
    """Return the error that a request for `repository` gives, or None if the hub answers it.

    `snapshot_download` makes this request too, but without a timeout, and it ignores the cache after a proxy's error.
    """
    import huggingface_hub as hub

    try:
        hub.HfApi().dataset_info(repository, timeout=TIMEOUT_SECONDS)
    except Exception as error:  # If a proxy refuses the request, the HTTP client raises its own error types.
        return error
    return None


def _download(repository: str, patterns: list[str], hub_error: Exception | None) -> Path:
    """Return a snapshot with all files that match `patterns`. After a `hub_error`, it must be in the cache."""
    import huggingface_hub as hub

    options: dict[str, Any] = {"allow_patterns": patterns, "local_files_only": hub_error is not None}
    try:
        with naming_write_errors(hub.constants.HF_HUB_CACHE):
            return Path(hub.snapshot_download(repository, repo_type="dataset", **options))
    except Exception as error:
        raise UserError(describe_hub_error(repository, hub_error or error)) from None
