"""Captioned images, listed from wherever and however they are stored."""

import lazy_loader

# The names in __init__.pyi load on first use, so that reading settings does not import every reader.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
