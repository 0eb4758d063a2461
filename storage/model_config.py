"""The `model` section of the config. It joins a backbone to a process, so it stands above both of their packages."""

from dataclasses import dataclass

from icfg.diffusion.process import PROCESSES, Process
from icfg.models.registry import BACKBONES, CLIP_TOKENS, BackboneConfig
from icfg.runtime.errors import require
from icfg.runtime.sections import Section, choice


@dataclass(frozen=True)
class ModelConfig(Section):
    """The network that is trained, and what it predicts.

    Args:
        backbone: The network.
        prediction: The diffusion process, which decides what the network predicts. The paper predicts the noise.
        text_tokens: Number of text tokens that the network reads, with any start and end tokens.
    """

    NAME = "model"

    backbone: str = choice(BACKBONES, "uvit")
    prediction: str = choice(PROCESSES, "noise")
    text_tokens: int = CLIP_TOKENS

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.text_tokens >= 3, "model.text_tokens must be at least 3")

    @property
    def backbone_config(self) -> BackboneConfig:
        return self.entry("backbone")

    @property
    def process(self) -> Process:
        return self.entry("prediction")
