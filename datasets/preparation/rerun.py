"""Decides what a preparation may keep of its output folder. A finished folder is never replaced by other data."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from icfg.datasets.manifest import FILENAME, Dataset, Manifest
from icfg.datasets.preparation.sharding import RECEIPTS, Receipt, Shard, plan_shards, unplanned_receipts
from icfg.datasets.sources import Source
from icfg.runtime import processes
from icfg.runtime.errors import DamagedError, UserError, require
from icfg.runtime.files import digest, lock

REMEDY = "It is left as it is; choose another --out"
EARLIER_RELEASE = (
    "The cause may also be that an earlier release prepared it: some sources are now read differently, as "
    "CHANGELOG.md lists. "
)


@dataclass(frozen=True)
class Inspection:
    """The result of comparing a shard on disk with the source."""

    content: str | None  # This is the source's current digest, or None if there is nothing to compare it with.
    stale: bool  # This is true if the shard's receipt describes other data.
    reusable: Receipt | None  # This is the shard's receipt, if the shard can be kept.


@contextmanager
def explaining_earlier_release(out: Path) -> Iterator[None]:
    """Wrap the listing of a source. If the source is refused and an earlier release prepared `out`, say so."""
    try:
        yield
    except UserError as error:
        from_earlier_release = False
        with suppress(UserError, OSError):
            from_earlier_release = Dataset(out).manifest.layout is None
        if not from_earlier_release:
            raise
        raise UserError(
            f"{error}. An earlier release prepared {out}, and this may be refused only because sources are now read "
            "differently. That folder is left as it is, and still trains"
        ) from None


def claim(out: Path, held: ExitStack) -> Manifest | None:
    """Lock the folder against other writers until `held` is closed.

    Returns the manifest if the folder is finished, and otherwise None.
    """
    if not (out / RECEIPTS).is_dir():
        foreign = next(out.glob("*.tar"), None) or next(out.glob(FILENAME), None)
        require(foreign is None, f"{out} already holds {foreign and foreign.name}; choose another --out")
    (out / RECEIPTS).mkdir(parents=True, exist_ok=True)
    acquired = held.enter_context(lock(out / RECEIPTS / ".lock", wait=False))
    require(acquired, f"another preparation is writing to {out}")
    try:
        return Dataset(out).manifest if (out / FILENAME).exists() else None
    except DamagedError:
        return None


def has_unfiltered_shards(output_directory: Path, source: Source, settings: object, finished: Manifest | None) -> bool:
    """Return whether a finished dataset was prepared without dropping the resized copies of held-out images.

    Runs depend on its shards, so a rerun must keep those copies. `settings` is the argument of `plan_shards`.
    """
    if finished:
        return bool(finished.kept_copies) or not finished.signature_files
    if not (output_directory / FILENAME).exists():
        return False
    shards = plan_shards(source, output_directory, settings)  # The manifest is corrupt, so the receipts decide.
    return all((receipt := shard.read_receipt()) and receipt.plan == shard.plan for shard in shards)


def require_same_plan(out: Path, source: Source, plan: str, finished: Manifest | None) -> None:
    """Refuse to replace a finished dataset that has another `plan`, or to delete training shards."""
    if finished and finished.plan != plan:
        raise UserError(_other_plan_message(out, finished, source))
    require(
        source.splits["train"] or not any(out.glob("train-*.tar")),
        f"{out} holds shards of training images, which a preparation of validation images alone would delete. {REMEDY}",
    )


def _other_plan_message(out: Path, finished: Manifest, source: Source) -> str:
    if finished.limit and finished.limit != source.limit:
        return f"{out} holds a trial that was prepared with --limit {finished.limit}. {REMEDY}, or delete the trial"
    if source.splits["train"] and not finished.splits["train"].images:
        return f"{out} holds validation images alone, and this source has training images too. {REMEDY}, or delete it"
    stored_counts = " + ".join(f"{summary.images:,}" for summary in finished.splits.values())
    source_counts = " + ".join(f"{len(items):,}" for items in source.splits.values())
    limit_note = f" with --limit {source.limit}" if source.limit else ""
    release_note = "" if finished.layout else EARLIER_RELEASE
    return (
        f"{out} was prepared from other images, captions, encoders or resolution: it holds {stored_counts} images, "
        f"and the source lists {source_counts}{limit_note}. {release_note}{REMEDY}"
    )


def reusable_receipts(
    out: Path, shards: list[Shard], finished: Manifest | None, resolution: int
) -> dict[Path, Receipt]:
    """Return the receipts of the shards that are undamaged and still match the source. Every rank must call this.

    A finished folder is refused if the source has changed. This is decided before anything is written, so that a
    damaged shard is never repaired from other images.
    """

    def inspect(shard: Shard) -> Inspection:
        receipt = shard.read_receipt()
        planned = receipt if receipt and receipt.plan == shard.plan else None
        earlier = finished or planned
        content = shard.source_content(earlier.skipped, resolution) if earlier else None
        if planned and planned.summary.content == content:
            return Inspection(content, stale=False, reusable=planned if shard.is_whole(planned) else None)
        return Inspection(content, stale=receipt is not None, reusable=None)

    def inspect_own_share() -> dict[Path, Inspection]:
        return {shard.path: inspect(shard) for shard in processes.progress(processes.share(shards), "checking")}

    inspections: dict[Path, Inspection] = {}
    for share in processes.all_ranks_gather(inspect_own_share):
        inspections.update(share)
    stale = [shard for shard in shards if inspections[shard.path].stale]
    if finished:
        for split, summary in finished.splits.items():
            contents = [inspections[shard.path].content for shard in shards if shard.split == split]
            if summary.content != digest(contents):
                changed = [shard for shard in stale if shard.split == split]
                raise UserError(_other_images_message(out, finished, split, changed))
    else:
        processes.all_ranks_wait_for_main(lambda: _require_unfinished_or_same(out, shards, stale))
    return {path: inspection.reusable for path, inspection in inspections.items() if inspection.reusable}


def _other_images_message(out: Path, finished: Manifest, split: str, stale: list[Shard]) -> str:
    where = f" between {stale[0].items[0].name} and {stale[0].items[-1].name}" if stale else ""
    return (
        f"{out} was prepared from other images: since then, an image of the {split} split{where} was replaced, "
        f"mended or made unreadable. {'' if finished.layout else EARLIER_RELEASE}{REMEDY}, or put the earlier "
        "image back"
    )


def _require_unfinished_or_same(out: Path, shards: list[Shard], stale: list[Shard]) -> None:
    """Refuse a finished folder whose manifest is damaged, if its receipts show that it held other data."""
    if not (out / FILENAME).exists():
        return
    require(
        not stale and not unplanned_receipts(out, shards),
        f"{out} has a damaged {FILENAME}, and its receipts show that it was prepared from other images, captions, "
        f"encoders or resolution. {EARLIER_RELEASE}{REMEDY}",
    )
