"""Where backbones, text encoders and stand-ins for CLIP plug in. Nothing here imports torch."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from icfg.runtime.errors import UserError, describe
from icfg.runtime.nested import Settings
from icfg.runtime.registry import Registry

if TYPE_CHECKING:
    from torch import Tensor

    from icfg.models.backbone import Backbone
    from icfg.models.config import EncodersConfig
    from icfg.models.text_encoder import TextEncoder

CLIP_TOKENS = 77


@dataclass(frozen=True)
class InputShapes:
    """The sizes of one example, as the data and the text encoder give them. The defaults are those of COCO at 256."""

    channels: int = 4
    size: int = 32  # The side of the square latent.
    text_tokens: int = CLIP_TOKENS
    text_width: int = 768

    @property
    def latent(self) -> tuple[int, int, int]:
        return self.channels, self.size, self.size


class BackboneConfig(Protocol):
    """The settings of a backbone, and the way to make its network. Only `build` must be written."""

    # Further names under which an export holds the weights, for other libraries to find them.
    export_names: ClassVar[tuple[str, ...]] = ()
    # The settings that do not change what the weights mean, so that `init_from` and `branch_from` may change them.
    training_settings: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def build(self, shapes: InputShapes) -> "Backbone":
        """Make the network with its initial weights, on the CPU. torch's generator is already seeded."""

    def load(self, shapes: InputShapes, weights: dict[str, "Tensor"]) -> "Backbone":
        """Make the network with stored weights."""
        network = self.build(shapes)
        try:
            network.load_state_dict(weights)
        except RuntimeError as error:
            raise UserError(
                f"the stored weights do not fit {type(network).__name__}: {describe(error)[:400]}"
            ) from None
        return network

    def estimated_parameters(self) -> int:
        """Estimate the size, so that a network which cannot fit the machine is refused before it is built."""
        return 0

    # The rest is for a pretrained backbone, which works only with the parts that it was trained with.

    def own_autoencoder(self) -> str | None:
        """Return the name of the autoencoder that comes with the backbone."""
        return None

    def load_own_text_encoder(self) -> "TextEncoder | None":
        """Load the text encoder that comes with the backbone. Its fingerprint should cover all frozen weights."""
        return None

    def implied_settings(self) -> Settings:
        """Return the settings of other parts that the backbone dictates, such as `{"data": {"resolution": 512}}`."""
        return {}


class TextEncoderConfig(Protocol):
    """The settings of a text encoder, and the way to load it."""

    max_tokens: ClassVar[int] = 4096  # The largest `model.text_tokens` that it can read.

    @abstractmethod
    def load(self, encoders: "EncodersConfig") -> "TextEncoder":
        """Make the encoder, on the CPU. torch's generator is already seeded. It is frozen afterwards."""


class ClipModel(Protocol):
    """The two towers that give the similarity r. Each has a `fingerprint`, and `embed`, which gives unit vectors."""

    gives_clip_score: ClassVar[bool] = True
    default_source: ClassVar[str | None] = None  # What training prepares if the config names no data.

    @abstractmethod
    def load_text_tower(self) -> Any:
        """Load the tower that embeds captions. It is also a `TextEncoder`, with CLIP's tokenizer."""

    @abstractmethod
    def load_image_tower(self) -> Any:
        """Load the tower that embeds uint8 images."""


BACKBONES: Registry[BackboneConfig] = Registry(
    BackboneConfig, built_in=["icfg.models.uvit_config", "icfg.models.stable_diffusion_config"]
)
TEXT_ENCODERS: Registry[TextEncoderConfig] = Registry(TextEncoderConfig, built_in=["icfg.models.config"])
# Names that `encoders.clip` takes besides the folders and hub names of open_clip models.
CLIP_MODELS: Registry[ClipModel] = Registry(ClipModel, built_in=["icfg.toy.entries"])
