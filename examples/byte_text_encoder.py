"""A text encoder with another tokenizer: it reads UTF-8 bytes, and needs no download.

    python train.py --plugins examples/byte_text_encoder.py --encoders.text bytes --model.text_tokens 40 \
        --run_dir runs/bytes
"""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor, nn

from icfg.models import TEXT_ENCODERS, EncodersConfig, TextEncoder, TextEncoderConfig

CONTEXT = 4  # Each state sees its own byte and the three before it.


@TEXT_ENCODERS.register("bytes")
@dataclass(frozen=True)
class ByteEncoderConfig(TextEncoderConfig):
    """Random features of short runs of bytes.

    Args:
        byte_width: Number of channels of a state.
    """

    byte_width: int = 64

    def load(self, encoders: EncodersConfig) -> TextEncoder:
        return ByteEncoder(self.byte_width)


class ByteEncoder(TextEncoder):
    """A frozen random embedding and a causal convolution. A pretrained model would load its weights here."""

    pad_token = 256

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width
        self.embedding = nn.Embedding(257, width)
        self.mix = nn.Conv1d(width, width, CONTEXT)

    def tokenize(self, text: str) -> list[int]:
        return list(text.lower().encode())

    def forward(self, tokens: Tensor) -> Tensor:
        embedded = F.pad(self.embedding(tokens).mT, (CONTEXT - 1, 0))
        return F.layer_norm(self.mix(embedded).mT, (self.width,))
