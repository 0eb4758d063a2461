"""Section 6.2: LoRA on Stable Diffusion, through the same shards, loop and checkpoints as a U-ViT."""

from functools import partial
from pathlib import Path

from icfg.diffusion import Guidance
from icfg.experiments.figures import draw_inner, load
from icfg.pipeline import Pipeline
from icfg.runtime import processes
from icfg.runtime.nested import Settings
from icfg.runtime.sections import updated
from icfg.storage.exporting import export_weights
from icfg.storage.records import Row
from icfg.storage.run import Run
from icfg.training.config import Config
from icfg.training.job import settle
from icfg.training.launch import train
from icfg.training.preparation import prepare

BETAS = (1.0, 1.2, 1.4, 1.6)


def finetune(config: Config, source: Path | None, limit: int, prompt: str | None, flags: Settings) -> None:
    """Train an adapter. With a prompt, train one under each of the paper's two policies, and draw their figure.

    Every rank must call this.
    """
    config, root = settle(config), Path(config.run_dir)
    if source is not None:
        prepare(config, source, Path(str(config.data.path)), limit)
    runs = {root / name: name for name in ("icfg", "cfg")} if prompt else {root: config.policy.name}
    for folder, policy in runs.items():
        train(updated(config, {"run_dir": str(folder), "policy": {"name": policy}}), flags)
        processes.all_ranks_wait_for_main(partial(_write_adapter, Run(folder)))
    if prompt:
        guidances, out = [Guidance(w=config.guidance.w, beta=beta) for beta in BETAS], root / "figures_3_and_4.png"
        loaded = map(_load_by_name, runs)
        processes.all_ranks_wait_for_main(lambda: draw_inner(loaded, prompt, [config.seed], guidances, out))
        processes.say(f"wrote {out}")


def _load_by_name(folder: Path) -> tuple[Pipeline, Row]:
    """Load a run, and name it without its absolute path, because the figure's JSON file gets shared."""
    pipeline, origin = load(str(folder), None, {}, {})
    return pipeline, origin | {"checkpoint": folder.name}


def _write_adapter(run: Run) -> None:
    out = run.folder / f"adapter-{run.steps()[-1]}"
    if not out.exists():
        export_weights(str(run.folder), out, None, {})
    print(f"the adapter is in {out}")
