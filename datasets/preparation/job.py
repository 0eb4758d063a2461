"""Writing a source's shards and manifest. Running it again finishes or repairs what is there."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from icfg.datasets.config import CROP
from icfg.datasets.manifest import FILENAME, Dataset, Manifest, Summary
from icfg.datasets.preparation.arrays import remove_arrays
from icfg.datasets.preparation.duplicates import DuplicateSearch, search_duplicates
from icfg.datasets.preparation.encoding import ShardEncoder, get_skip_limit
from icfg.datasets.preparation.inline_text_cache import InlineTextCache
from icfg.datasets.preparation.overview import announce
from icfg.datasets.preparation.rerun import claim, has_unfiltered_shards, require_same_plan, reusable_receipts
from icfg.datasets.preparation.sharding import Receipt, Shard, combined, plan_shards, remove_unplanned
from icfg.datasets.sources import Source
from icfg.runtime import processes
from icfg.runtime.compilation import compiles
from icfg.runtime.errors import require, warn, warn_for_all
from icfg.runtime.files import digest

COMPILE_FROM = 10_000  # With fewer images in a process, compiling would not win back its time.


class Preparation:
    """The preparation of one source into one folder. Making one announces the source, before any slow work."""

    def __init__(self, source: Source, out: Path, resolution: int) -> None:
        self._source, self._out, self._resolution = source, out, resolution
        self._listed = len(source.skipped) + sum(map(len, source.splits.values()))
        self._skipped: dict[str, str] = {}
        announce(source, out)
        for name, reason in source.skipped.items():
            warn_for_all(f"skipping {name}: {reason}")
            self._count_skipped(name, reason)

    @contextmanager
    def writing(
        self, encoder: ShardEncoder, compile: bool | None = None, text_cache: InlineTextCache | None = None
    ) -> Iterator[Dataset]:
        """Write the shards, and yield the data set while the folder is still locked. Every rank must call this."""
        resolution, stride = self._resolution, encoder.stride
        require(
            resolution % stride == 0,
            f"data.resolution must be a multiple of {stride} for {encoder.names['autoencoder']}",
        )
        settings = [resolution, CROP, encoder.fingerprints]
        with ExitStack() as held:
            finished = processes.all_ranks_wait_for_main(lambda: claim(self._out, held))
            keep_copies = processes.all_ranks_wait_for_main(
                lambda: has_unfiltered_shards(self._out, self._source, settings, finished)
            )
            duplicates = search_duplicates(self._source, keep_copies)
            source = duplicates.filtered_source
            shards = plan_shards(source, self._out, settings)
            plan = digest([shard.plan for shard in shards])
            processes.all_ranks_wait_for_main(lambda: require_same_plan(self._out, source, plan, finished))
            receipts = self._write_missing(shards, plan, finished, encoder, compile, text_cache)
            splits = self._summaries(shards, receipts, finished)
            processes.all_ranks_wait_for_main(lambda: self._write_manifest(splits, plan, encoder, duplicates))
            dataset = processes.all_ranks_run(lambda: Dataset(self._out))
            yield dataset

        manifest = dataset.manifest
        for name, summary in manifest.splits.items():
            if not summary.images:
                continue
            cut = f"{summary.longer_than(encoder.max_tokens):,} cut to {encoder.max_tokens} tokens"
            processes.say(f"{name}: {summary.images:,} images, {summary.captions:,} captions, {cut}")
        skipped = f"{len(self._skipped):,} images skipped"
        processes.say(f"mean similarity {manifest.r_mean:.4f}; {skipped}; see {self._out / FILENAME}")

    def _skip(self, name: str, reason: str) -> None:
        warn(f"skipping {name}: {reason}")
        self._count_skipped(name, reason)

    def _count_skipped(self, name: str, reason: str) -> None:
        self._skipped[name] = reason
        require(
            len(self._skipped) <= get_skip_limit(self._listed),
            f"more than 1% of the {self._listed:,} images cannot be used, such as {name}: {reason}; "
            "mend or remove them",
        )

    def _write_missing(
        self,
        shards: list[Shard],
        plan: str,
        finished: Manifest | None,
        encoder: ShardEncoder,
        compile: bool | None,
        text_cache: InlineTextCache | None,
    ) -> dict[Path, Receipt]:
        """Write the shards that cannot be kept, each process its share. Returns the receipts of all shards."""
        receipts = reusable_receipts(self._out, shards, finished, self._resolution)
        processes.all_ranks_wait_for_main(lambda: remove_unplanned(self._out, shards))
        missing = [shard for shard in processes.share(shards) if shard.path not in receipts]

        def write_share() -> dict[Path, Receipt]:
            if sum(len(shard.items) for shard in missing) >= COMPILE_FROM and compiles(compile, encoder.device):
                encoder.compile()
            written = {}
            for shard in processes.progress(missing, "shards"):
                if finished is None:
                    remove_arrays(shard.path)
                write_shard = partial(shard.write, encoder, resolution=self._resolution, skip=self._skip)
                # Repairing a shard of a finished dataset keeps its text cache, which a run may be using.
                if text_cache and finished is None and shard.split == "train":
                    written[shard.path] = text_cache.write_with_shard(shard, plan, write_shard)
                else:
                    written[shard.path] = write_shard(encoder.embed_captions)
            return written

        for written in processes.all_ranks_gather(write_share):
            receipts |= written
        return receipts

    def _summaries(
        self, shards: list[Shard], receipts: dict[Path, Receipt], finished: Manifest | None
    ) -> dict[str, Summary]:
        """Add up the receipts of each split, and refuse a split that cannot be used."""
        for shard in shards:
            for name, reason in receipts[shard.path].skipped.items():
                self._count_skipped(name, reason)
        summaries = {}
        for split, items in self._source.splits.items():
            summary = combined([receipts[shard.path].summary for shard in shards if shard.split == split])
            require(summary.images or not items, f"no image of the {split} split can be used")
            require(
                finished is None or finished.splits[split].content == summary.content,
                f"an image of the {split} split changed or could not be read while {self._out} was repaired; "
                "run this again",
            )
            summaries[split] = summary
        return summaries

    def _write_manifest(
        self, splits: dict[str, Summary], plan: str, encoder: ShardEncoder, duplicates: DuplicateSearch
    ) -> None:
        pairs = splits["train"] if splits["train"].images else splits["val"]
        r_mean = pairs.r_sum / pairs.captions
        require(r_mean > 0, f"the mean similarity of images and captions is {r_mean:.3f}; they do not belong together")
        side, report = self._resolution // encoder.stride, self._source.report
        manifest = Manifest(
            resolution=self._resolution,
            crop=CROP,
            latent_shape=[encoder.channels, side, side],
            encoders=encoder.names,
            fingerprints=encoder.fingerprints,
            r_mean=r_mean,
            plan=plan,
            splits=splits,
            skipped=dict(sorted(self._skipped.items())),
            signature_files=duplicates.write_signatures(self._out, self._skipped),
            dropped_copies=duplicates.dropped_copies,
            kept_copies=duplicates.kept_copies,
            limit=self._source.limit,
            split_origin=report.split_origin,
            notes=report.notes + report.warnings,
            layout=report.layout,
        )
        manifest.write(self._out)
