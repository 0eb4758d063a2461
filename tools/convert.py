"""Bring in official U-ViT weights and statistics, or export weights."""

from collections.abc import Sequence
from pathlib import Path

from icfg.runtime.errors import require
from icfg.runtime.paths import expand, expand_input
from icfg.runtime.sections import stored_form
from icfg.storage.search import check_weights, is_foreign_file
from icfg.storage.steps import select_weights
from icfg.tools import cli
from icfg.training.config_files import load_config, written_by_user

ACTIONS = {
    "import": "Make a run of a U-ViT file, a checkpoint or an export, to sample, score or fine-tune.",
    "export": "Write the EMA weights of a run or checkpoint as safetensors, with config and model card.",
    "official": "Write the EMA weights of a run, checkpoint or export as a .pth file for baofff/U-ViT.",
    "statistics": "Turn the .npz statistics of pytorch-fid or clean-fid into a file for evaluation.reference.",
}


def main(argv: Sequence[str] | None = None) -> None:
    action, rest = cli.subcommand("icfg convert", ACTIONS, argv)
    settings = ("data", "encoders", "model.heads") if action == "import" else ()
    parser = cli.Parser(f"convert {action}", ACTIONS[action], settings)
    parser.add_argument("source", metavar="SOURCE", help="The file, run or checkpoint to convert.")
    parser.add_argument(
        "--out", required=True, metavar="PATH", help="The file or folder to write. It must not exist yet."
    )
    if action == "import":
        parser.add_config("coco256_cfg")
    elif action == "statistics":
        parser.add_argument(
            "--fid_mode",
            choices=("legacy_pytorch", "clean"),
            help="How the statistics were taken. By default, as a clean-fid file's name says, or else legacy_pytorch.",
        )
        parser.add_argument(
            "--resolution",
            type=int,
            help="Side of the images behind the statistics. By default, as a clean-fid file's name says, or else 256.",
        )
    else:
        parser.add_argument(
            "--weights", metavar="NAME", help="The weights to export. The names and the default are as in sample.py."
        )
    if action != "statistics":
        parser.add_step()
    if action == "export":
        parser.add_places()
    arguments, changes = parser.read(rest)
    out = expand(arguments.out, "--out")
    require(out.resolve() != Path.cwd(), "--out must not be the current folder")
    require(not out.exists() or (out.is_dir() and not any(out.iterdir())), f"{out} exists; choose another --out")
    step = vars(arguments).get("step", "last")
    source = expand_input(arguments.source, "SOURCE")
    is_uvit_file = action == "import" and is_foreign_file(source)
    require(step == "last" or not is_uvit_file, f"{source} is a file, so it has no steps; leave out --step")
    name, weights = select_weights(arguments.source, step, vars(arguments).get("weights"))
    # The flag is for the file's width, so it must not be checked against the config's.
    heads = changes.pop("model", {}).get("heads") if action == "import" else None
    config = load_config(arguments.config, changes, for_training=False) if action == "import" else None
    if action == "statistics":
        require(source.is_file(), f"{source} is not a file")
    elif not is_uvit_file:
        check_weights(name, weights)
        require(heads is None, f"{name} records its own number of heads; leave out --model.heads")

    from icfg.evaluation.npz_statistics import import_statistics
    from icfg.storage.exporting import export_official, export_weights
    from icfg.storage.importing import import_official, import_weights

    if is_uvit_file:
        import_official(source, out, stored_form(config), written_by_user(arguments.config).get("model", {}), heads)
    elif action == "import":
        import_weights(name, out, stored_form(config), changes.get("encoders", {}), weights)
    elif action == "export":
        export_weights(name, out, weights, cli.take_places(changes))
    elif action == "official":
        export_official(name, out, weights)
    else:
        import_statistics(source, out, arguments.fid_mode, arguments.resolution)
    print(f"wrote {out}")


if __name__ == "__main__":
    cli.run(main)
