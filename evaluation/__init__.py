"""Scoring checkpoints: the metrics, the evaluator, and the job that follows a run."""

import lazy_loader

# The names in __init__.pyi load on first use, so that reading settings does not import torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
