"""The method, on tensors and callables alone: the process, the cone, the training policy, guidance and solvers."""

import lazy_loader

# The names in __init__.pyi load on first use, so that reading settings does not import torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
