"""Generating images into a folder. A rerun makes only those that are missing."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from PIL import Image

from icfg.datasets.loader import batches
from icfg.datasets.prefetch import prefetch
from icfg.pipeline import Pipeline
from icfg.runtime import processes
from icfg.runtime.compilation import compiles
from icfg.runtime.errors import require
from icfg.runtime.files import write_bytes
from icfg.runtime.plugin_code import code_digests
from icfg.runtime.sections import stored_form
from icfg.runtime.seeding import seed_torch
from icfg.storage.grids import captioned_grid
from icfg.storage.records import Row
from icfg.storage.samples import Sample, SampleFolder

COMPILE_FROM = 5000  # With fewer images in a process, compiling would not win back its time.


def write_samples(
    pipeline: Pipeline,
    prompts: list[str],
    seed: int,
    out: Path,
    origin: Row,
    batch_size: int,
    compile: bool | None = None,
    grid: Path | None = None,
) -> None:
    """Write an image for each prompt. Every rank must call this.

    Prompt i takes seed + i. `origin` names the weights, and goes into every row.
    """
    metadata = pipeline.metadata
    settings = {**origin, "guidance": stored_form(metadata.resolved_guidance), "sampler": stored_form(metadata.sampler)}
    if solver_code := code_digests(metadata.sampler):
        settings["solver_code"] = solver_code
    folder = SampleFolder(out, settings)

    def claim(held: ExitStack) -> list[Sample]:
        held.enter_context(folder.writing())
        samples = folder.plan(prompts, seed)
        is_rerun = all(sample.listed for sample in samples)
        require(is_rerun or not (grid and grid.exists()), f"{grid} exists; choose another --grid")
        return samples

    def generate(parts: list[list[Sample]]) -> Iterator[dict[Sample, Image.Image]]:
        for part in processes.progress(parts, "sampling"):
            seed_torch(pipeline.device, part[0].seed)  # A plugin may draw from torch's global generator.
            images = pipeline([s.prompt for s in part], [s.seed for s in part], batch_size=batch_size)
            yield dict(zip(part, images, strict=True))

    with ExitStack() as held:
        samples = processes.all_ranks_wait_for_main(lambda: claim(held))
        missing = [sample for sample in samples if not sample.done]
        mine = [missing[part.start : part.stop] for part in processes.share(batches(len(missing), batch_size))]
        if (compile or sum(map(len, mine)) >= COMPILE_FROM) and compiles(compile, pipeline.device):
            pipeline.compile(batch_size)
        elif compile is None:
            pipeline.use_cuda_graphs()
        # A batch is saved while the next one is generated.
        processes.all_ranks_gather(lambda: list(prefetch(folder.save, generate(mine), threads=1, ahead=2)))
    if grid is not None:
        processes.all_ranks_wait_for_main(lambda: _write_grid(samples, out, grid))
    processes.say(f"{_outcome(samples, missing, out)} (step {origin['step']}, {origin['weights']} weights)")


def _write_grid(samples: list[Sample], out: Path, grid: Path) -> None:
    """Write the grid. An existing file is never replaced, so it must be this very grid, from an earlier run."""
    images = [Image.open(out / sample.file).convert("RGB") for sample in samples]
    content = captioned_grid(images, [sample.prompt for sample in samples]).to_bytes(grid.suffix)
    if grid.exists():
        require(grid.read_bytes() == content, f"{grid} exists; choose another --grid")
    else:
        write_bytes(grid, content)


def _outcome(samples: list[Sample], missing: list[Sample], out: Path) -> str:
    if not missing and len(samples) == 1:
        return f"{out} has this image already; another --seed gives a new one"
    if not missing:
        return f"{out} has all {len(samples):,} of these images already; another --seed gives new ones"
    kept = len(samples) - len(missing)
    if kept:
        return f"wrote the {len(missing):,} images that {out} lacked, beside {kept:,} that it had"
    earlier = ", after those that were there" if samples[0].number else ""
    files = samples[0].file if len(samples) == 1 else f"{samples[0].file} to {samples[-1].file}"
    return f"wrote {files} in {out}{earlier}"
