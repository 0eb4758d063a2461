"""Chooses the metrics for a folder of images, from what its data set and its prompts allow. This needs no torch."""

from dataclasses import replace

from icfg.datasets.manifest import Dataset
from icfg.evaluation.config import EvaluationConfig
from icfg.evaluation.image_folder import ImageFolder
from icfg.runtime.errors import require, warn_for_all

# The built-in metrics that a data set's file of statistics serves, by the pattern of that file's name.
_METRICS_BY_STATISTICS = {
    "inception-*": ("fid", "kid"),
    "dinov2-official": ("fd_dinov2",),
    "dinov2": ("fd_dinov2",),
    "dinov2-official-112": ("fd_dinov2_112",),
    "fd_resnet-*": ("fd_resnet",),
    "cmmd-*": ("cmmd",),
    "clip_mmd-*": ("clip_mmd",),
    "pixels": ("fd_pixels",),
}


def prepared_metrics(dataset: Dataset) -> list[str]:
    """Return the built-in metrics whose reference statistics the data set holds."""
    folder = dataset.folder / "statistics"
    found = [names for pattern, names in _METRICS_BY_STATISTICS.items() if any(folder.glob(f"{pattern}.safetensors"))]
    return list(dict.fromkeys(name for names in found for name in names))


def fitted_to_prompts(settings: EvaluationConfig, folder: ImageFolder, named: bool) -> EvaluationConfig:
    """Leave out the metrics that need prompts, if the folder has none. If a flag `named` them, refuse instead."""
    needy = [name for name, metric in settings.entries("metrics").items() if metric.needs_prompts]
    if folder.prompts_error:
        require(not needy, f"{folder.prompts_error}. The prompts are needed only by {', '.join(needy)}")
        warn_for_all(f"the prompts are not read, and no metric declares that it needs them: {folder.prompts_error}")
    without = [item.name for item in folder.items if not item.captions]
    if not (needy and without):
        return settings
    require(
        folder.prompts_from is None,
        f"{needy[0]} needs every image's prompt, and none was found in {folder.prompts_from} for {len(without):,} of "
        f"the {len(folder.items):,} images in {folder.path}, such as {without[0]}; add them, or leave out {needy[0]}",
    )
    problem = f"{needy[0]} needs prompts, and {folder.path} gives none; name their table or list with --captions"
    others = tuple(name for name in settings.metrics if name not in needy)
    require(others and not named, problem)
    warn_for_all(f"{problem}. It is left out")
    return replace(settings, metrics=others)
