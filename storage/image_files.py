"""Checks whether an image file that a command wrote earlier is still complete."""

import io
from pathlib import Path


def is_valid_image(path: Path) -> bool:
    """Return False if the file is missing, is not an image, or is a PNG that is truncated or fails a checksum.

    A read error is raised, so that the caller does not overwrite a file that may be valid.
    """
    from PIL import Image

    if not path.is_file():
        return False
    content = io.BytesIO(path.read_bytes())
    try:
        Image.open(content).verify()
    except (OSError, SyntaxError, ValueError):  # Pillow reports a checksum mismatch as a SyntaxError.
        return False
    return True
