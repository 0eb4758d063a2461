"""Gives names to models in local folders, so that an export holds no path from the machine that made it.

The export holds `local:NAME-DIGEST`. A symbolic link in Hugging Face's assets cache leads from that name to the folder.
The link stays on the machine.
"""

from contextlib import suppress
from pathlib import Path

from icfg.runtime.errors import describe, warn
from icfg.runtime.files import digest

PREFIX = "local:"


def shareable_name(name: str) -> str:
    """Turn an absolute path into a `local:` name, and create its link. Return any other name unchanged."""
    folder = Path(name)
    if not folder.is_absolute():
        return name
    link = _links_folder() / f"{folder.name}-{digest(name)[:8]}"
    try:
        link.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):  # The name holds the path's digest, so an existing link has the same target.
            link.symlink_to(folder)
    except OSError as error:
        warn(f"loading the export will need a flag that names {folder}, since no link was made: {describe(error)}")
    return PREFIX + link.name


def resolve_local_name(name: str) -> str:
    """Turn a `local:` name back into its folder, if this machine has the link. Return any other name unchanged."""
    if not name.startswith(PREFIX):
        return name
    link = _links_folder() / Path(name.removeprefix(PREFIX)).name
    return str(link.readlink()) if link.is_symlink() else name


def _links_folder() -> Path:
    from huggingface_hub import constants  # This import is slow, and most names do not need it.

    return Path(constants.HF_ASSETS_CACHE, "icfg", "local-models")
