"""Encode captioned images into shards and reference statistics."""

from collections.abc import Sequence

from icfg.datasets.sources import require_source
from icfg.datasets.sources.registry import SOURCES
from icfg.runtime.errors import require
from icfg.runtime.nested import merged
from icfg.runtime.paths import expand
from icfg.storage.search import check_weights
from icfg.tools import cli
from icfg.training.config_files import load_config


def main(argv: Sequence[str] | None = None) -> None:
    parser = cli.Parser(
        "prepare", __doc__, ("data", "encoders", "model", "evaluation", "lineage.data_paths", "compile")
    )
    parser.add_config()
    add = parser.add_argument
    add(
        "--source",
        required=True,
        metavar="PATH",
        help="A folder or file of captioned images, the hub name of a data set in Parquet, or the name of a source "
        'that needs no files, such as "scenes".',
    )
    add("--out", required=True, metavar="DIR", help="The folder for the shards. A rerun resumes.")
    add("--limit", type=int, metavar="N", help="Take only the first N images of each split.")
    add("--text_cache", action="store_true", help="Also store the text states. For COCO 2014 they take 49 GB.")
    add(
        "--validation_only",
        action="store_true",
        help="Prepare only references for scoring: the validation split, or all the images if the source has none.",
    )
    add(
        "--held_out_from",
        metavar="WEIGHTS",
        help="A run, checkpoint or export. The validation split gets no image that it or an ancestor was trained on.",
    )
    arguments, changes = parser.read(argv)
    require(arguments.limit is None or arguments.limit > 0, "--limit must be at least 1")
    source, out = expand(arguments.source, "--source"), expand(arguments.out, "--out")
    is_name = arguments.source in SOURCES.entries and not source.exists()
    if is_name:
        changes = merged(changes, {"data": {"source": arguments.source}})
    else:
        require_source(source)
    if arguments.text_cache:
        changes = merged(changes, {"data": {"text_cache": True}})
    config = load_config(arguments.config, changes, for_training=False)
    if arguments.held_out_from is not None:
        check_weights(arguments.held_out_from)

    from icfg.runtime import processes
    from icfg.training.preparation import prepare

    config = processes.all_ranks_run(config.with_implied_settings)
    prepare(
        config, None if is_name else source, out, arguments.limit, arguments.validation_only, arguments.held_out_from
    )
    processes.leave()


if __name__ == "__main__":
    cli.run(main)
