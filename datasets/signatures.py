"""Perceptual signatures, which identify an image after it was resized or re-encoded. This module needs no torch.

A signature holds two thumbnails: one of the whole image, and one of the center square that training sees. It depends
on the image file alone, not on `data.resolution` or the encoders. Datasets and runs store signatures, so a change to
`compute_signature` needs new versions of those formats.
"""

import hashlib

import numpy as np
from PIL import Image

from icfg.datasets.images import crop_center_square, decode_reduced_image, remove_borders
from icfg.datasets.thumbnails import (
    THUMBNAIL_BYTES,
    ThumbnailIndex,
    compare_thumbnails,
    compute_thumbnail,
    undo_exif_orientation,
)

SIGNATURE_DTYPE = np.dtype(
    [
        ("thumbnails", "u1", (2, THUMBNAIL_BYTES)),
        ("exif_orientation", "u1"),
        ("size", "<u2", (2,)),  # The width and height of the image, in pixels.
        ("graphic_checksum", "<u8"),  # See `_compute_graphic_checksum`.
        ("file_checksum", "<u8"),
    ]
)
SIGNATURE_BYTES = SIGNATURE_DTYPE.itemsize
CHECKSUM_FIELDS = ("graphic_checksum", "file_checksum")
MIN_DECODED_SIDE = 96
LOSSLESS_FORMATS = ("PNG", "BMP")
MAX_GRAPHIC_COLORS = 512
QUERY_BATCH_SIZE = 4096


def compute_signature(data: bytes, original_size: tuple[int, int] | None = None) -> np.ndarray:
    """Return the signature of an image file, as a uint8 array of shape (SIGNATURE_BYTES,).

    `original_size` is `Item.original_size`. Raises UserError if `data` cannot be decoded.
    """
    # The padding of an image is recognized only at full scale.
    min_side = 2**16 if original_size else MIN_DECODED_SIDE
    image, scale, file_format, exif_orientation = decode_reduced_image(data, min_side)
    image = remove_borders(image, original_size)
    thumbnails = [compute_thumbnail(image), compute_thumbnail(crop_center_square(image))]
    graphic_checksum = _compute_graphic_checksum(image) if file_format in LOSSLESS_FORMATS else 0
    fields = (
        thumbnails,
        exif_orientation,
        [min(round(length * scale), 2**16 - 1) for length in image.size],
        graphic_checksum,
        _compute_checksum(data),
    )
    return np.array([fields], SIGNATURE_DTYPE).view(np.uint8)


def redact_signatures(signatures: np.ndarray) -> np.ndarray:
    """Return signatures with only their checksums. They reveal no image content, and match only identical images."""
    records = np.zeros(len(signatures), SIGNATURE_DTYPE)
    for field in CHECKSUM_FIELDS:
        records[field] = _view_records(signatures)[field]
    return records.view(np.uint8).reshape(signatures.shape)


def is_redacted(signatures: np.ndarray) -> bool:
    return not _view_records(signatures)["size"].any()


def find_matches(queries: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Return for each query the index of a reference that is a copy of the same image, or -1.

    Both arguments are uint8 arrays of shape (image_count, SIGNATURE_BYTES). A query's result does not depend on the
    other queries.
    """
    query_records, reference_records = _view_records(queries), _view_records(references)
    if len(queries) and not is_redacted(references):
        matches = _find_similar_thumbnails(query_records, reference_records)
    else:
        matches = np.full(len(queries), -1)
    for field in CHECKSUM_FIELDS:
        identical = _find_equal_checksums(query_records[field], reference_records[field])
        matches = np.where(identical >= 0, identical, matches)
    return matches


def _find_similar_thumbnails(query_records: np.ndarray, reference_records: np.ndarray) -> np.ndarray:
    matches = np.full(len(query_records), -1)
    reference_thumbnails, reference_indices = _list_thumbnails(reference_records)
    index = ThumbnailIndex(reference_thumbnails)
    for start in range(0, len(query_records), QUERY_BATCH_SIZE):
        batch = query_records[start : start + QUERY_BATCH_SIZE]
        thumbnails, query_indices = _list_thumbnails(batch)
        rows, candidates = index.find_candidates(thumbnails)
        query, reference = batch[query_indices[rows]], reference_records[reference_indices[candidates]]
        have_same_size = (query["size"] == reference["size"]).all(axis=1)
        min_sides = np.minimum(query["size"], reference["size"]).min(axis=1)
        is_match = compare_thumbnails(thumbnails[rows], reference_thumbnails[candidates], min_sides, ~have_same_size)
        # Graphics of one size match only by their checksums.
        is_match &= ~(have_same_size & (query["graphic_checksum"] != 0) & (reference["graphic_checksum"] != 0))
        matched, first = np.unique(query_indices[rows[is_match]], return_index=True)
        matches[start + matched] = reference_indices[candidates[is_match][first]]
    return matches


def _compute_graphic_checksum(image: Image.Image) -> int:
    """Return a nonzero checksum of the pixels if the image has few colors and one covers half of it, and otherwise 0.

    Distinct renderings of shapes, digits or text can differ by less than JPEG's error, so thumbnails cannot separate
    them. In lossless files of one size, their pixels can.
    """
    colors = image.getcolors(MAX_GRAPHIC_COLORS)
    if colors is None or 2 * max(count for count, _ in colors) < image.width * image.height:
        return 0
    return _compute_checksum(image.tobytes())


def _compute_checksum(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8])


def _find_equal_checksums(query_checksums: np.ndarray, reference_checksums: np.ndarray) -> np.ndarray:
    """Return for each query the index of a reference with the same nonzero checksum, or -1."""
    indices = {checksum: index for index, checksum in enumerate(reference_checksums.tolist()) if checksum}
    return np.array([indices.get(checksum, -1) for checksum in query_checksums.tolist()], np.int64)


def _view_records(signatures: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(signatures).view(SIGNATURE_DTYPE).reshape(len(signatures))


def _list_thumbnails(records: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the thumbnails to compare, and for each the index of its record.

    Many tools discard the EXIF orientation without applying it, so an image that has one is listed both ways.
    """
    whole, center = records["thumbnails"][:, 0], records["thumbnails"][:, 1]
    non_square = np.flatnonzero((whole != center).any(axis=1))
    thumbnails = np.concatenate([whole, center[non_square]])
    indices = np.concatenate([np.arange(len(records)), non_square])
    orientations = records["exif_orientation"][indices]
    parts = [(thumbnails, indices)]
    for orientation in np.unique(orientations[orientations != 1]).tolist():
        is_selected = orientations == orientation
        parts.append((undo_exif_orientation(thumbnails[is_selected], orientation), indices[is_selected]))
    return np.concatenate([part[0] for part in parts]), np.concatenate([part[1] for part in parts])
