"""Check for memorisation: show each sample beside its nearest training image."""

from collections.abc import Sequence
from pathlib import Path

from icfg.evaluation.lineage_config import LineageConfig
from icfg.runtime.errors import require
from icfg.runtime.paths import expand, expand_input
from icfg.runtime.plots import SUFFIXES_IN_WORDS, require_new_figure
from icfg.storage.search import check_weights, find_weights
from icfg.storage.steps import select_weights
from icfg.tools import cli

DEFAULT_SAMPLES, MAX_SAMPLES = 128, 10_000


def main(argv: Sequence[str] | None = None) -> None:
    parser = cli.Parser("memorisation", __doc__, ("guidance", "sampler", "data.path", "lineage"))
    add = parser.add_argument
    add("--checkpoint", metavar="PATH", help="Generate the samples with these weights, for training captions.")
    parser.add_step()
    add("--weights", metavar="NAME", help="The weights to use. The names and the default are as in sample.py.")
    add("--samples", type=int, metavar="N", help=f"Number of images to generate; by default {DEFAULT_SAMPLES}.")
    add("--seed", type=int, default=0, help="Random seed of the captions, and of the first image.")
    add("--images", metavar="DIR", help="Take the samples from this folder instead.")
    add(
        "--out",
        required=True,
        metavar="FILE",
        help=f"The {SUFFIXES_IN_WORDS} file to write. It must not exist yet. A .json file beside it gets the numbers.",
    )
    parser.add_places()
    arguments, changes = parser.read(argv)
    require((arguments.checkpoint is None) != (arguments.images is None), "give either --checkpoint or --images")
    out, count = expand(arguments.out, "--out"), DEFAULT_SAMPLES if arguments.samples is None else arguments.samples
    require_new_figure(out)
    require(0 < count <= MAX_SAMPLES, f"--samples must lie between 1 and {MAX_SAMPLES:,}; for more, give --images")
    require(arguments.seed >= 0, "--seed must not be negative")
    data_path, places = changes.pop("data", {}).get("path"), cli.take_places(changes)
    lineage_config = LineageConfig(**changes.pop("lineage", {}))

    from icfg.datasets.manifest import Dataset
    from icfg.evaluation.image_folder import open_image_folder

    if arguments.images is None:
        name, weights = select_weights(arguments.checkpoint, arguments.step, arguments.weights)
        check_weights(name, weights)
        if data_path is None and (run := find_weights(name).run()):
            data_path = run.data_folder(run.stored_setting("data", "path"))
    else:
        generates = changes or arguments.weights or arguments.samples or arguments.step != "last"
        require(not generates, "the images exist already, so leave out the flags that say how to generate them")
        folder = open_image_folder(expand_input(arguments.images, "--images"))
    require(data_path, "give --data.path: the prepared data whose training images are searched")
    dataset = Dataset(Path(data_path))
    dataset.require_training_images()

    from icfg.experiments.figures import load, sampling_of
    from icfg.experiments.memorisation import MemorisationCheck, require_trained_on, sample_training_captions

    if arguments.images is None:
        pipeline, origin = load(name, weights, changes, places)
        require_trained_on(pipeline, dataset, lineage_config)
        origin |= {"seed": arguments.seed, **sampling_of(pipeline.metadata)}
        check = MemorisationCheck(dataset, pipeline.metadata.encoders.autoencoder)
        folder = sample_training_captions(pipeline, dataset, count, arguments.seed)
    else:
        encoders = dataset.manifest.encoders | places.get("encoders", {})
        check, origin = MemorisationCheck(dataset, encoders["autoencoder"]), {"images": arguments.images}
    print(check.write(folder, origin, out))
    print(f"wrote {out} and {out.with_suffix('.json')}")


if __name__ == "__main__":
    cli.run(main)
