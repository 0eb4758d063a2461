"""Training: the config, the loss, the step, and the loop around them."""

import lazy_loader

# The names in __init__.pyi load on first use, so that reading settings does not import torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
