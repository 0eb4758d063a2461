"""The check for memorisation: a sheet of samples beside their nearest training images, and the numbers behind it."""

import io
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from icfg.datasets.images import crop_image
from icfg.datasets.loader import Examples, batches
from icfg.datasets.manifest import Dataset
from icfg.datasets.sources import Item
from icfg.datasets.sources.files import InMemory
from icfg.evaluation.folder_scoring import read_batches
from icfg.evaluation.image_folder import ImageFolder
from icfg.evaluation.lineage_config import LineageConfig
from icfg.evaluation.memorisation import NEAR_COPY, Match, block_size, latent_means, nearest_training_images
from icfg.evaluation.overlap import OverlapCheck
from icfg.experiments.figures import save_numbers
from icfg.models.autoencoder import autoencoder_batch_size, load_autoencoder, to_uint8
from icfg.models.images import to_pil
from icfg.pipeline import Pipeline
from icfg.runtime import processes
from icfg.runtime.errors import require
from icfg.runtime.seeding import seed_torch
from icfg.storage.grids import captioned_grid
from icfg.storage.lineage import read_lineage
from icfg.storage.records import Row
from icfg.training.initial import require_dataset_encoder

MAX_PAIRS = 128  # The sheet shows this many of the samples, those with the lowest ratios.
HELD_OUT_IMAGES = 1000  # This many real images that were not trained on show what ratios to expect.
AUTOENCODER_BATCH = 10
BATCH_SIZE = 50


def require_trained_on(pipeline: Pipeline, dataset: Dataset, lineage_config: LineageConfig) -> None:
    """Refuse a dataset that is not in the weights' lineage, or whose validation images are no held-out control."""
    if (checkpoint := pipeline.checkpoint) is None:  # Stable Diffusion's training set is unknown.
        return
    contents = {training_set.content for training_set in read_lineage(checkpoint)}
    is_unknown = contents <= {None}
    require(
        is_unknown or dataset.manifest.splits["train"].content in contents,
        f"{checkpoint.folder} was trained on other data than {dataset.folder}",
    )
    remedy = "To compare samples with the training images alone, write them with sample.py and give --images"
    OverlapCheck(dataset, lineage_config, remedy).verify_checkpoint(checkpoint)


def sample_training_captions(pipeline: Pipeline, dataset: Dataset, count: int, seed: int) -> ImageFolder:
    """Generate images for random training captions, since those are the likeliest to bring back a training image."""
    examples, items = Examples(dataset.split("train"), seed), []
    for numbers in processes.progress(batches(count, BATCH_SIZE), "sampling"):
        prompts, seeds = [examples.caption(number) for number in numbers], [seed + number for number in numbers]
        seed_torch(pipeline.device, seeds[0])  # A plugin may draw from torch's global generator.
        images = to_pil(pipeline.generate(prompts, pipeline.noise(seeds)))
        for image, prompt, own_seed in zip(images, prompts, seeds, strict=True):
            image.save(file := io.BytesIO(), "BMP")
            items.append(Item(f"seed {own_seed}", (prompt,), file.tell(), InMemory(file.getvalue())))
    return ImageFolder(Path(), items)


class MemorisationCheck:
    """Compares images with the training images of one data set, through the autoencoder that prepared it."""

    def __init__(self, dataset: Dataset, autoencoder_name: str) -> None:
        self._dataset, self._train, self._device = dataset, dataset.split("train"), processes.join().device
        require(len(self._train) > 1, f"{dataset.folder} has only one training image")
        self._resolution = dataset.manifest.resolution
        self._autoencoder = load_autoencoder(autoencoder_name).to(self._device)
        require_dataset_encoder(dataset, self._autoencoder)
        dataset.verify("train", "val")
        self._batch_size = autoencoder_batch_size(AUTOENCODER_BATCH, self._resolution)
        self._block_size = block_size(int(np.prod(dataset.manifest.latent_shape)))

    def write(self, folder: ImageFolder, origin: Row, out: Path) -> str:
        """Write the sheet and its JSON file. Returns the outcome in words."""
        pairs = sorted(zip(folder.items, self._match_samples(folder), strict=True), key=lambda pair: pair[1].ratio)
        samples, held_out = _summary([match for _, match in pairs]), _summary(self._match_held_out())
        self._draw(pairs[:MAX_PAIRS], out)
        listed = [
            {
                "sample": item.name,
                "prompt": next(iter(item.captions), None),
                "nearest": self._train[match.position].name,
                "mirrored": match.mirrored,
                "distance": match.distance,
                "ratio": match.ratio,
            }
            for item, match in pairs
        ]
        numbers = {"data": str(self._dataset.folder), "samples": samples, "held_out": held_out, "pairs": listed}
        save_numbers(origin | numbers, out)
        return "\n".join(
            f"{each['near_copies']:,} of {each['count']:,} {name} are near copies of a training image; "
            f"lowest ratio {each['lowest_ratio']:.2f}, median {each['median_ratio']:.2f}"
            for name, each in (("samples", samples), ("held-out real images", held_out))
        )

    def _match_samples(self, folder: ImageFolder) -> list[Match]:
        stream = read_batches(folder, folder.items, self._resolution, self._batch_size)
        total = len(batches(len(folder.items), self._batch_size))
        views = (self._views(images) for _, images in processes.progress(stream, "comparing", total=total))
        matches: list[Match] = []
        while block := list(islice(views, max(1, self._block_size // self._batch_size))):
            matches += nearest_training_images(torch.cat(block, dim=1), self._train)
        return matches

    @torch.no_grad()
    def _views(self, images: Tensor) -> Tensor:
        """Return the latents of the images and of their mirror images, since a run may have trained on those."""
        return torch.stack([self._autoencoder.encode(view).chunk(2, dim=1)[0] for view in (images, images.flip(-1))])

    def _match_held_out(self) -> list[Match]:
        split, matches = self._dataset.split("val"), list[Match]()
        count = min(HELD_OUT_IMAGES, len(split))
        for numbers in batches(count, self._block_size):
            latents = latent_means(split, (number * len(split) // count for number in numbers))
            matches += nearest_training_images(latents[None].to(self._device), self._train)
        return matches

    @torch.no_grad()
    def _draw(self, pairs: Sequence[tuple[Item, Match]], out: Path) -> None:
        latents = latent_means(self._train, [match.position for _, match in pairs]).to(self._device)
        decoded = torch.cat([to_uint8(self._autoencoder.decode(chunk)) for chunk in latents.split(self._batch_size)])
        images, captions = [], []
        for (item, match), nearest in zip(pairs, to_pil(decoded), strict=True):
            sample = Image.fromarray(crop_image(item.read(), self._resolution))
            images += [sample, ImageOps.mirror(nearest) if match.mirrored else nearest]
            verdict = ": NEAR COPY" if match.ratio < NEAR_COPY else ""
            training_name = self._train[match.position].name + (", mirrored" if match.mirrored else "")
            captions += [f"sample {item.name}", f"ratio {match.ratio:.2f}{verdict}\n{training_name}"]
        title = "Each sample, and at its right the nearest training image. The lowest ratios come first."
        captioned_grid(images, captions, columns=8, title=title).save(out)


def _summary(matches: Sequence[Match]) -> Row:
    ratios = np.array([match.ratio for match in matches])
    return {
        "count": len(ratios),
        "near_copies": int((ratios < NEAR_COPY).sum()),
        "lowest_ratio": float(ratios.min()),
        "median_ratio": float(np.median(ratios)),
    }
