"""Reference statistics of images without captions, for `evaluation.reference`. They are cached by content."""

import hashlib
from contextlib import ExitStack, suppress
from pathlib import Path

from icfg.datasets.prefetch import prefetch
from icfg.datasets.preparation.encoding import THREADS
from icfg.datasets.sources import Item
from icfg.datasets.sources.files import Hashed
from icfg.evaluation.extraction import Crop, LoadedExtractor
from icfg.evaluation.image_folder import list_images
from icfg.evaluation.reference import Reference, build_origin
from icfg.evaluation.statistics import compute_reference
from icfg.runtime import processes
from icfg.runtime.errors import DamagedError, UserError, describe, require, warn_for_all
from icfg.runtime.files import digest, lock
from icfg.runtime.paths import get_cache_directory


class ImageReference:
    """A directory or an .npz file of real images. The constructor hashes every image.

    No method is a collective. Of the processes that share a cache directory, one computes and the others wait.
    """

    def __init__(self, path: Path) -> None:
        require(path.exists(), f"evaluation.reference={path} does not exist")
        self._images = list_images(path)
        items = self._images.items
        require(len(items) > 1, f"evaluation.reference={path}: expected at least 2 images, got {len(items)}")
        checksums = list(prefetch(_compute_checksum, items, THREADS, ahead=4 * THREADS))
        self._content_digest = digest(checksums)

    def load_statistics(self, extractor: LoadedExtractor, crop: Crop, batch_size: int) -> Reference:
        """Return the extractor's statistics from the cache, or compute and cache them."""
        images, origin = self._images, build_origin(extractor, crop, self._content_digest)
        # The names decide the subset under `reference_limit`. The size tells equal bytes in two array shapes apart.
        key = digest([origin, [item.name for item in images.items], images.image_size])
        path = get_cache_directory() / "references" / f"{key}.safetensors"

        def warn_not_cached(error: Exception) -> None:
            warn_for_all(
                f"reference statistics are not cached ({describe(error)}); set ICFG_CACHE_DIR to a writable path"
            )

        with ExitStack() as exit_stack:
            is_locked = False
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                is_locked = exit_stack.enter_context(lock(path.with_suffix(".lock")))
            except (UserError, OSError) as error:
                warn_not_cached(error)
            with suppress(OSError, DamagedError):
                return Reference.read(path)
            processes.say(f"computing {extractor.name} statistics of the {len(images.items):,} images in {images.path}")
            reference = compute_reference(
                extractor, images.items, crop, origin, batch_size, images.refuse_image, distributed=False
            )
            try:
                if is_locked:
                    reference.write(path)
            except OSError as error:
                warn_not_cached(error)
            return reference


def _compute_checksum(item: Item) -> str:
    return item.read.sha256.hex() if isinstance(item.read, Hashed) else hashlib.sha256(item.read()).hexdigest()
