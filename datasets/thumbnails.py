"""Computes, compares and searches the color thumbnails of which perceptual signatures consist.

A thumbnail is a uint8 vector: a luma plane of side LUMA_SIDE, followed by two chroma planes of side CHROMA_SIDE.
"""

import numpy as np
from PIL import Image

from icfg.datasets.images import EXIF_TRANSPOSES

LUMA_SIDE, CHROMA_SIDE = 10, 5
LUMA_BYTES = LUMA_SIDE**2
THUMBNAIL_BYTES = LUMA_BYTES + 2 * CHROMA_SIDE**2

# The tolerances are in 8-bit levels. docs/duplicates.md has the recall and the false matches that they give.
ROUNDING_TOLERANCE = 1.0
LUMA_NOISE, CHROMA_NOISE = 30.0, 40.0  # Lossy coding adds at most this RMS error, divided by the image's shorter side.
GRADIENT_TOLERANCE = 0.02  # As a fraction of the RMS difference between adjacent thumbnail pixels.
CODING_BLUR, RESAMPLING_BLUR = 1.5, 5.0  # One of these, divided by the image's shorter side, adds to that fraction.
MIN_SIDE = 8  # The tolerances do not grow for smaller images.
MEAN_TOLERANCE = 3.0  # JPEG's quantization at quality 30 shifts a uniform region by almost this much.
PEAK_TO_RMS_RATIO = 4.0

LUMA_FREQUENCIES, CHROMA_FREQUENCIES = 4, 2  # The index uses the DCT coefficients (u, v) with u + v below these.
SEARCH_RADIUS = 80.0  # The Euclidean distance between those coefficients.
SEARCH_EPSILON = 2.0  # The search may miss a neighbor that is not 1 + SEARCH_EPSILON times nearer than the results.
CANDIDATE_COUNT = 8


def compute_thumbnail(image: Image.Image) -> np.ndarray:
    """Return the thumbnail of an RGB image."""
    small = image.resize((LUMA_SIDE, LUMA_SIDE), Image.Resampling.BILINEAR, reducing_gap=16).convert("YCbCr")
    chroma = np.asarray(small.reduce(LUMA_SIDE // CHROMA_SIDE))
    return np.concatenate([np.asarray(small)[..., 0], chroma[..., 1], chroma[..., 2]], axis=None)


def undo_exif_orientation(thumbnails: np.ndarray, orientation: int) -> np.ndarray:
    """Return the thumbnails that the images would have if their EXIF `orientation` had not been applied."""
    luma, chroma = _split_planes(np.arange(THUMBNAIL_BYTES, dtype=np.int32)[None])
    planes = [*luma[0], *chroma[0]]
    transposed = [np.asarray(Image.fromarray(plane).transpose(EXIF_TRANSPOSES[orientation])) for plane in planes]
    return thumbnails[:, np.concatenate(transposed, axis=None).argsort()]


def compare_thumbnails(
    first: np.ndarray, second: np.ndarray, min_sides: np.ndarray, is_resized: np.ndarray
) -> np.ndarray:
    """Return for each pair of rows whether they differ by no more than resizing and re-encoding explain.

    For each pair, `min_sides` is the shortest side of the two images, and `is_resized` is whether their sizes differ.
    The tolerance is proportional to the detail in the thumbnails, so that distinct low-detail images do not match.
    """
    sides = np.maximum(min_sides, MIN_SIDE)
    relative_tolerance = GRADIENT_TOLERANCE + np.where(is_resized, RESAMPLING_BLUR, CODING_BLUR) / sides
    is_match = np.ones(len(first), bool)
    planes = _split_planes(first.astype(np.float32)), _split_planes(second.astype(np.float32))
    for first_planes, second_planes, noise in zip(*planes, (LUMA_NOISE, CHROMA_NOISE), strict=True):
        gradient = np.maximum(_compute_rms_gradient(first_planes), _compute_rms_gradient(second_planes))
        tolerance = ROUNDING_TOLERANCE + noise / sides + relative_tolerance * gradient
        difference = first_planes - second_planes
        mean = difference.mean(axis=(2, 3), keepdims=True)
        is_match &= _compute_peak(mean) <= np.maximum(tolerance, MEAN_TOLERANCE)
        is_match &= _compute_rms(difference - mean) <= tolerance
        is_match &= _compute_peak(difference - mean) <= PEAK_TO_RMS_RATIO * tolerance
    return is_match


class ThumbnailIndex:
    """A k-d tree over the lowest DCT frequencies of thumbnails, for approximate nearest-neighbor search."""

    def __init__(self, thumbnails: np.ndarray) -> None:
        from scipy.spatial import KDTree  # The import is slow, and only the search needs it.

        # A k-d tree cannot split equal points, so a query would scan all of them.
        _, self._rows = np.unique(thumbnails.view(f"V{THUMBNAIL_BYTES}"), return_index=True)
        batches = np.array_split(self._rows, len(self._rows) // 4096 + 1)
        self._tree = KDTree(np.concatenate([_compute_low_frequencies(thumbnails[batch]) for batch in batches]))

    def find_candidates(self, thumbnails: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return pairs of a row of `thumbnails` and a nearby indexed row, as two arrays. Nearer pairs come first."""
        points = _compute_low_frequencies(thumbnails)
        distances, neighbors = self._tree.query(
            points, CANDIDATE_COUNT, eps=SEARCH_EPSILON, distance_upper_bound=SEARCH_RADIUS
        )
        rows, ranks = np.nonzero(np.isfinite(distances))
        return rows, self._rows[neighbors[rows, ranks]]


def _split_planes(thumbnails: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the luma and the chroma planes, each with the shape (thumbnail_count, plane_count, side, side)."""
    luma, chroma = thumbnails[:, :LUMA_BYTES], thumbnails[:, LUMA_BYTES:]
    return luma.reshape(-1, 1, LUMA_SIDE, LUMA_SIDE), chroma.reshape(-1, 2, CHROMA_SIDE, CHROMA_SIDE)


def _compute_low_frequencies(thumbnails: np.ndarray) -> np.ndarray:
    from scipy.fft import dctn

    parts = []
    for planes, limit in zip(_split_planes(thumbnails), (LUMA_FREQUENCIES, CHROMA_FREQUENCIES), strict=True):
        is_low = np.indices(planes.shape[2:]).sum(axis=0) < limit
        parts.append(dctn(planes, axes=(2, 3), norm="ortho")[:, :, is_low].reshape(len(planes), -1))
    return np.concatenate(parts, axis=1)


def _compute_rms_gradient(planes: np.ndarray) -> np.ndarray:
    return np.hypot(_compute_rms(np.diff(planes, axis=2)), _compute_rms(np.diff(planes, axis=3))) / np.sqrt(2)


def _compute_rms(planes: np.ndarray) -> np.ndarray:
    return np.sqrt(np.square(planes).mean(axis=(1, 2, 3)))


def _compute_peak(planes: np.ndarray) -> np.ndarray:
    return np.abs(planes).max(axis=(1, 2, 3))
