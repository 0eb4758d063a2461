"""Which captions stay true when their image is mirrored."""

import re

# This also finds "upper-left", "rightmost" and "anticlockwise". A needless match, such as "upright", costs only a flip.
_HANDED = re.compile(r"left|(?<!b)right|clockwise", re.IGNORECASE)


def survives_mirroring(caption: str) -> bool:
    """Tell whether an English caption names no side and no sense of rotation."""
    return not _HANDED.search(caption)
