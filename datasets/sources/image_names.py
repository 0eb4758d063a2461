"""From the name that a table gives an image to that image's file."""

import posixpath
from collections import defaultdict

from icfg.datasets.sources.columns import Column
from icfg.datasets.sources.companions import names_companions
from icfg.datasets.sources.files import Files, is_image, listed_name
from icfg.datasets.sources.keywords import find_mark
from icfg.datasets.sources.tables import Row
from icfg.runtime.errors import UserError

MAX_NAME_CHARACTERS = 4096


def written_name(row: Row, column: Column, folder_on_disk: str | None) -> str:
    """Return the name of a row's image, relative to the table's folder."""
    written = row.get(column)
    if written is None and row.title(column) is None:
        has_addresses = any("url" in title.lower() for title in row.titles)
        download = ". If it holds only addresses, download the images with img2dataset" if has_addresses else ""
        raise UserError(f"{column.missing(row.titles, row.where)}{download}")
    if isinstance(written, dict):  # Hugging Face's `Image`, for a file that is not embedded.
        written = written.get("path")
    if not isinstance(written, str | int) or len(name := str(written)) > MAX_NAME_CHARACTERS:
        raise UserError(f"{row.where}: the column {row.title(column)} holds {repr(written)[:60]}, not a file's name")
    if name.startswith(("http://", "https://")):
        raise UserError(f"{row.where} holds an address, and not a file's name; download the images with img2dataset")
    return listed_name(name.removeprefix(f"{folder_on_disk}/") if folder_on_disk else name, row.where)


class ImagesBelow:
    """Finds the images below a folder, for a table that leaves out their subfolder or their suffix."""

    def __init__(self, files: Files, folder: str) -> None:
        self._prefix = f"{folder}/" if folder else ""
        self.by_ending: dict[str, list[str]] = defaultdict(list)
        for name in files:
            if name.startswith(self._prefix) and is_image(name):
                parts = name.removeprefix(self._prefix).split("/")
                for depth in range(len(parts)):
                    ending = "/".join(parts[depth:])
                    self.by_ending[ending].append(name)
                    self.by_ending[ending.rpartition(".")[0]].append(name)

    def find(self, ending: str, split: str | None) -> str | None:
        """Return the one image whose name ends so. It cannot lie in the folder of another split than `split`."""
        folders = {name: posixpath.dirname(name.removeprefix(self._prefix)) for name in self.by_ending.get(ending, [])}
        found = [name for name in folders if may_be_in(split, folders[name])]
        if len(found) > 1:
            found = [name for name in found if not names_companions(folders[name])] or found
        if len(found) > 1:
            raise UserError(
                f"the table points to {self._prefix}{ending}, which is missing, and may mean {found[0]} or {found[1]}; "
                "write each file's name relative to the table's folder"
            )
        return found[0] if found else None


def may_be_in(split: str | None, folder: str) -> bool:
    marks = [mark for part in folder.split("/") if (mark := find_mark(part))]
    return split is None or not marks or any(split in mark.split for mark in marks)
