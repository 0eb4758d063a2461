"""A folder of samples: numbered PNGs, and samples.jsonl with a row for each. No valid image gets replaced."""

import functools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from icfg.diffusion import Guidance, SamplerConfig
from icfg.runtime.errors import require, warn
from icfg.runtime.files import lock, writing_to
from icfg.runtime.sections import stored_form
from icfg.storage.image_files import is_valid_image
from icfg.storage.records import Records, Row

if TYPE_CHECKING:
    from PIL import Image

INDEX = "samples.jsonl"
Key = tuple[str, int]  # A prompt and a seed.


@dataclass(frozen=True, slots=True)
class Sample:
    """One image that a command asks for, and its place in the folder."""

    prompt: str
    seed: int
    number: int
    listed: bool = False  # Whether it has a row.
    done: bool = False  # Whether it has both a row and a valid file.

    @property
    def file(self) -> str:
        return f"{self.number:06d}.png"


class SampleFolder:
    """The folder as one command sees it. `settings` are the weights, guidance and sampler of all of its images."""

    def __init__(self, folder: Path, settings: Row) -> None:
        self._folder, self._settings, self._records = folder, settings, Records(folder / INDEX)
        self._defaults = {"guidance": stored_form(Guidance()), "sampler": stored_form(SamplerConfig())}
        self._resolved = functools.cache(lambda name: Path(name).resolve())  # Many rows name few checkpoints.

    @contextmanager
    def writing(self) -> Iterator[None]:
        self._folder.mkdir(parents=True, exist_ok=True)
        with lock(self._folder / ".lock", wait=False) as won:
            require(won, f"another job is sampling into {self._folder}")
            yield

    def plan(self, prompts: list[str], seed: int) -> list[Sample]:
        """Give each image its number. Those that an earlier run of the command listed keep theirs."""
        rows = [row for row in self._records.read() if _number(row.get("file")) is not None]
        wanted = [(prompt, seed + index) for index, prompt in enumerate(prompts)]
        alike = [row for row in rows if self._has_settings(row)]
        listed = {_key(row): int(row["file"][:-4]) for row in alike if self._has_weights(row)}
        if listed.keys().isdisjoint(wanted):
            self._check_other_weights(alike, set(wanted))

        names = [*(row["file"] for row in rows), *(path.name for path in self._folder.iterdir())]
        taken = {number for name in names if (number := _number(name)) is not None}
        end = max(taken, default=-1) + 1
        # The number that image 0 had or would have had, so that the gaps which a stop left are filled.
        first = next((listed[key] - index for index, key in enumerate(wanted) if key in listed), end)
        samples = []
        for index, key in enumerate(wanted):
            if key in listed:
                sample = Sample(*key, listed[key], listed=True)
                samples.append(replace(sample, done=is_valid_image(self._folder / sample.file)))
                continue
            gap = first + index
            number = gap if gap >= 0 and gap not in taken else end
            taken.add(number)
            end = max(end, number + 1)
            samples.append(Sample(*key, number))
        return samples

    def _check_other_weights(self, alike: list[Row], wanted: set[Key]) -> None:
        """Refuse to finish these samples with a later checkpoint of the run that began them."""
        checkpoints = self._resolved(self._settings["checkpoint"]).parent
        earlier = [row for row in alike if _key(row) in wanted and row.get("step") != self._settings["step"]]
        earlier = [row for row in earlier if self._resolved(row.get("checkpoint", "")).parent == checkpoints]
        if not earlier:
            return
        last = earlier[-1]
        made = sum(row["step"] == last["step"] for row in earlier)
        found = f"{self._folder} has {made:,} of these {len(wanted):,} prompts and seeds from step {last['step']:,}"
        require(
            made >= len(wanted),
            f"{found}. Finish them with --checkpoint {last['checkpoint']}, or choose another --out for these weights",
        )
        warn(f"{found}; those of step {self._settings['step']:,} are added to them")

    def save(self, images: dict[Sample, "Image.Image"]) -> None:
        """Write the rows first. A kill then leaves only rows without files, and a rerun makes those files."""
        new = [sample for sample in images if not sample.listed]
        self._records.append(*({"file": s.file, "prompt": s.prompt, "seed": s.seed, **self._settings} for s in new))
        for sample, image in images.items():
            partial = self._folder / f".{sample.file}.partial"
            with writing_to(self._folder / sample.file):
                image.save(partial, "PNG", compress_level=1)
                partial.replace(self._folder / sample.file)

    def _has_settings(self, row: Row) -> bool:
        """Tell whether a row has our guidance, sampler and decoder. A setting that the row predates had its default."""
        if any(row.get(key) != self._settings.get(key) for key in ("solver_code", "decoder")):
            return False
        return all(defaults | row.get(name, {}) == self._settings[name] for name, defaults in self._defaults.items())

    def _has_weights(self, row: Row) -> bool:
        ours = self._settings
        if "checksum" in row:
            return row["checksum"] == ours["checksum"]
        # Rows of version 0.1 name their weights by place.
        same_place = self._resolved(row.get("checkpoint", "")) == self._resolved(ours["checkpoint"])
        return same_place and (row.get("step"), row.get("weights")) == (ours["step"], ours["weights"])


def _key(row: Row) -> Key:
    return row.get("prompt", ""), row.get("seed", -1)


def _number(name: object) -> int | None:
    return int(str(name)[:-4]) if re.fullmatch(r"[0-9]+\.png", str(name).lower()) else None
