"""Scores a folder of images from any model, with the metrics and the references that score a checkpoint."""

from collections.abc import Iterator, Sequence

from PIL.Image import Resampling
from torch import Tensor

from icfg.datasets.manifest import Dataset
from icfg.datasets.preparation.encoding import image_batches
from icfg.datasets.sources import Item
from icfg.evaluation.config import EvaluationConfig
from icfg.evaluation.extraction import CheckedPrompts
from icfg.evaluation.image_folder import ImageFolder
from icfg.evaluation.metric_set import Extracted, MetricSet
from icfg.evaluation.metrics import MetricContext
from icfg.evaluation.sample_filter import format_size
from icfg.evaluation.subsets import select_subset
from icfg.models.config import EncodersConfig
from icfg.runtime import processes
from icfg.runtime.errors import require
from icfg.runtime.sections import stored_form
from icfg.runtime.seeding import seed_torch
from icfg.storage.records import Row


def score_folder(
    folder: ImageFolder,
    settings: EvaluationConfig,
    encoders: EncodersConfig,
    dataset: Dataset | None,
    resolution: int,
    sample_count: int | None = None,
) -> Row:
    """Return the row of scores. Every rank must call this. Images are cropped and resized as the references were.

    With `sample_count`, a subset of that size is scored, which `settings.seed` selects.
    """
    total_count, device = len(folder.items), processes.join().device
    require(total_count > 1, f"a score needs at least two images, and {folder.path} has one")
    count = sample_count or total_count
    is_subset = count < total_count
    items = select_subset(folder.items, count, settings.seed) if is_subset else folder.items
    metrics = processes.all_ranks_run(lambda: MetricSet(MetricContext(settings, encoders, dataset), device, resolution))
    sizes = " and ".join(dict.fromkeys(f"{crop.resolution}×{crop.resolution}" for crop in metrics.crops.values()))
    reference_path = settings.get_reference_images_path() or (dataset and dataset.folder)
    notes = [f"scoring {count:,} images at {sizes}" + (f" against {reference_path}" if reference_path else "")]
    if is_subset:
        notes.append(f"a subset of {total_count:,} with evaluation.seed={settings.seed}")
    if folder.image_size and folder.image_size != (resolution, resolution):
        notes.append(f"from files of {format_size(folder.image_size)}")
    if folder.prompts_from:
        notes.append(f"with the prompts in {folder.prompts_from}")
    processes.say(", ".join(notes))
    prompts_remedy = folder.prompts_error or "give a table with --captions"

    def extract_share(own_batches: Sequence[range]) -> Iterator[Extracted]:
        own_items = [items[number] for numbers in own_batches for number in numbers]
        streams = {
            crop: read_batches(folder, own_items, crop.resolution, settings.batch_size, crop.resample)
            for crop in metrics.crops.values()
        }
        for numbers in own_batches:
            images_by_crop = {crop: next(stream)[1] for crop, stream in streams.items()}
            seed_torch(device, settings.seed, numbers.start)  # A plugin may draw from torch's global generator.
            prompts = CheckedPrompts(items[numbers.start : numbers.stop], prompts_remedy)
            yield metrics.extract_from_crops(images_by_crop, prompts)

    extracted = metrics.all_ranks_extract(range(count), extract_share)
    subset = {"subset": {"seed": settings.seed, "total": total_count}} if is_subset else {}
    protocol = stored_form({"samples": count, **subset, **metrics.protocol})
    return processes.all_ranks_wait_for_main(lambda: metrics.reduce(extracted) | {"protocol": protocol})


def read_batches(
    folder: ImageFolder,
    items: Sequence[Item],
    resolution: int,
    batch_size: int,
    resample: Resampling = Resampling.LANCZOS,
) -> Iterator[tuple[list[Item], Tensor]]:
    """Yield some of the folder's items with their images, on the device. One that cannot be read ends the job."""
    device = processes.join().device
    for batch, _, images in image_batches(items, resolution, device, batch_size, folder.refuse_image, resample):
        yield batch, images
