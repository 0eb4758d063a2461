"""Fine-tune Stable Diffusion with LoRA under any policy."""

from collections.abc import Sequence

from icfg.runtime.errors import require
from icfg.runtime.paths import expand
from icfg.tools import cli
from icfg.training.config_files import load_config


def main(argv: Sequence[str] | None = None) -> None:
    parser = cli.Parser("finetune", f"{__doc__} The default config has Appendix D.2's settings.")
    parser.add_config("sd15_lora")
    add = parser.add_argument
    add("--source", metavar="PATH", help="Captioned images to prepare at data.path first.")
    add("--limit", type=int, default=30, metavar="N", help="Number of images of each split to take from --source.")
    add("--figures", metavar="PROMPT", help="Train both icfg and cfg, and draw Figures 3 and 4 for this prompt.")
    arguments, changes = parser.read(argv)
    config = load_config(arguments.config, changes, for_training=False)
    require(config.model.backbone_config.own_autoencoder(), "model.stable_diffusion must name the model to fine-tune")
    require(config.data.path, "data.path must say where the shards are, or are to go")
    require(arguments.limit > 0, "--limit must be at least 1")
    require(not (arguments.figures and "name" in changes.get("policy", {})), "--figures sets policy.name itself")
    source = None if arguments.source is None else expand(arguments.source, "--source")

    from icfg.datasets.sources import require_source

    if source is None:
        config.require_inputs()
    else:
        require_source(source)

    from icfg.experiments.finetuning import finetune
    from icfg.runtime import processes

    finetune(config, source, arguments.limit, arguments.figures, changes)
    processes.leave()


if __name__ == "__main__":
    cli.run(main)
