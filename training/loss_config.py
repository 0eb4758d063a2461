"""Where loss terms plug in, and the `loss` section of the config. Nothing here imports torch."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from icfg.diffusion.process import Process
from icfg.models.registry import InputShapes
from icfg.runtime.errors import require
from icfg.runtime.registry import Registry
from icfg.runtime.sections import Section, choice

if TYPE_CHECKING:
    from icfg.models.backbone import Backbone
    from icfg.training.loss_terms import LossTerm


class LossContext:
    """What a loss term may need to size its own layers."""

    def __init__(self, backbone: "Backbone", process: Process, feature_shapes: dict[str, tuple[int, ...]]) -> None:
        self._backbone, self._feature_shapes = backbone, feature_shapes
        self.shapes: InputShapes = backbone.shapes
        self.process = process

    @property
    def hidden_width(self) -> int:
        """The width of the backbone's hidden states."""
        require(
            self._backbone.gives_hidden_states(),
            f"a loss term needs hidden states, so {type(self._backbone).__name__} must set hidden_width and take "
            "hidden_states in forward",
        )
        return self._backbone.hidden_width

    def feature_shape(self, name: str) -> tuple[int, ...]:
        """Return the shape of a per-image feature, for one image."""
        require(name in self._feature_shapes, f"a loss term needs the feature {name}; add it to data.features")
        return self._feature_shapes[name]


class LossTermConfig(Protocol):
    """The settings of a loss term, and the way to make it."""

    @abstractmethod
    def build(self, context: LossContext) -> "LossTerm":
        """Make the term with its initial weights, on the CPU. torch's generator is already seeded."""


LOSS_TERMS: Registry[LossTermConfig] = Registry(LossTermConfig, built_in=["icfg.training.repa_config"])


@LOSS_TERMS.register("denoising")
@dataclass(frozen=True)
class DenoisingConfig(LossTermConfig):
    """The mean squared error of the prediction."""

    def build(self, context: LossContext) -> "LossTerm":
        from icfg.training.loss_terms import DenoisingLoss

        return DenoisingLoss()


@dataclass(frozen=True)
class LossConfig(Section):
    """What is minimised.

    Args:
        terms: The terms whose sum is the loss.
    """

    NAME = "loss"

    terms: tuple[str, ...] = choice(LOSS_TERMS, ("denoising",))

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.terms, "loss.terms must name at least one term")
