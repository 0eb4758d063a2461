"""Where per-image features plug in. They are computed once in preparation, and delivered with each batch."""

from abc import abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from icfg.runtime.registry import Registry

if TYPE_CHECKING:  # Settings load without torch.
    from torch import Tensor


class Feature(Protocol):
    """An array for each training image, such as a teacher's patch tokens. It is stored in float16."""

    @abstractmethod
    def load(self) -> Callable[["Tensor"], "Tensor"]:
        """Return a module or a function from uint8 images, (batch, 3, side, side), to (batch, ...)."""


FEATURES: Registry[Feature] = Registry(Feature, built_in=["icfg.training.repa_config"])
