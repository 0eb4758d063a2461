"""Reads the files and the splits that a Hugging Face dataset card declares.

They are listed under `configs` and `data_files`, in the YAML header of README.md.
"""

import re
from typing import Any, NamedTuple

from icfg.datasets.sources.columns import list_titles
from icfg.datasets.sources.files import MAX_TABLE_BYTES, Files, listed_name
from icfg.datasets.sources.items import Listing
from icfg.runtime.errors import UserError, require
from icfg.runtime.yaml_files import read_yaml

CARD = "README.md"
SUBSET_FLAG = "--data.parquet_subset"


class Subset(NamedTuple):
    """One of a card's `configs`."""

    name: str
    is_default: bool
    patterns: list[tuple[str | None, str]]  # Each glob pattern comes after its split, if it has one.


class Card:
    """The subsets of a card. There are none if the file is missing, or if it declares no files."""

    def __init__(self, files: Files, subset: str | None, name: str = CARD) -> None:
        file, self._name, self._subset = files.get(CARD), name, subset
        text = file(MAX_TABLE_BYTES).decode("utf-8-sig", "replace").replace("\r\n", "\n") if file else ""
        header = re.match(r"\s*---\n(.*?)\n---", text, re.DOTALL)
        try:
            self._subsets = _read_subsets(read_yaml(header[1])) if header and "data_" in header[1] else []
        except UserError as error:
            raise UserError(f"{name}: {error}") from None
        except (KeyError, TypeError, AttributeError, ValueError):
            raise UserError(f"{name}: each of its `data_files` needs a `split`, and a pattern as its `path`") from None

    def chosen_patterns(self) -> list[str]:
        return [pattern for subset in self._chosen() for _, pattern in subset.patterns]

    def _chosen(self) -> list[Subset]:
        """Return the subset that the user named, or that `datasets` would load. Several may hold the same images."""
        if self._subset is None:
            chosen = [subset for subset in self._subsets if subset.is_default] or self._subsets
            is_clear = len(chosen) < 2
        else:
            chosen = [subset for subset in self._subsets if subset.name == self._subset]
            is_clear = bool(chosen)
        names = list_titles(subset.name for subset in self._subsets)
        require(is_clear, f"the subsets in {self._name} are {names}; choose one with {SUBSET_FLAG}")
        return chosen

    def chosen_files(self, names: list[str]) -> list[str]:
        """Keep the files of the chosen subset, or all of them if the card declares none."""
        patterns = self.chosen_patterns()
        return list(filter(_matcher(patterns).match, names)) if patterns else names

    def drop_other_subsets(self, files: Files) -> Files:
        chosen = self.chosen_patterns()
        others = [pattern for subset in self._subsets for _, pattern in subset.patterns if pattern not in chosen]
        if not (chosen and others):
            return files
        dropped = set(filter(_matcher(others).match, files)).difference(self.chosen_files(list(files)))
        return {name: file for name, file in files.items() if name not in dropped}

    def add_labels(self, listing: Listing) -> None:
        for split, pattern in (entry for subset in self._chosen() for entry in subset.patterns if entry[0]):
            for name in filter(_matcher([pattern]).match, (image.name for image in listing.images)):
                listing.labels.add(name, [("card_split", split)])


def _matcher(patterns: list[str]) -> re.Pattern[str]:
    """Return an expression for the names that a pattern matches, or that lie in a folder or shard that it matches."""
    from fsspec.utils import glob_translate  # This is what `datasets` matches with.

    # As in `datasets`, `data/*` does not match a Parquet file in a subdirectory, which may be another subset's.
    inside = [r"(?!.*\.parquet$)" * glob.endswith("/*") + glob_translate(f"{glob}/**") for glob in patterns]
    return re.compile("|".join([*map(glob_translate, patterns), *inside]))


def _read_subsets(header: Any) -> list[Subset]:
    require(isinstance(header, dict), "its header is not of the form `name: value`")
    subsets = []
    for config in header.get("configs", []):
        entries = config.get("data_files") or ("**" if config.get("data_dir") else [])
        if isinstance(entries, dict):
            entries = [{"split": split, "path": path} for split, path in entries.items()]
        patterns = []
        for entry in _as_list(entries):
            split, paths = (None, entry) if isinstance(entry, str) else (str(entry["split"]), entry["path"])
            for path in _as_list(paths):
                patterns.append((split, listed_name(f"{config.get('data_dir', '.')}/{path}", f"the split {split}")))
        _matcher([pattern for _, pattern in patterns])  # It refuses a malformed pattern.
        name = str(config.get("config_name", "default"))
        subsets.append(Subset(name, name == "default" or config.get("default") is True, patterns))
    return subsets if any(subset.patterns for subset in subsets) else []


def _as_list(value: Any) -> list[Any]:
    return [value] if isinstance(value, str) else list(value)
